"""Codes packed with no spare bits, in the order that the CPU kernels read them.

A matrix is cut into tiles of 16 columns. A tile is a sequence of 64-byte lines, each with four
bytes of every column, because integer dot-product instructions sum four neighbouring bytes.
Four consecutive codes of a column make a quad. A pack is the fewest quads that fill whole lines:
byte `i` of those lines holds code `i` of each quad as one little-endian bit string.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

TILE = 16
QUAD = 4
LINE_BYTES = TILE * QUAD

# A JAX array or a kernel's vector.
Bits = Any


def pack_shape(bits: int) -> tuple[int, int]:
    """The number of quads in a pack, and of the lines that they fill."""
    return 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8)


def pack_depth(bits: int) -> int:
    """The number of one column's codes in a pack."""
    return pack_shape(bits)[0] * QUAD


def packed_shape(matrices_shape: Sequence[int], bits: int) -> tuple[int, int, int, int]:
    """The shape of `[matrix, depth, column]` codes once they are tiled and packed."""
    count, depth, columns = matrices_shape
    lines = -(-depth // pack_depth(bits)) * pack_shape(bits)[1]
    return count, -(-columns // TILE), lines, min(columns, TILE) * QUAD


def recut(fields: Sequence[Bits], old_width: int, new_width: int) -> list[Bits]:
    """Reads `fields` as one little-endian bit string, and cuts it into fields of another width."""

    def overlap(old: int, new: int) -> Bits:
        shift = old * old_width - new * new_width
        field = fields[old]
        moved = field << shift if shift >= 0 else field >> -shift
        return moved & (2**new_width - 1) if shift + old_width > new_width else moved

    def field(new: int) -> Bits:
        first, last = new * new_width // old_width, ((new + 1) * new_width - 1) // old_width
        return functools.reduce(operator.or_, (overlap(old, new) for old in range(first, last + 1)))

    return [field(new) for new in range(len(fields) * old_width // new_width)]


def pad_to_multiple(x: Array, axis: int, multiple: int, value: float = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths, constant_values=x.dtype.type(value)) if widths[axis][1] else x


def to_tiles(x: Array, padding: float = 0) -> Array:
    """`[matrix, row, column]` to `[matrix, tile, row, column]`. A lone tile is not padded."""
    count, rows, columns = x.shape
    width = min(columns, TILE)
    return pad_to_multiple(x, 2, width, padding).reshape(count, rows, -1, width).swapaxes(1, 2)


def from_tiles(tiles: Array, columns: int) -> Array:
    count, _, rows, _ = tiles.shape
    return tiles.swapaxes(1, 2).reshape(count, rows, -1)[..., :columns]


def pack(codes: Array, bits: int) -> Array:
    """Unsigned codes `[..., depth, column]` to bytes `[..., line, column * 4]`."""
    *leading, _, width = codes.shape
    quads, _ = pack_shape(bits)
    packs = pad_to_multiple(codes, -2, quads * QUAD).reshape(*leading, -1, quads, QUAD, width)
    lines = jnp.stack(recut(jnp.unstack(packs, axis=-3), bits, 8), axis=-3).astype(jnp.uint8)
    return lines.swapaxes(-1, -2).reshape(*leading, -1, width * QUAD)


def unpack(packed: Array, bits: int, depth: int) -> Array:
    """The inverse of `pack`, as int32."""
    *leading, length, line_bytes = packed.shape
    (quads, lines), width = pack_shape(bits), line_bytes // QUAD
    packs = packed.reshape(*leading, length // lines, lines, width, QUAD).swapaxes(-1, -2)
    codes = jnp.stack(recut(jnp.unstack(packs.astype(jnp.int32), axis=-3), 8, bits), axis=-3)
    return codes.reshape(*leading, length // lines * quads * QUAD, width)[..., :depth, :]
