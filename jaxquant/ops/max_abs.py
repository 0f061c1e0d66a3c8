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
    """Quantizes symmetrically, with the largest magnitude as the scale.

    With `B = 2^(bits - 1) - 1`, `codes = round(B * x / scale)` and `scale = max|x|`.

    Args:
        x: The values.
        bits: The width of a code, from 2 to 16.
        channel_axis: If given, each position on this axis gets a scale of its own.

    Returns:
        The codes and the scale. The codes are whole numbers held as floats, so that a gradient can
        pass straight through the rounding. The scale carries no gradient.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> codes, scale = jq.ops.quantize_max_abs(jnp.array([-2.0, 0.5]))
        >>> codes.tolist(), float(scale)
        ([-127.0, 32.0], 2.0)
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
    """Dequantizes the codes of `quantize_max_abs`.

    Args:
        x: The codes.
        scale: The magnitude that the largest code stands for.
        max_range: The largest code, such as 127.

    Returns:
        `(x * scale) / max_range`, in the dtype of `x` if that is a float, and else in float32.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> jq.ops.dequantize_max_abs(jnp.array([-127, 0]), 2.0, 127).tolist()
        [-2.0, 0.0]
    """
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
    """Dequantizes a weight's codes, or sums of products of codes, with a scale for each channel.

    With `B = 2^(bits - 1) - 1` for each operand, without and with `activation_scale`:

        y = (x * weight_scales[c]) / Bw
        y = ((x * weight_scales[c]) * activation_scale) / (Bw * Ba)

    Args:
        x: The codes, or the sums.
        weight_scales: The weight's largest magnitude in each channel.
        activation_scale: For sums, the activations' largest magnitude.
        weight_bits: The width of the weight's codes.
        activation_bits: The width of the activations' codes.
        channel_axis: The axis of `x` that holds the channels.

    Returns:
        `y`, in the dtype of `x` if that is a float, and else in float32.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> jq.ops.dequantize_channel_wise(jnp.array([127, 127]), jnp.array([1.0, 3.0])).tolist()
        [1.0, 3.0]
    """
    max_range = largest_code(weight_bits, "weight_bits")
    codes = at_least_float32(x)
    scale = per_channel("weight_scales", weight_scales, codes, channel_axis)
    if activation_scale is not None:
        max_range *= largest_code(activation_bits, "activation_bits")
        codes, scale = codes * scale, jnp.asarray(activation_scale)
    return dequantize_max_abs(codes, scale, float(max_range)).astype(float_dtype(x))
