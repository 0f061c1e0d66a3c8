"""Range nudging and fake quantization, equal to TensorFlow's bit for bit."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxquant.native.primitive import Operation, vary_together
from jaxquant.ops.arguments import check_bits, float_dtype, per_channel
from jaxquant.ops.derivatives import with_derivative_of
from jaxquant.ops.numerics import divide, round_half_away, unfused


class Nudged(NamedTuple):
    """A quantization range that has been shifted so that zero is exactly one of its levels.

    Attributes:
        lower: The lowest level.
        upper: The highest level.
        scale: The distance between neighbouring levels.
        zero_point: The code of zero, as a float.

    Examples:
        >>> import jaxquant as jq
        >>> [float(field) for field in jq.nudge(-0.9, 2.1, bits=2)]
        [-1.0, 2.0, 1.0, 1.0]
    """

    lower: Array
    upper: Array
    scale: Array
    zero_point: Array


def nudge(lower: ArrayLike, upper: ArrayLike, bits: int = 8, narrow_range: bool = False) -> Nudged:
    """Shifts a quantization range by the least amount that makes zero one of its levels.

    With codes from `qmin` to `qmax = 2^bits - 1`:

        scale      = (upper - lower) / (qmax - qmin)
        zero_point = round(clip(qmin - lower / scale, qmin, qmax))
        lower, upper = (qmin - zero_point) * scale, (qmax - zero_point) * scale

    Args:
        lower: The lower bound, or one for each channel.
        upper: The upper bound, likewise.
        bits: The width of a code, from 2 to 16.
        narrow_range: Whether `qmin` is 1 and not 0.

    Returns:
        The shifted bounds, with their scale and zero point.

    Raises:
        ValueError: For an empty range other than `[0, 0]`. If it is traced, and so cannot be
            checked, the smallest range that holds both bounds and zero takes its place.

    Examples:
        >>> import jaxquant as jq
        >>> nudged = jq.nudge(-0.75, 2.25, bits=2)
        >>> float(nudged.lower), float(nudged.upper)
        (-1.0, 2.0)
    """
    return _nudge(*_checked_range(lower, upper, bits), bits, narrow_range)[0]


def fake_quant(
    x: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    bits: int = 8,
    narrow_range: bool = False,
    *,
    channel_axis: int = -1,
) -> Array:
    """Simulates quantization: clips to a range, and rounds to the nearest of its levels.

    The range is first shifted by `nudge`. The gradient passes straight through to `x` inside it,
    and goes to the bound that clipped it outside.

    Args:
        x: The values.
        lower: The lower bound: a scalar, or a vector along `channel_axis`.
        upper: The upper bound, likewise.
        bits: The width of a code, from 2 to 16.
        narrow_range: Whether to leave out the lowest code.
        channel_axis: The axis of `x` that vector bounds go along.

    Returns:
        The rounded values, as floats of the shape of `x`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> jq.fake_quant(jnp.array([-1.0, 0.4, 0.6, 9.0]), 0.0, 3.0, bits=2)
        Array([0., 0., 1., 3.], dtype=float32)
    """
    lower, upper = _checked_range(lower, upper, bits)
    values = jnp.asarray(x, jnp.float32)
    lower = per_channel("lower and upper", lower, values, channel_axis)
    values, lower, upper = vary_together(values, lower, upper.reshape(lower.shape))
    return _fake_quant(values, lower, upper, bits, narrow_range).astype(float_dtype(x))


def _checked_range(lower: ArrayLike, upper: ArrayLike, bits: int) -> tuple[Array, Array]:
    check_bits(bits)
    if not any(isinstance(b, jax.core.Tracer) for b in jax.tree.leaves((lower, upper))):
        low, high = np.broadcast_arrays(np.asarray(lower, "f4"), np.asarray(upper, "f4"))
        valid = np.isfinite(low) & np.isfinite(high) & ((low < high) | (low == 0) & (high == 0))
        if not valid.all():
            channel = f" in channel {np.argmin(valid)}" if valid.ndim else ""
            raise ValueError(
                "A range needs finite bounds with lower < upper (or both zero), got "
                f"lower={low[~valid][0]:g} and upper={high[~valid][0]:g}{channel}."
            )
    lower, upper = jnp.broadcast_arrays(jnp.asarray(lower, "f4"), jnp.asarray(upper, "f4"))
    return lower, upper


@partial(jax.jit, static_argnums=(2, 3))
def _nudge(lower: Array, upper: Array, bits: int, narrow_range: bool) -> tuple[Nudged, Array]:
    """`nudge`, and `1 / scale` as TensorFlow rounds it. A range of no width has the scale zero."""
    qmin, qmax = float(narrow_range), 2.0**bits - 1
    # XLA would fold constant bounds into their neighbours, which moves ties.
    lower, upper = jax.lax.optimization_barrier((lower, upper))
    lower, upper = (
        jnp.where(lower < upper, lower, jnp.minimum(upper, 0)),
        jnp.where(lower < upper, upper, jnp.maximum(lower, 0)),
    )
    has_width = upper - lower > (qmax - qmin) * float(jnp.finfo(jnp.float32).tiny)
    width = jnp.where(has_width, upper - lower, 1)
    scale = divide(width, qmax - qmin)
    inverse = divide(jnp.full_like(width, qmax - qmin), width)
    zero_point = round_half_away(jnp.clip(qmin - divide(lower, scale), qmin, qmax))
    scale = jnp.where(has_width, scale, 0)
    lower, upper = unfused((qmin - zero_point) * scale), unfused((qmax - zero_point) * scale)
    return Nudged(lower, upper, scale, zero_point), inverse


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
@partial(jax.jit, static_argnums=(3, 4))
def _fake_quant(x: Array, lower: Array, upper: Array, bits: int, narrow_range: bool) -> Array:
    (lower, upper, scale, _), inverse = _nudge(lower, upper, bits, narrow_range)
    zero = jnp.floor(unfused(-lower * inverse) + 0.5)
    # TensorFlow divides by a scalar range's scale, but multiplies by a channel's inverse.
    step = inverse if lower.ndim else scale + (scale == 0)
    return ROUND(x, lower, upper, step, zero, scale, divides=lower.ndim == 0)[0]


def _forward(
    x: Array, lower: Array, upper: Array, bits: int, narrow_range: bool
) -> tuple[Array, tuple[Array, Array, Array]]:
    y = _fake_quant(*jax.lax.stop_gradient((x, lower, upper)), bits, narrow_range)
    # Derivatives of a higher order pass through this result, in forward mode too.
    clipping = partial(clip_to_range, bits=bits, narrow_range=narrow_range)
    return with_derivative_of(clipping, y, x, lower, upper), (x, lower, upper)


def clip_to_range(x: Array, lower: Array, upper: Array, bits: int, narrow_range: bool) -> Array:
    """A plain function with the derivatives of `fake_quant`, for float32 operands."""
    low, high = _clipping_bounds(*jax.lax.stop_gradient((lower, upper)), bits, narrow_range)
    return jnp.where(x < low, lower, jnp.where(x > high, upper, x))


def _clipping_bounds(
    lower: Array, upper: Array, bits: int, narrow_range: bool
) -> tuple[Array, Array]:
    """The nudged bounds, outside which gradients stop. A range of no width stops none."""
    (lower, upper, scale, _), _ = _nudge(lower, upper, bits, narrow_range)
    return jnp.where(scale > 0, lower, -jnp.inf), jnp.where(scale > 0, upper, jnp.inf)


@partial(jax.jit, static_argnums=(0, 1))
def _backward(
    bits: int, narrow_range: bool, saved: tuple[Array, Array, Array], g: Array
) -> tuple[Array, ...]:
    x, lower, upper = saved
    return tuple(ROUTE(x, g, *_clipping_bounds(lower, upper, bits, narrow_range)))


def _round(x: Array, *grid: Array, divides: bool) -> list[Array]:
    lower, upper, step, zero, scale = grid
    shifted = jnp.clip(x, lower, upper) - lower
    steps = divide(shifted, step) if divides else unfused(shifted * step)
    return [jnp.where(x == x, jnp.floor((steps - zero) + 0.5) * scale, x)]


def _route(x: Array, g: Array, lower: Array, upper: Array) -> list[Array]:
    """Sends each element of `g` to `x` or to the bound that clipped it."""
    below, above = x < lower, x > upper
    others = [axis for axis in range(x.ndim) if axis != x.ndim - lower.ndim or lower.size == 1]
    sums = [jnp.where(side, g, 0).sum(others).reshape(lower.shape) for side in (below, above)]
    return [jnp.where(below | above, 0, g), *sums]


ROUND = Operation("fake_quant", _round)
ROUTE = Operation("fake_quant_backward", _route)
_fake_quant.defvjp(_forward, _backward)
