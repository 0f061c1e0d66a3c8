"""How tuned kernels turn packed codes and stored scales into floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from llvmlite import ir

from jaxquant.arrays.formats import Float8, Table
from jaxquant.arrays.packing import LINE_BYTES, TILE, pack_depth, pack_shape, recut
from jaxquant.arrays.spec import Spec
from jaxquant.native.codegen import Value, f32, i32, integer, vector
from jaxquant.native.ffi import Operand


@dataclass(frozen=True)
class Decoder:
    """Reads the arrays of `Matrices.whole_tiles`, and leaves out the matrices' `unit`."""

    spec: Spec
    scale_dtype: str
    zero_point_dtype: str | None

    @classmethod
    def of(cls, m: Any) -> "Decoder":
        """For `Matrices` that have whole packs."""
        zero_point_dtype = None if m.zero_point is None else m.zero_point.dtype.name
        return cls(m.spec, m.scale.dtype.name, zero_point_dtype)

    @property
    def operand_count(self) -> int:
        return 3 if self.zero_point_dtype else 2

    def values(self, p: Any, tile: Value, row: Value) -> list[Value]:
        """A tile's vector for each row of the pack from `row`. `read_weights` has set up `p`."""
        bits, lines = self.spec.bits, pack_shape(self.spec.bits)[1]
        at = (tile * p.groups + (row // self.spec.group_size if self.spec.group_size else 0)) * TILE
        scale = load_floats(p.scales, at, self.scale_dtype, TILE)
        zero: Any = self.spec.levels.zero
        if self.zero_point_dtype:
            zero = load_floats(p.zero_points, at, self.zero_point_dtype, TILE)
        pack = p.codes + (tile * p.lines + row // pack_depth(bits) * lines) * LINE_BYTES
        words = [(pack + i * LINE_BYTES).load(vector(i32, TILE)) for i in range(lines)]
        by_byte = [recut(each, 8, bits) for each in zip(*(recut([w], 32, 8) for w in words))]
        return [self._level(code, zero) * scale for quad in zip(*by_byte) for code in quad]

    def _level(self, code: Value, zero: Any) -> Value:
        levels = self.spec.levels
        if isinstance(levels, Table):
            return code.choose([code.f.value(x, vector(f32, TILE)) for x in levels.values])
        if isinstance(levels, Float8):
            return _from_float8(code, levels.dot_dtype)
        return code.to(f32) - zero


def read_weights(p: Any, operands: Sequence[Operand]) -> None:
    """Gives a kernel's context the arrays of `Matrices.whole_tiles`, and their sizes."""
    codes, scales = operands[:2]
    p.codes, p.scales, p.zero_points = codes.data, scales.data, operands[-1].data
    (_, p.tiles, p.lines), p.groups = codes.shape(3), scales.shape(3)[2]


def load_floats(array: Value, at: Value, dtype: str, lanes: int) -> Value:
    """Scales or zero points as float32."""
    size = jnp.dtype(dtype).itemsize
    return widen_floats((array + at * size).load(vector(integer(8 * size), lanes)), dtype)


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
