"""The matmul in float32, for formats that integer products cannot take or take slowly.

A task decodes a piece of one tile onto its stack, and multiplies all of its rows by that.
"""

from dataclasses import dataclass
from functools import partial

from jax import Array

from jaxquant.arrays.tiles import LINE_BYTES, TILE, pack_depth
from jaxquant.kernels.cpu.block import PREFETCH_BYTES, packed_bytes
from jaxquant.kernels.cpu.matmul_ending import Ending, Job
from jaxquant.kernels.decoding import TileDecoder
from jaxquant.kernels.operands import Operands, Settings, as_floats
from jaxquant.native.codegen import Value, Variable, ceil_div, f32, vector
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for, task_count

FLOATS, ROW_BYTES = vector(f32, TILE), 4 * TILE
# A piece of this depth stays in the L1 cache.
PIECE = 256
PANEL_ROWS = 192
UNROLLED_DEPTH = 4


@dataclass(frozen=True)
class FloatMatmul(Kernel):
    ending: Ending
    decoder: TileDecoder
    # How many vectors of sums the registers hold.
    block_rows: int

    def __call__(self, operands: Operands, settings: Settings) -> list[Array]:
        arrays = as_floats(operands.x), self.ending.arrays(operands, settings)
        return self.ending.wanted(
            self.call(self.ending.types(operands, settings), arrays), settings
        )

    def write_body(self, call: Call) -> None:
        (x,) = call.arguments(1)
        job, (batches,) = self.ending.read(call, x, bool(self.decoder.zero_point_dtype)), x.shape(1)
        tasks = task_count(call, batches * job.out.rows * job.depth * job.out.columns)
        panels = ceil_div(job.out.rows, PANEL_ROWS)
        runs = call.f.minimum(ceil_div(tasks, batches * panels), job.weights.tiles)
        job = job._replace(panels=panels, runs=runs)
        parallel_for(call, self.task, job, batches * panels * runs, tasks > 1)

    def task(self, job: Job, task: Value) -> None:
        f, bits, weights, rows = task.f, self.decoder.spec.bits, job.weights, job.out.rows
        (batch, panel, run), piece = job.part(task), f.allocate(FLOATS, PIECE)
        first, end = (batch * rows + rows * i // job.panels for i in (panel, panel + 1))
        left, right = (weights.tiles * i // job.runs * TILE for i in (run, run + 1))
        with f.loop(left, right, TILE) as column, f.loop(0, job.depth, PIECE) as top:
            tile = job.matrix_of(batch) * weights.tiles + column // TILE
            ahead = weights.codes + (tile * weights.lines * LINE_BYTES + PREFETCH_BYTES)
            depth = f.minimum(job.depth - top, PIECE)
            with f.loop(0, depth, pack_depth(bits)) as offset:
                (ahead + packed_bytes(top + offset, bits)).prefetch()
                for i, values in enumerate(self.decoder.values(weights, tile, top + offset)):
                    (piece + (offset + i) * ROW_BYTES).store(values)
            add_piece = partial(self._add_piece, job, piece, top, depth, column)
            f.over_blocks(first, end, self.block_rows, add_piece)
        self.ending.finish(job.out, first, end, left, right)

    def _add_piece(
        self,
        job: Job,
        piece: Value,
        top: Value,
        depth: Value,
        column: Value,
        first: Value,
        count: int,
    ) -> None:
        f, rows = first.f, [first + i for i in range(count)]
        xs = [job.x + (row * job.depth + top) * 4 for row in rows]
        # With few rows, each has several sums, so that no addition waits for the last.
        ways = range(min(self.block_rows // count, UNROLLED_DEPTH))
        sums = [[Variable(f.value(0, FLOATS)) for _ in ways] for _ in rows]

        def add(at: Value, way: int) -> None:
            w = (piece + at * ROW_BYTES).load(FLOATS)
            for x, totals in zip(xs, sums):
                totals[way].value = f.multiply_add((x + at * 4).load(f32), w, totals[way].value)

        whole = depth // UNROLLED_DEPTH * UNROLLED_DEPTH
        with f.loop(0, whole, UNROLLED_DEPTH) as at:
            for i in range(UNROLLED_DEPTH):
                add(at + i, i % len(ways))
        with f.loop(whole, depth) as at:
            add(at, 0)

        def store(mask: Value | None) -> None:
            for row, totals in zip(rows, sums):
                out = job.out.floats + (row * job.out.columns + column) * 4
                before = f.select(top > 0, out.load(FLOATS, mask), 0)
                out.store(sum((total.value for total in totals), before), mask)

        mask = f.first_lanes(job.out.columns - column, TILE)
        f.either(column + TILE <= job.out.columns, partial(store, None), partial(store, mask))
