"""How a warp reads packed weights: one tile's 16 columns, 32 values of depth at a time.

Lane `4 * i + j` takes columns `2 * i` and `2 * i + 1`, and eight values from depth `8 * j`. It
holds them in pairs, each in the halves of a word: values 0 and 2, 1 and 3, 4 and 6, 5 and 7.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import TILED
from jaxquant.arrays.tiles import LINE_BYTES, QUAD, TILE
from jaxquant.kernels.decoding import Tiles, widen_floats
from jaxquant.native import cuda
from jaxquant.native.codegen import Value, i8, i32, i64, integer, vector
from jaxquant.native.ffi import Call

STEP = 32
# Multiplying 16 bits by this puts them in both halves of a word.
BOTH = 0x10001


@dataclass(frozen=True)
class TileReader:
    """Writes the code that loads and decodes weights of one format."""

    spec: Spec
    scale_dtype: str

    @staticmethod
    def can_read(weights: Matrices) -> bool:
        spec = weights.spec
        is_known = spec.levels.dot_dtype is not None and not weights.has_float_zero_point
        fits = is_known and weights.packing == TILED and (spec.group_size or STEP) % STEP == 0
        return fits and cuda.is_available()

    @classmethod
    def of(cls, weights: Matrices) -> "TileReader":
        return cls(weights.spec, weights.scale.dtype.name)

    def arguments(self, call: Call) -> Tiles:
        """Reads the weights from a call on the host, with their sizes as int32 for the GPU."""
        weights = Tiles.read(call, has_zero_points=not self.spec.symmetric)
        return Tiles(*weights[:3], *(size.to(i32) for size in weights[3:]))

    def fetch(self, weights: Tiles, thread: cuda.Thread, tile: Value, step: Value) -> list[Value]:
        """The lane's scales, zero points and lines as they lie in memory."""
        f, spec, (i, j) = tile.f, self.spec, lane(thread)
        group = step // (spec.group_size // STEP) if spec.group_size else f.value(0, i32)
        first, at = tile * weights.groups.to(i64) * TILE, group * TILE + 2 * i
        size = np.dtype(self.scale_dtype).itemsize
        scales = cuda.load(weights.scales + first * size + at * size, vector(integer(8 * size), 2))
        zero_points = f.value(spec.levels.zero, vector(i8, 2))
        if not spec.symmetric:
            zero_points = cuda.load(weights.zero_points + first + at, vector(i8, 2))
        start = weights.codes + tile * weights.lines.to(i64) * LINE_BYTES + i * (2 * QUAD)
        bits = [(2 * j + quad) * spec.bits >> 3 for quad in (0, 1)]
        # A code may go on in the next line. Past the last line, the activations are zero.
        numbers = bits + [n + 1 for n in bits] if 8 % spec.bits else bits[: 1 + (spec.bits == 8)]
        lines = (f.minimum(step * spec.bits + n, weights.lines - 1) for n in numbers)
        return [
            scales,
            zero_points,
            *(cuda.load(start + n * LINE_BYTES, vector(i32, 2)) for n in lines),
        ]

    def scales(self, fetched: Sequence[Value]) -> list[Value]:
        return widen_floats(fetched[0], self.scale_dtype).lanes()

    def levels(self, thread: cuda.Thread, fetched: Sequence[Value]) -> list[list[Value]]:
        """For each of the two columns, four pairs of bfloat16, which holds every level exactly."""
        bits, (_, zero_points, *lines), pairs = self.spec.bits, fetched, []
        for quad in (0, 1):
            for byte in (0, 8):
                pair = lines[quad % len(lines)] >> byte
                if 8 % bits:
                    pair = pair & 0xFF * BOTH | (lines[2 + quad] >> byte & 0xFF * BOTH) << 8
                pairs.append((pair >> ((2 * lane(thread)[1] + quad) * bits & 7)).lanes())
        zeros = (zero_points.to(i32, signed=False) * BOTH).lanes()
        return [[self._level(pair[c], zeros[c]) for pair in pairs] for c in (0, 1)]

    def _level(self, codes: Value, zero_point: Value) -> Value:
        levels = self.spec.levels
        if not levels.fits_int8:
            # Moved into place, a float8 lacks only the difference between the exponents' biases.
            info = jnp.finfo(levels.dot_dtype)
            moved = (codes & 0x7F * BOTH) << 7 - info.nmant | (codes & 0x80 * BOTH) << 8
            return _multiply_add(moved, 2.0 ** (126 + info.minexp), codes.f.value(0, i32))

        def digit(shift: int, bits: int) -> Value:
            # The mantissa of the bfloat16 128 counts in ones, and that of 2048 in sixteens. So
            # putting bits there converts them, and subtracting the zero point's cancels the rest.
            mask, exponent = (2**bits - 1) * BOTH, _pair(128 << shift)
            operands = codes.f.unify(codes >> shift, mask, exponent)
            masked = codes.f.assembly("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", i32, *operands)
            return _multiply_add(zero_point >> shift & mask | exponent, -1, masked)

        if levels.bits < 8:
            return digit(0, levels.bits)
        return _multiply_add(digit(0, 4), 1, digit(4, 4))


def lane(thread: cuda.Thread) -> tuple[Value, Value]:
    """A thread's place in its warp, as the `(i, j)` of lane `4 * i + j`."""
    return thread.number >> 2 & 7, thread.number & 3


def pick_bytes(low: Value, high: Value, order: int) -> Value:
    """Each hex digit of `order` says which of the eight bytes goes to its place."""
    return low.f.call("llvm.nvvm.prmt", i32, low, high, low.f.value(order, i32))


def _pair(value: float) -> int:
    """The word that holds a number twice, as bfloat16."""
    return np.full(2, value, jnp.bfloat16).view(np.int32).item()


def _multiply_add(a: Value, b: float, c: Value) -> Value:
    """`a * b + c`, where each word of `a` and `c` is a pair of bfloat16."""
    operands = a.f.unify(a, _pair(b), c)
    return a.f.assembly("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", i32, *operands)
