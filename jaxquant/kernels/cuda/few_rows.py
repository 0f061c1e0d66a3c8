"""A GPU matmul that reads each packed weight once, and decodes it in registers.

A warp multiplies one tile's 16 columns by 8 rows, 32 values of depth at a time, in bfloat16, which
holds every level exactly. Its lane `4 * i + j` holds eight values from depth `8 * j`: of columns
`2 * i` and `2 * i + 1`, and of row `i`. It gets those columns' sums for rows `2 * j` and
`2 * j + 1`. The warps of a block share out the depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from llvmlite import ir

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.matrices_cpu import load_scales
from jaxquant.arrays.packing import LINE_BYTES, QUAD, TILE, pad_to_multiple
from jaxquant.native import cuda
from jaxquant.native.codegen import (
    Function,
    Value,
    Variable,
    ceil_div,
    f32,
    i8,
    i16,
    i32,
    i64,
    pointer,
    vector,
)
from jaxquant.native.ffi import Call

STEP, BLOCK_ROWS = 32, 8
ADDRESSES = ("x", "index", "codes", "scales", "zero_points", "y")
SIZES = ("rows", "steps", "tiles", "lines", "groups", "columns")
# Multiplying 16 bits by this puts them in both halves of a word.
BOTH = 0x10001


@dataclass(frozen=True)
class FewRows(cuda.CudaKernel):
    spec: Spec
    # How many bfloat16 terms stand for each activation. With one, they are bfloat16 already.
    terms: int
    result_dtype: str
    # What each warp takes at once: blocks of rows, tiles, and steps of depth.
    blocks: int
    tiles: int
    unrolled: int
    warps: int = 8

    signature = (pointer,) * len(ADDRESSES) + (i32,) * len(SIZES)

    @classmethod
    def choose(
        cls, weights: Matrices, rows: int, x_dtype: Any, precise: bool, dtype: Any
    ) -> "FewRows | None":
        spec = weights.spec
        has_whole_steps = (spec.group_size or STEP) % STEP == 0
        if not (spec.levels.dot_dtype and has_whole_steps and cuda.is_available()):
            return None
        terms = 1 if x_dtype == jnp.bfloat16 else 3 if precise else 2
        blocks = min(ceil_div(rows, BLOCK_ROWS), 4)
        # Several tiles share the work of reading the rows, if that leaves enough blocks.
        tiles = 2 if rows * terms > 4 and weights.columns >= 4096 else 1
        return cls(spec, terms, np.dtype(dtype).name, blocks, tiles, 4 if blocks < 3 else 2)

    def __call__(self, x: Array, weights: Matrices, index: Array) -> Array:
        result = jax.ShapeDtypeStruct((*x.shape[:2], weights.columns), self.result_dtype)
        return self.call([result], pad_to_multiple(x, 2, STEP), index, *weights.whole_tiles())[0]

    def write_body(self, call: Call) -> None:
        x, index, codes, *grid = call.arguments(4 if self.spec.symmetric else 5)
        (y,) = call.results(1)
        (batch, rows, depth), (_, tiles, lines) = x.shape(3), codes.shape(3)
        sizes = rows, depth // STEP, tiles, lines, grid[0].shape(3)[2], y.shape(3)[2]
        addresses = [each.data for each in (x, index, codes, grid[0], grid[-1], y)]
        blocks = batch * ceil_div(tiles, self.tiles) * ceil_div(rows, self.blocks * BLOCK_ROWS)
        self.launch(call, blocks, self.warps * cuda.WARP, addresses + [n.to(i32) for n in sizes])

    def write_thread(self, f: Function) -> None:
        p = SimpleNamespace(f=f, **dict(zip(ADDRESSES + SIZES, f.arguments)))
        thread, block = (cuda.special_register(f, name) for name in ("tid.x", "ctaid.x"))
        p.warp, p.lane, p.i, p.j = thread >> 5, thread & 31, thread >> 2 & 7, thread & 3
        panels, runs = ceil_div(p.rows, self.blocks * BLOCK_ROWS), ceil_div(p.tiles, self.tiles)
        p.batch, p.tile = (block // panels // runs).to(i64), block // panels % runs * self.tiles
        p.row = block % panels * (self.blocks * BLOCK_ROWS)
        self._store(p, self._sums(p))

    def _sums(self, p: Any) -> list[Value]:
        """This warp's share of the result: four floats for each tile and block of rows."""
        f, item = p.f, 2 if self.terms == 1 else 4
        matrix = cuda.load(p.index + p.batch * 4, i32).to(i64)
        # Past the last tile, row or step, a thread repeats it, and drops the result.
        tiles = [
            matrix * p.tiles.to(i64) + f.minimum(p.tile + t, p.tiles - 1).to(i64)
            for t in range(self.tiles)
        ]
        rows = [
            p.batch * p.rows.to(i64) + f.minimum(p.row + b * BLOCK_ROWS + p.i, p.rows - 1).to(i64)
            for b in range(self.blocks)
        ]
        rows = [p.x + row * p.steps.to(i64) * (STEP * item) + p.j * (8 * item) for row in rows]
        totals = [[[Variable(f.value(0, f32)) for _ in range(4)] for _ in rows] for _ in tiles]
        with f.loop(p.warp, p.steps, self.warps * self.unrolled) as first:
            wanted = [first + n * self.warps for n in range(self.unrolled)]
            steps = [f.minimum(step, p.steps - 1) for step in wanted]
            # All weights are asked for before any is used, to keep the memory busy.
            loaded = [[self._read(p, tile, step) for tile in tiles] for step in steps]
            for is_real, step, weights in zip((n < p.steps for n in wanted), steps, loaded):
                xs = [self._terms(row + step * (STEP * item)) for row in rows]
                for (codes, scales, zero_points), by_row in zip(weights, totals):
                    levels = [self._levels(*column) for column in zip(codes, zero_points)]
                    scales = [f.select(is_real, scale, 0) for scale in scales]
                    for terms, cells in zip(xs, by_row):
                        for n, (cell, new) in enumerate(zip(cells, _multiply(levels, terms))):
                            cell.value = f.multiply_add(new, scales[n // 2], cell.value)
        return [cell.value for by_row in totals for cells in by_row for cell in cells]

    def _read(self, p: Any, tile: Value, step: Value) -> tuple[Any, list[Value], list[Value]]:
        """For each of two columns: four words of two codes, the scale and the zero point."""
        f, spec = p.f, self.spec
        start = p.codes + tile * p.lines.to(i64) * LINE_BYTES + p.i * (2 * QUAD)

        def line(number: Value) -> Value:
            number = f.minimum(step * spec.bits + number, p.lines - 1)
            return cuda.load(start + number * LINE_BYTES, vector(i32, 2))

        pairs = []
        for bit in ((2 * p.j + quad) * spec.bits for quad in (0, 1)):
            low, high = line(bit >> 3), line((bit >> 3) + 1)
            for byte in (0, 8):
                pair = low >> byte
                if 8 % spec.bits:  # A code may go on in the next line.
                    pair = pair & 0xFF * BOTH | (high >> byte & 0xFF * BOTH) << 8
                pairs.append(pair >> (bit & 7) & (2**spec.bits - 1) * BOTH)
        group = step // (spec.group_size // STEP) if spec.group_size else f.value(0, i32)
        at = (tile * p.groups.to(i64) + group.to(i64)) * TILE + (2 * p.i).to(i64)
        scales = load_scales(p.scales, at, np.dtype(spec.scale_dtype).name, 2, cuda.load)
        zero_points = f.value(spec.levels.zero, vector(i32, 2))
        if not spec.symmetric:
            zero_points = cuda.load(p.zero_points + at, vector(i8, 2)).to(i32, signed=False)
        return [*zip(*map(Value.lanes, pairs))], scales.lanes(), (zero_points * BOTH).lanes()

    def _levels(self, codes: Sequence[Value], zero_point: Value) -> list[Value]:
        """Pairs of codes as pairs of bfloat16."""
        if not self.spec.levels.fits_int8:
            # Moved into place, a float8 lacks only the difference between the exponents' biases.
            info = jnp.finfo(self.spec.levels.dot_dtype)
            moved = [(c & 0x7F * BOTH) << 7 - info.nmant | (c & 0x80 * BOTH) << 8 for c in codes]
            return [_multiply_add(bits, 2.0 ** (126 + info.minexp), 0) for bits in moved]

        # Under the exponent of 128, seven bits count in ones. Under that of 2048, in sixteens.
        def parts(code: Value) -> list[Value]:
            if self.spec.bits < 8:
                return [code | _pair(128)]
            return [code & 15 * BOTH | _pair(128), code >> 4 & 15 * BOTH | _pair(2048)]

        levels = []
        for code in codes:
            low, *high = (_multiply_add(z, -1, c) for c, z in zip(parts(code), parts(zero_point)))
            levels.append(_multiply_add(low, 1, high[0]) if high else low)
        return levels

    def _terms(self, address: Value) -> list[list[Value]]:
        """Eight activations as sums of bfloat16 terms, in pairs like those of the codes."""
        if self.terms == 1:
            halves = cuda.load(address, vector(i32, 4)).lanes()
            pairs = zip(halves[::2], halves[1::2])
            return [[_pick_bytes(*pair, order) for pair in pairs for order in (0x5410, 0x7632)]]
        rest, terms = cuda.load(address, vector(f32, 8)), []
        for number in range(self.terms):
            bits = rest.view(i32) + (0x8000 if number == self.terms - 1 else 0)
            words = bits.lanes()
            terms.append([_pick_bytes(words[i], words[i + 2], 0x7632) for i in (0, 1, 4, 5)])
            rest -= (bits >> 16 << 16).view(f32)
        return terms

    def _store(self, p: Any, sums: list[Value]) -> None:
        """Adds up the warps' shares, always in the same order."""
        f, count = p.f, len(sums)
        shared = cuda.shared_memory(f, self.warps * count * cuda.WARP * 4) + p.lane * 4
        for n, value in enumerate(sums):
            cuda.store(shared + (p.warp * count + n) * (cuda.WARP * 4), value)
        cuda.synchronize_block(f)
        with f.loop(p.warp, count, self.warps) as n:
            shares = (shared + (n + w * count) * (cuda.WARP * 4) for w in range(self.warps))
            total = sum((cuda.load(share, f32) for share in shares), f.value(0, f32))
            row = p.row + (n >> 2) % self.blocks * BLOCK_ROWS + 2 * p.j + (n & 1)
            column = (p.tile + (n >> 2) // self.blocks) * TILE + 2 * p.i + (n >> 1 & 1)
            with f.when((row < p.rows) & (column < p.columns)):
                at = (p.batch * p.rows.to(i64) + row.to(i64)) * p.columns.to(i64) + column.to(i64)
                if self.result_dtype == "bfloat16":
                    narrow = f.assembly("cvt.rn.bf16.f32 $0, $1;", "=h,f", i16, total)
                    cuda.store(p.y + at * 2, narrow)
                else:
                    cuda.store(p.y + at * 4, total)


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


def _pair(value: float) -> int:
    return np.full(2, value, jnp.bfloat16).view(np.int32).item()


def _multiply_add(a: Value, b: float, c: Value | float) -> Value:
    """On pairs of bfloat16."""
    operands = (a, _pair(b), c if isinstance(c, Value) else _pair(c))
    return a.f.assembly("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", i32, *a.f.unify(*operands))


def _pick_bytes(low: Value, high: Value, order: int) -> Value:
    return low.f.call("llvm.nvvm.prmt", i32, low, high, low.f.value(order, i32))
