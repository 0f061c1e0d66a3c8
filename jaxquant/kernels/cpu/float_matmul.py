"""The matmul in float32, for formats that integer products cannot take or take slowly.

A task decodes a piece of one tile onto its stack, and multiplies all of its rows by that.
"""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.arrays.decoding import Decoder, read_weights
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import LINE_BYTES, TILE, pack_depth
from jaxquant.kernels.cpu.block import PREFETCH_BYTES, packed_bytes
from jaxquant.native.codegen import Value, Variable, ceil_div, f32, i32, i64, vector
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
    decoder: Decoder
    # How many vectors of sums the registers hold.
    block_rows: int

    def __call__(self, x: Array, weights: Matrices, index: Array) -> Array:
        result = jax.ShapeDtypeStruct((*x.shape[:2], weights.columns), jnp.float32)
        return self.call([result], x, index, *weights.whole_tiles())[0]

    def write_body(self, call: Call) -> None:
        (x, index, *weights), (y,) = call.arguments(2 + self.decoder.operand_count), call.results(1)
        p = SimpleNamespace(x=x.data, index=index.data, y=y.data)
        read_weights(p, weights)
        (batch, p.rows, p.depth), p.columns = x.shape(3), y.shape(3)[2]
        tasks = task_count(call, batch * p.rows * p.depth * p.columns)
        p.panels = ceil_div(p.rows, PANEL_ROWS)
        p.runs = call.f.minimum(ceil_div(tasks, batch * p.panels), p.tiles)
        parallel_for(call, self.task, p, batch * p.panels * p.runs, tasks > 1)

    def task(self, p: Any, task: Value) -> None:
        f, bits = p.f, self.decoder.spec.bits
        batch, panel, run = task // p.runs // p.panels, task // p.runs % p.panels, task % p.runs
        first, end = (batch * p.rows + p.rows * i // p.panels for i in (panel, panel + 1))
        matrix, piece = (p.index + batch * 4).load(i32).to(i64), f.allocate(FLOATS, PIECE)
        with (
            f.loop(p.tiles * run // p.runs, p.tiles * (run + 1) // p.runs) as number,
            f.loop(0, p.depth, PIECE) as top,
        ):
            tile, depth = matrix * p.tiles + number, f.minimum(p.depth - top, PIECE)
            ahead = p.codes + (tile * p.lines * LINE_BYTES + PREFETCH_BYTES)
            with f.loop(0, depth, pack_depth(bits)) as offset:
                (ahead + packed_bytes(top + offset, bits)).prefetch()
                for i, values in enumerate(self.decoder.values(p, tile, top + offset)):
                    (piece + (offset + i) * ROW_BYTES).store(values)
            add_piece = partial(self._add_piece, p, piece, top, depth, number * TILE)
            f.over_blocks(first, end, self.block_rows, add_piece)

    def _add_piece(
        self,
        p: Any,
        piece: Value,
        top: Value,
        depth: Value,
        column: Value,
        first: Value,
        count: int,
    ) -> None:
        f, rows = p.f, [first + i for i in range(count)]
        xs = [p.x + (row * p.depth + top) * 4 for row in rows]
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
                out = p.y + (row * p.columns + column) * 4
                before = f.select(top > 0, out.load(FLOATS, mask), 0)
                out.store(sum((total.value for total in totals), before), mask)

        mask = f.first_lanes(p.columns - column, TILE)
        f.either(column + TILE <= p.columns, partial(store, None), partial(store, mask))
