"""Dequantization fused with a bias and inference batch norm."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxquant.ops.arguments import per_channel
from jaxquant.ops.numerics import divide, round_half_away


@partial(jax.jit, static_argnames=("channel_axis", "relu"))
def dequant_add_bn(
    acc: ArrayLike,
    activation_scale: ArrayLike,
    weight_scale: ArrayLike,
    bias: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    *,
    epsilon: float = 1e-5,
    channel_axis: int = 1,
    relu: bool = False,
    output_scale: ArrayLike | None = None,
) -> Array:
    """Dequantizes integer sums, adds a bias and applies batch norm, in one pass over memory.

        inv = gamma / sqrt(var + epsilon)
        y   = inv * (activation_scale / weight_scale) * acc + inv * (bias - mean) + beta

    Each scale and statistic is a scalar, or a vector with a value for each channel.

    Args:
        acc: The sums of an integer matmul or convolution.
        activation_scale: The inputs' scale, which multiplies.
        weight_scale: The weights' scale, which divides.
        bias: The layer's bias.
        mean: The batch norm's running mean.
        var: Its running variance.
        gamma: Its learned scale.
        beta: Its learned offset.
        epsilon: Added to the variance.
        channel_axis: The axis of `acc` that holds the channels.
        relu: Whether to clamp the result at zero.
        output_scale: If given, requantizes the result as `round(y * 127 / output_scale)`,
            saturating at 127.

    Returns:
        An array of the shape of `acc`: float32, or int8 given `output_scale`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> acc, statistics = jnp.array([[8, -8]]), dict(mean=0, var=1, gamma=1, beta=0, epsilon=0)
        >>> jq.ops.dequant_add_bn(acc, 1.0, 4.0, bias=1.0, relu=True, **statistics).tolist()
        [[3.0, 0.0]]
    """
    sums = jnp.asarray(acc, jnp.float32)
    channels = partial(per_channel, x=sums, channel_axis=channel_axis)
    inverse = channels("gamma", gamma) / jnp.sqrt(channels("var", var) + epsilon)
    step = channels("activation_scale", activation_scale) / channels("weight_scale", weight_scale)
    shift = inverse * (channels("bias", bias) - channels("mean", mean)) + channels("beta", beta)
    y = sums * (inverse * step) + shift
    y = jnp.where(y <= 0, 0, y) if relu else y
    if output_scale is None:
        return y
    codes = round_half_away(divide(y * 127, channels("output_scale", output_scale)))
    return jnp.clip(codes, -127, 127).astype(jnp.int8)
