"""Weights whose ranges are learned or shared. Their bounds are `[*stack, group, column]`."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays import Layout, QArray, Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import Packing
from jaxquant.arrays.rounding import from_groups, to_groups
from jaxquant.ranges.range import SETTLED, Range


def range_shape(spec: Spec, layout: Layout) -> tuple[int, ...]:
    leading, item = layout.unstacked()
    count, depth, columns = item.matrices_shape
    groups = math.ceil(depth / spec.group_length(depth))
    return (*leading, count, *((1, 1) if spec.per_tensor else (groups, columns)))


def initial_range(w: Array, spec: Spec, layout: Layout) -> Range:
    """The extremes, clipped at LSQ's starting point, which only few bits reach."""
    members = _members(lax.stop_gradient(w), spec, layout)
    mean = abs(members).sum(0) / jnp.maximum((members != 0).sum(0), 1)
    limit = 2 * mean * math.sqrt(spec.levels.largest)
    bounds = jnp.clip(members.min(0), -limit, 0), jnp.clip(members.max(0), 0, limit)
    lower, upper = (bound.reshape(range_shape(spec, layout)) for bound in bounds)
    kept = Range(lower, upper, jnp.full_like(upper, SETTLED))
    return Range(*kept.bounds(spec), kept.weight)


def joint_range(spec: Spec, *weights: tuple[Array, Layout]) -> Range:
    """The largest magnitude of each column, over matrices that share their scales."""
    peaks = [abs(_members(lax.stop_gradient(w), spec, layout)).max(0) for w, layout in weights]
    upper = jnp.stack(peaks).max(0).reshape(range_shape(spec, weights[0][1]))
    return Range(-upper, upper, jnp.ones_like(upper))


@partial(jax.jit, static_argnums=(2, 3, 4))
def store_in_range(w: Array, kept: Range, spec: Spec, layout: Layout, packing: Packing) -> QArray:
    lower, upper = (x.reshape(-1, x.shape[-2], 1, x.shape[-1]) for x in (kept.lower, kept.upper))
    grid = Range(lower, upper, jnp.ones(())).grid(spec, is_stored=True)
    matrices = layout.to_matrices(lax.stop_gradient(w))
    return QArray.of(Matrices.on_grid(matrices, spec, grid, packing=packing), layout, w.dtype)


def with_gradients(w: Array, kept: Range, spec: Spec, layout: Layout) -> Array:
    """`Range.with_gradients` for a weight."""
    flat = Range(kept.lower.ravel(), kept.upper.ravel(), kept.weight)
    members = flat.with_gradients(_members(w, spec, layout), spec)
    count, depth, columns = layout.matrices_shape
    if spec.per_tensor:
        return layout.from_matrices(members.T.reshape(count, depth, columns)).astype(w.dtype)
    groups = jnp.moveaxis(members.reshape(len(members), count, -1, columns), 0, 2)
    return layout.from_matrices(from_groups(groups, 1, depth)).astype(w.dtype)


def _members(w: Array, spec: Spec, layout: Layout) -> Array:
    """`[member, range]`: the values that share each range."""
    matrices = layout.to_matrices(w.astype(jnp.float32))
    if spec.per_tensor:
        return lax.collapse(matrices, 1).T
    groups = to_groups(matrices, 1, spec.group_length(matrices.shape[1]))
    return lax.collapse(jnp.moveaxis(groups, 2, 0), 1)
