"""Arithmetic that rounds the same way eager and jitted."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from jaxquant.native.primitive import Operation, batched_in_front


def divide(a: Array, b: Array | float) -> Array:
    """Divides with correct rounding on every platform. `a` must have the result's shape."""
    return DIVIDE(a, jnp.where(a == a, b, 1).astype(a.dtype))[0]


def _divide(a: Array, b: Array) -> list[Array]:
    """With no barrier, XLA would multiply by the reciprocal of a broadcast `b`."""
    return [a / lax.optimization_barrier(b)]


DIVIDE = Operation("divide", _divide)
DIVIDE.map_leading_axes()


def unfused(x: Array) -> Array:
    """Keeps XLA from fusing the product `x` into a multiply-add. NaN becomes zero."""
    return jnp.where(x == x, x, 0)


def largest_magnitude(x: Array, axes: tuple[int, ...]) -> Array:
    """`max(abs(x))` with the axes kept. It keeps NaN, which XLA's maximum may skip."""
    return LARGEST_MAGNITUDE(lax.stop_gradient(x), axes=tuple(axis % x.ndim for axis in axes))[0]


def _largest_magnitude(x: Array, axes: tuple[int, ...]) -> list[Array]:
    bits = lax.bitcast_convert_type(jnp.abs(x), f"int{8 * x.dtype.itemsize}")
    return [lax.bitcast_convert_type(bits.max(axes, keepdims=True, initial=0), x.dtype)]


def _batch(leaves: list[Array], mapped: list[int | None], tree: Any, axes: tuple[int, ...]) -> Any:
    (x,) = batched_in_front(leaves, mapped)
    return [largest_magnitude(x, tuple(axis + 1 for axis in axes))], [0]


# A primitive, so that exporters need not read bits.
LARGEST_MAGNITUDE = Operation("largest_magnitude", _largest_magnitude)
batching.primitive_batchers[LARGEST_MAGNITUDE.primitive] = _batch


def round_half_away(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)
