"""Symmetric quantization by the largest magnitude, equal to Paddle's bit for bit."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index

from jaxquant.ops.arguments import at_least_float32, float_dtype, largest_code, per_channel
from jaxquant.ops.derivatives import straight_through
from jaxquant.ops.numerics import divide, largest_magnitude, round_half_away


def quantize_max_abs(
    x: ArrayLike, bits: int = 8, *, channel_axis: int | None = None
) -> tuple[Array, Array]:
    """Returns `codes = round(B * x / scale)` and `scale = max|x|`, where `B = 2^(bits - 1) - 1`.

    The codes are whole numbers held as floats, so that a gradient can pass straight through the
    rounding. The scale carries no gradient; it is a vector if `channel_axis` is given.
    """
    limit = largest_code(bits)
    x = at_least_float32(x)
    kept = None if channel_axis is None else normalize_axis_index(channel_axis, x.ndim)
    others = tuple(axis for axis in range(x.ndim) if axis != kept)
    scale = largest_magnitude(lax.stop_gradient(x), others)
    # The factor would overflow for a zero or nearly subnormal scale.
    tiny = float(jnp.finfo(x.dtype).tiny)
    divisor = jnp.where(scale < limit * tiny, 1, scale)
    # The inverse of a huge one would be subnormal, which XLA takes for zero.
    x, divisor = (jnp.where(scale > 1 / tiny, part / 4, part) for part in (x, divisor))
    inverse = lax.optimization_barrier(divide(jnp.ones_like(divisor), divisor))
    # The barriers keep XLA from reordering the products.
    steps = x * lax.optimization_barrier(limit * inverse)
    return straight_through(round_half_away(steps), steps), scale.squeeze(others)


def dequantize_max_abs(x: ArrayLike, scale: ArrayLike, max_range: float) -> Array:
    """Returns `(x * scale) / max_range`."""
    if isinstance(max_range, int | float) and not max_range > 0:
        raise ValueError(f"max_range must be positive, got {max_range!r}.")
    codes = at_least_float32(x)
    return divide(codes * jnp.asarray(scale, codes.dtype), max_range).astype(float_dtype(x))


def dequantize_channel_wise(
    x: ArrayLike,
    weight_scales: ArrayLike,
    activation_scale: ArrayLike | None = None,
    *,
    weight_bits: int = 8,
    activation_bits: int = 8,
    channel_axis: int = 0,
) -> Array:
    """Dequantizes a weight's codes or, given `activation_scale`, sums of products of codes.

    With `B = 2^(bits - 1) - 1` for each operand:

        y = (x * weight_scales[c]) / Bw
        y = ((x * weight_scales[c]) * activation_scale) / (Bw * Ba)
    """
    max_range = largest_code(weight_bits, "weight_bits")
    codes = at_least_float32(x)
    scale = per_channel("weight_scales", weight_scales, codes, channel_axis)
    if activation_scale is not None:
        max_range *= largest_code(activation_bits, "activation_bits")
        codes, scale = codes * scale, jnp.asarray(activation_scale)
    return dequantize_max_abs(codes, scale, float(max_range)).astype(float_dtype(x))
