"""Checks and conversions of the operators' arguments."""

import numbers

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index


def check_bits(bits: int, name: str = "bits") -> None:
    if not isinstance(bits, numbers.Integral) or not 2 <= bits <= 16:
        raise ValueError(f"{name} must be a Python integer from 2 to 16, got {bits!r}.")


def largest_code(bits: int, name: str = "bits") -> int:
    """The largest symmetric signed code, `2^(bits - 1) - 1`."""
    check_bits(bits, name)
    return 2 ** (int(bits) - 1) - 1


def at_least_float32(x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def float_dtype(x: ArrayLike) -> jnp.dtype:
    """The dtype of an operator's result: that of `x` if it is a float, else float32."""
    dtype = jnp.asarray(x).dtype
    return dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.dtype(jnp.float32)


def per_channel(name: str, values: ArrayLike, x: Array, channel_axis: int) -> Array:
    """A scalar, or a vector with a value for each channel, shaped to broadcast against `x`."""
    values = jnp.asarray(values, x.dtype)
    if values.ndim == 0:
        return values
    axis = normalize_axis_index(channel_axis, x.ndim, "channel_axis")
    if values.shape not in ((x.shape[axis],), (1,)):
        raise ValueError(
            f"{name} must be a scalar or have shape ({x.shape[axis]},), one value for each channel "
            f"on axis {channel_axis} of an input of shape {x.shape}, got shape {values.shape}."
        )
    return values.reshape(-1, *[1] * (x.ndim - axis - 1))
