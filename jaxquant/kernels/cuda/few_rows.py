"""A GPU matmul that reads each packed weight once, and decodes it in registers.

A warp multiplies a tile by eight rows. Lane `4 * i + j` reads row `i` at the depths of its weights,
and gets its columns' sums for rows `2 * j` and `2 * j + 1`. A block's warps share out the depth.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from llvmlite import ir

from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.tiles import TILE, pad_to_multiple
from jaxquant.kernels.cuda.reader import STEP, TileReader, lane, pick_bytes
from jaxquant.kernels.decoding import Tiles, whole_tiles
from jaxquant.native import cuda
from jaxquant.native.codegen import Value, Variable, ceil_div, f32, i16, i32, i64, vector
from jaxquant.native.ffi import Call

BLOCK_ROWS = 8


class Job(NamedTuple):
    """The arrays and their sizes. A block of threads takes a panel of rows by a run of tiles."""

    weights: Tiles
    x: Value
    matrix: Value
    y: Value
    rows: Value
    steps: Value
    columns: Value
    panels: Value
    runs: Value


class Corner(NamedTuple):
    """Where a block's part of the result starts."""

    batch: Value
    tile: Value
    row: Value


@dataclass(frozen=True)
class FewRows(cuda.CudaKernel[Job]):
    """The kernel for one format and blocking.

    Attributes:
        reader: Loads and decodes the weights.
        terms: How many bfloat16 terms stand for each activation. One means that it is a bfloat16.
        result_dtype: The name of the result's dtype.
        blocks: How many blocks of eight rows each warp takes.
        tiles: How many tiles of columns each warp takes.
        unrolled: How many steps of depth a warp fetches at once.
        warps: How many warps share out the depth.
    """

    reader: TileReader
    terms: int
    result_dtype: str
    blocks: int
    tiles: int
    unrolled: int
    warps: int

    @classmethod
    def of(
        cls, reader: TileReader, x: Array, columns: int, precise: bool, dtype: DTypeLike | None
    ) -> "FewRows":
        terms = 1 if x.dtype == jnp.bfloat16 else 3 if precise else 2
        blocks = min(ceil_div(x.shape[1], BLOCK_ROWS), 4)
        # Two tiles share the work of reading the rows, if that leaves enough blocks of threads.
        tiles = 2 if columns >= 4096 else 1
        # Registers set the limits. Four-bit codes leave room to fetch further ahead.
        is_light = (reader.spec.bits, terms, blocks, tiles) == (4, 1, 1, 2)
        unrolled, warps = (4, 8) if is_light else (1, 16 if blocks == 1 else 8)
        return cls(reader, terms, np.dtype(dtype).name, blocks, tiles, unrolled, warps)

    def __call__(self, x: Array, weights: Matrices, index: Array) -> Array:
        result = jax.ShapeDtypeStruct((*x.shape[:2], weights.columns), self.result_dtype)
        return self.call([result], pad_to_multiple(x, 2, STEP), index, *whole_tiles(weights))[0]

    def describe_launch(self, call: Call) -> cuda.Launch[Job]:
        (x, index), weights, (y,) = call.arguments(2), self.reader.arguments(call), call.results(1)
        batch, rows, depth = (size.to(i32) for size in x.shape(3))
        steps, columns = depth // STEP, y.shape(3)[2].to(i32)
        panels, runs = ceil_div(rows, self.blocks * BLOCK_ROWS), ceil_div(weights.tiles, self.tiles)
        job = Job(weights, x.data, index.data, y.data, rows, steps, columns, panels, runs)
        return cuda.Launch(batch * runs * panels, self.warps, job)

    def write_thread(self, job: Job, thread: cuda.Thread) -> None:
        corner = Corner(
            batch=(thread.block // job.panels // job.runs).to(i64),
            tile=thread.block // job.panels % job.runs * self.tiles,
            row=thread.block % job.panels * (self.blocks * BLOCK_ROWS),
        )
        self._store(job, thread, corner, self._sums(job, thread, corner))

    def _sums(self, job: Job, thread: cuda.Thread, corner: Corner) -> list[Value]:
        """This warp's share of the result: four floats for each tile and block of rows."""
        f, reader, tile_count = job.y.f, self.reader, job.weights.tiles
        item = 2 if self.terms == 1 else 4  # The bytes in an activation.
        i, j = lane(thread)
        matrix = cuda.load(job.matrix + corner.batch * 4, i32).to(i64)
        # Past the last tile, row or step, a thread repeats it, and drops the result.
        tiles = [
            matrix * tile_count.to(i64) + f.minimum(corner.tile + t, tile_count - 1).to(i64)
            for t in range(self.tiles)
        ]
        rows = [
            corner.batch * job.rows.to(i64)
            + f.minimum(corner.row + b * BLOCK_ROWS + i, job.rows - 1).to(i64)
            for b in range(self.blocks)
        ]
        rows = [job.x + row * job.steps.to(i64) * (STEP * item) + j * (8 * item) for row in rows]

        def fetch(step: Value) -> list[list[Value]]:
            step = f.minimum(step, job.steps - 1)
            xs = [cuda.load(row + step * (STEP * item), vector(i32, 2 * item)) for row in rows]
            return [xs, *(reader.fetch(job.weights, thread, tile, step) for tile in tiles)]

        totals = [[[Variable(f.value(0, f32)) for _ in range(4)] for _ in rows] for _ in tiles]
        # Each turn fetches the next turn's operands, so that the loads overlap the arithmetic.
        stride = self.warps * self.unrolled
        offsets = range(0, stride, self.warps)
        ahead = jax.tree.map(Variable, [fetch(thread.warp + n) for n in offsets])
        with f.loop(thread.warp, job.steps, stride) as first:
            operands = jax.tree.map(lambda cell: cell.value, ahead)
            with f.when(first + stride < job.steps):
                following = jax.tree.leaves([fetch(first + (stride + n)) for n in offsets])
                for cell, value in zip(jax.tree.leaves(ahead), following):
                    cell.value = value
            for n, (xs, *weights) in zip(offsets, operands):
                xs = list(map(self._terms, xs))
                for fetched, by_row in zip(weights, totals):
                    levels = reader.levels(thread, fetched)
                    scales = [f.select(first + n < job.steps, s, 0) for s in reader.scales(fetched)]
                    for terms, cells in zip(xs, by_row):
                        for k, (cell, new) in enumerate(zip(cells, _multiply(levels, terms))):
                            cell.value = f.multiply_add(new, scales[k // 2], cell.value)
        return [cell.value for cell in jax.tree.leaves(totals)]

    def _terms(self, words: Value) -> list[list[Value]]:
        """Eight activations as sums of bfloat16 terms, in pairs like those of the weights."""
        if self.terms == 1:
            pairs = zip(words.lanes()[::2], words.lanes()[1::2])
            return [[pick_bytes(*pair, order) for pair in pairs for order in (0x5410, 0x7632)]]
        rest, terms = words.view(f32), []
        for number in range(self.terms):
            bits = rest.view(i32) + (0x8000 if number == self.terms - 1 else 0)
            lanes = bits.lanes()
            terms.append([pick_bytes(lanes[i], lanes[i + 2], 0x7632) for i in (0, 1, 4, 5)])
            rest -= (bits >> 16 << 16).view(f32)
        return terms

    def _store(self, job: Job, thread: cuda.Thread, corner: Corner, sums: list[Value]) -> None:
        """Adds up the warps' shares, always in the same order."""
        f, count, size, (i, j) = job.y.f, len(sums), cuda.WARP * 4, lane(thread)
        shared = cuda.shared_memory(f, self.warps * count * size) + (4 * i + j) * 4
        for k, value in enumerate(sums):
            cuda.store(shared + (thread.warp * count + k) * size, value)
        cuda.synchronize_block(f)
        with f.loop(thread.warp, count, self.warps) as n:
            shares = (cuda.load(shared + (n + w * count) * size, f32) for w in range(self.warps))
            total = sum(shares, f.value(0, f32))
            row = corner.row + (n >> 2) % self.blocks * BLOCK_ROWS + 2 * j + (n & 1)
            column = (corner.tile + (n >> 2) // self.blocks) * TILE + 2 * i + (n >> 1 & 1)
            with f.when((row < job.rows) & (column < job.columns)):
                flat_row = corner.batch * job.rows.to(i64) + row.to(i64)
                at = flat_row * job.columns.to(i64) + column.to(i64)
                if self.result_dtype == "bfloat16":
                    total = f.assembly("cvt.rn.bf16.f32 $0, $1;", "=h,f", i16, total)
                cuda.store(job.y + at * np.dtype(self.result_dtype).itemsize, total)


def _multiply(levels: list[list[Value]], terms: list[list[Value]]) -> list[Value]:
    """The warp's product over one step, smallest term first."""
    f = terms[0][0].f
    code = (
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
    )
    constraints, result = "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", ir.LiteralStructType([f32] * 4)
    sums = [f.value(0, f32)] * 4
    for x in reversed(terms):
        for k in (0, 2):
            weights = [column[i] for i in (k, k + 1) for column in levels]
            new = f.assembly(code, constraints, result, *weights, *x[k : k + 2], *sums)
            sums = [f.emit("extract_value", new, i) for i in range(4)]
    return sums
