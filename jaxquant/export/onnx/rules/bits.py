"""Logic, shifts and reading one dtype's bits as another's."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.dtypes import itemsize_bits
from jax.extend.core import JaxprEqn

from jaxquant.export.onnx.graph import (
    Node,
    Tensor,
    carrier,
    cast,
    constant_value,
    is_float,
    onnx_type,
    op,
)
from jaxquant.export.onnx.rules.casts import converted, in_carrier
from jaxquant.export.onnx.translate import Unsupported, result_type, rule, trace

FLOAT8 = (jnp.float8_e4m3fn, jnp.float8_e5m2)


@rule("and", "not", "or", "xor")
@in_carrier
def _logic(eqn: JaxprEqn, *operands: Tensor) -> Node:
    prefix = "" if operands[0].dtype == bool else "Bitwise"
    return op(prefix + eqn.primitive.name.capitalize(), *operands)


@rule("shift_left", "shift_right_logical")
@in_carrier
def _shift(eqn: JaxprEqn, x: Tensor, count: Tensor) -> Node:
    """ONNX shifts only unsigned integers, and by less than their width. JAX gives 0 for more."""
    width = itemsize_bits(result_type(eqn).dtype)
    unsigned = np.uint64 if width == 64 else np.uint32
    bits, places = cast(x, unsigned), cast(count, unsigned)
    bits = op("BitwiseAnd", bits, unsigned(2**width - 1)) if width < 32 else bits
    direction = "LEFT" if eqn.primitive.name == "shift_left" else "RIGHT"
    shifted, known_count = (
        op("BitShift", bits, places, direction=direction),
        constant_value(count.node),
    )
    if known_count is None or not 0 <= known_count < width:
        shifted = op("Mul", shifted, cast(op("Less", places, unsigned(width)), unsigned))
    return cast(shifted, x.dtype)


@rule("shift_right_arithmetic")
def _signed_shift(eqn: JaxprEqn, x: Tensor, count: Tensor) -> Tensor:
    def shift(x: Array, count: Array) -> Array:
        signs = -lax.shift_right_logical(x, np.array(itemsize_bits(x.dtype) - 1, x.dtype))
        return lax.shift_right_logical(x ^ signs, count) ^ signs

    return trace(shift, x, count)


@rule("bitcast_convert_type")
def _bitcast(eqn: JaxprEqn, x: Tensor) -> Node:
    dtype = result_type(eqn).dtype
    if itemsize_bits(dtype) != itemsize_bits(x.dtype):
        raise Unsupported("dtypes of different widths")
    if dtype == x.dtype or not (is_float(dtype) or is_float(x.dtype)):
        return converted(x, dtype).node
    if x.dtype in FLOAT8:
        return trace(lambda x: _float8_bits(x).astype(jnp.uint8).view(dtype), x).node
    if dtype.itemsize > 1:
        bits = x if carrier(x.dtype) == x.dtype else cast(x, x.dtype)
        read = op("BitCast", bits, to=onnx_type(dtype))
        return read if carrier(dtype) == dtype else cast(read, carrier(dtype))
    if is_float(x.dtype):
        raise Unsupported(f"{x.dtype} to {dtype}")
    levels = np.arange(2 ** itemsize_bits(dtype), dtype=np.uint8).view(dtype).astype(np.float32)
    return op("Gather", levels, cast(x, np.int32))


def _float8_bits(x: Array) -> Array:
    """At a power of two, the exponent may be found one too low. The sum is then the same."""
    info, x = jnp.finfo(x.dtype), x.astype(jnp.float32)
    exponent = jnp.floor(jnp.log2(jnp.maximum(abs(x), 2.0**info.minexp))).clip(info.minexp)
    bits = jnp.round((exponent - info.minexp + abs(x) / 2**exponent) * 2**info.nmant)
    bits = jnp.where(jnp.isinf(x), 2**7 - 2**info.nmant, bits)
    return jnp.where(x == x, bits + 128 * (x + 1 / x < 0), 127)
