"""How tuned kernels turn packed codes and stored scales into floats."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from llvmlite import ir

from jaxquant.arrays.formats import Float8, Table
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import TILED
from jaxquant.arrays.spec import Spec
from jaxquant.arrays.tiles import (
    LINE_BYTES,
    QUAD,
    TILE,
    pack_depth,
    pack_shape,
    pad_to_multiple,
    recut,
)
from jaxquant.native.codegen import Value, f32, i32, integer, vector
from jaxquant.native.ffi import Call


def whole_tiles(weights: Matrices) -> list[Array]:
    """What kernels read: all but `unit`, with scales for each column and a lone tile padded."""
    weights = weights.repack(TILED)
    count, tiles, _, line_bytes = weights.codes.shape
    width = line_bytes // QUAD
    parts = [weights.codes] + [
        jnp.broadcast_to(part, (count, tiles, part.shape[2], width))
        for part in jax.tree.leaves((weights.scale, weights.zero_point))
    ]
    return [pad_to_multiple(part, 3, part.shape[3] // width * TILE) for part in parts]


class Tiles(NamedTuple):
    """The arrays of `whole_tiles` in a kernel, and the sizes of their axes."""

    codes: Value
    scales: Value
    zero_points: Value
    tiles: Value
    lines: Value
    groups: Value

    @classmethod
    def read(cls, call: Call, has_zero_points: bool) -> "Tiles":
        codes, *grids = call.arguments(2 + has_zero_points)
        (_, tiles, lines), (_, _, groups) = codes.shape(3), grids[0].shape(3)
        return cls(codes.data, grids[0].data, grids[-1].data, tiles, lines, groups)


@dataclass(frozen=True)
class TileDecoder:
    """Reads `Tiles` whose packs lie within groups, and leaves out the matrices' `unit`."""

    spec: Spec
    scale_dtype: str
    zero_point_dtype: str | None

    @classmethod
    def of(cls, weights: Matrices) -> "TileDecoder":
        zero_point_dtype = None if weights.zero_point is None else weights.zero_point.dtype.name
        return cls(weights.spec, weights.scale.dtype.name, zero_point_dtype)

    def values(self, weights: Tiles, tile: Value, row: Value) -> list[Value]:
        """A tile's vector for each row of the pack from `row`."""
        bits, lines, size = self.spec.bits, pack_shape(self.spec.bits)[1], self.spec.group_size
        at = (tile * weights.groups + (row // size if size else 0)) * TILE
        scale = load_floats(weights.scales, at, self.scale_dtype, TILE)
        zero: Value | int = self.spec.levels.zero
        if self.zero_point_dtype:
            zero = load_floats(weights.zero_points, at, self.zero_point_dtype, TILE)
        pack = weights.codes + (tile * weights.lines + row // pack_depth(bits) * lines) * LINE_BYTES
        words = [(pack + i * LINE_BYTES).load(vector(i32, TILE)) for i in range(lines)]
        by_byte = [recut(each, 8, bits) for each in zip(*(recut([w], 32, 8) for w in words))]
        return [self._level(code, zero) * scale for quad in zip(*by_byte) for code in quad]

    def _level(self, code: Value, zero: Value | int) -> Value:
        levels = self.spec.levels
        if isinstance(levels, Table):
            return code.choose([code.f.value(x, vector(f32, TILE)) for x in levels.values])
        if isinstance(levels, Float8):
            return _from_float8(code, levels.dot_dtype)
        return code.to(f32) - zero


def load_floats(
    array: Value, at: Value, dtype: str, lanes: int, mask: Value | None = None
) -> Value:
    """Scales or zero points as float32."""
    size = jnp.dtype(dtype).itemsize
    return widen_floats((array + at * size).load(vector(integer(8 * size), lanes), mask), dtype)


def widen_floats(stored: Value, dtype: str) -> Value:
    """The float32 values of scales or zero points that were read as integers."""
    if dtype == "float32":
        return stored.view(f32)
    if dtype == "float16":
        halves = stored.f.emit("bitcast", stored, vector(ir.HalfType(), stored.type.count))
        return stored.f.emit("fpext", halves, vector(f32, stored.type.count))
    bits = stored.to(i32, signed=False)
    if jnp.issubdtype(dtype, jnp.integer):
        return bits.to(f32)
    if dtype == "float8_e4m3fn":
        return _from_float8(bits, dtype)
    return (bits << (16 if dtype == "bfloat16" else 23)).view(f32)


def _from_float8(code: Value, dtype: Any) -> Value:
    """For finite values. XLA's threads take a subnormal float32 for zero, so none is made."""
    info = jnp.finfo(dtype)
    as_normal = (((code & 0x7F) << 23 - info.nmant) + (126 + info.minexp << 23)).view(f32)
    # Read so, a subnormal is half its value plus half the smallest normal.
    magnitude = code.f.minimum(as_normal, code.f.multiply_add(as_normal, 2, -(2.0**info.minexp)))
    return (magnitude.view(i32) | (code & 0x80) << 24).view(f32)
