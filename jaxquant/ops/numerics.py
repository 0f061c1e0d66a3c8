"""Arithmetic that rounds the same way eager and jitted."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from jaxquant.native import primitive


def divide(a: Array, b: Array | float) -> Array:
    """`a / b` for an `a` of the result's shape, correctly rounded."""
    return _divide_p.bind(*vary_together(a, jnp.where(a == a, b, 1).astype(a.dtype)))[0]


def _divide_behind_barrier(a: Array, b: Array) -> list[Array]:
    """XLA would multiply by the reciprocal of a broadcast `b`."""
    return [a / lax.optimization_barrier(b)]


def _divide_in_float64(a: Array, b: Array) -> list[Array]:
    """On a GPU, XLA's float32 division is off by up to two units in the last place."""
    with jax.enable_x64():
        # LLVM would narrow a float64 division by `b` itself. This rounds to the same float32.
        return [(a.astype(jnp.float64) * (3 / (3 * b.astype(jnp.float64)))).astype(a.dtype)]


def _divide_mapped(operands: list[Array], axes: list[int | None]) -> tuple[list, list]:
    return [divide(*primitive.batched_in_front(operands, axes))], [0]


_divide_p = primitive.define(
    "divide",
    _divide_behind_barrier,
    None,
    lambda _, a, b: _divide_in_float64 if a.dtype == jnp.float32 else None,
)
batching.primitive_batchers[_divide_p] = _divide_mapped


def rounded(x: Array) -> Array:
    """`x`, kept from fusing into a multiply-add with what follows. NaN becomes zero."""
    return jnp.where(x == x, x, 0)


def largest_magnitude(x: Array, axes: tuple[int, ...]) -> Array:
    """`max(abs(x))`, with the axes kept. XLA's own maximum over a large array may skip NaN."""
    bits = lax.bitcast_convert_type(jnp.abs(x), f"int{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(bits.max(axes, keepdims=True, initial=0), x.dtype)


def round_half_away(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)


def varying_axes(x: Array) -> frozenset[str]:
    """The mesh axes over which `x` differs between devices, inside `shard_map`."""
    return jax.typeof(x).manual_axis_type.varying


def vary_together(*arrays: Array) -> list[Array]:
    """Types the arrays as varying over the same mesh axes, as a custom gradient needs."""
    axes = frozenset().union(*map(varying_axes, arrays))
    return [lax.pcast(x, tuple(sorted(axes - varying_axes(x))), to="varying") for x in arrays]
