"""Rounds one matrix so that its outputs, rather than its weights, change least."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxquant.arrays import Spec
from jaxquant.arrays.blocks import block_units
from jaxquant.arrays.formats import Integer
from jaxquant.arrays.matrices import Matrices, group, shared_axes
from jaxquant.arrays.rounding import Grid, fit_grid, from_groups, scaled_grid

# How many rows pass their errors among themselves before the rest hear of them.
BLOCK = 32
# Groups up to this size are blocks of their own.
LONGEST_BLOCK = 128
# The multiples of the widest scale that a search tries.
FACTORS = np.linspace(0.87, 1.17, 16, dtype=np.float32)


def round_matrix(w: Array, hessian: np.ndarray, spec: Spec) -> Matrices:
    """Stores `[depth, column]` by GPTQ (Frantar et al., 2022), the most important rows first.

    A small group is rounded once for each candidate scale, when its turn comes, and keeps the
    best. A scale that is chosen beforehand suits values that have moved since.
    """
    depth, length = len(w), spec.group_length(len(w))
    by_group = isinstance(spec.levels, Integer) and length <= LONGEST_BLOCK and not spec.per_tensor
    block = length if by_group else BLOCK
    # Whole blocks, filled with rows that matter to nothing.
    padded = np.eye(depth + -depth % block) * hessian.diagonal().min()
    padded[:depth, :depth] = hessian
    importance = padded.diagonal()
    group_importance = importance.reshape(-1, block).sum(1).repeat(block) * by_group
    order = np.lexsort((-importance, np.arange(len(padded)) // block * by_group, -group_importance))
    # The upper Cholesky factor of the inverse is the inverse of the reversed one.
    backward = np.linalg.cholesky(padded[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
    return _compensate(w, order, backward.astype(np.float32), spec, block, by_group)


@partial(jax.jit, static_argnums=(3, 4, 5))
def _compensate(
    w: Array, order: Array, root: Array, spec: Spec, block: int, by_group: bool
) -> Matrices:
    """`root @ root.T` is the Hessian in this order, and `root` is upper triangular."""
    (depth, columns), count = w.shape, len(order) // block
    rows = jnp.pad(w, [(0, len(order) - depth), (0, 0)])[order].reshape(count, block, columns)
    # What a row's error still costs once the later rows have made up for it, and how much of each
    # earlier row's error it makes up for.
    costs, shares = root.diagonal() ** 2, jnp.triu(root / root.diagonal(), 1).T
    fixed = None if by_group else _search_grid(w, costs[jnp.argsort(order)][:depth], spec)
    # The units that several groups share are chosen before any of them is rounded.
    whole = group(w[None], spec)
    lower, upper = (end(whole, 2, keepdims=True, initial=0) for end in (jnp.min, jnp.max))
    units = block_units(lower, upper, spec)
    units = jax.tree.map(lambda unit: unit[0, order[::block] // block], units)

    def by_row(part: Array | int) -> Array:
        spread = jnp.broadcast_to(part, group(w[None], spec).shape).astype(jnp.float32)
        return from_groups(spread, 1, depth)[0].at[order].get(mode="clip")

    def round_block(errors: Array, step: Any) -> tuple[Array, Any]:
        start, own, unit, cost, share, grids = step
        within = lax.dynamic_slice_in_dim(share, start, block, axis=1)
        targets = own + share @ errors
        if by_group:
            extremes = targets.min(0, initial=0), targets.max(0, initial=0)
            tried = scaled_grid(*extremes, FACTORS[:, None], spec, is_stored=True, units=unit)
            tried = Grid(*jnp.broadcast_arrays(*tried))

        def round_row(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            new, loss = state
            target = targets[i] + jnp.tensordot(within[i], new, 1)
            grid = tried if by_group else Grid(*(part[i] for part in grids))
            rounded = grid.round(target, spec)
            return new.at[i].set(own[i] - rounded), loss + cost[i] * (target - rounded) ** 2

        nothing = jnp.zeros((block, len(FACTORS) if by_group else 1, columns), jnp.float32)
        new, loss = lax.fori_loop(0, block, round_row, (nothing, nothing[0]))
        best = partial(jnp.take_along_axis, indices=loss.argmin(0)[None], axis=0, mode="clip")
        new = jax.vmap(best)(new)[:, 0]
        chosen = Grid(*map(best, tried)) if by_group else None
        return lax.dynamic_update_slice_in_dim(errors, new, start, 0), (own - new, chosen)

    by_block = jax.tree.map(
        lambda x: x.reshape(count, block, *x.shape[1:]),
        (costs, shares, fixed and Grid(*map(by_row, fixed))),
    )
    steps = (jnp.arange(count) * block, rows, units, *by_block)
    _, (values, chosen) = lax.scan(round_block, jnp.zeros_like(lax.collapse(rows, 0, 2)), steps)
    if fixed is None:
        groups = jnp.argsort(order[::block])
        fixed = Grid(*(part[groups][None] for part in chosen))
    values = lax.collapse(values, 0, 2)[jnp.argsort(order)][:depth]
    return Matrices.on_grid(values[None], spec, fixed)


def _search_grid(w: Array, cost: Array, spec: Spec) -> Grid:
    """For each group, the scale of least error, with each row's error weighted by its cost."""
    groups, axes = group(w[None], spec), shared_axes(spec)
    if not isinstance(spec.levels, Integer):
        return fit_grid(groups, axes, spec, is_stored=True)
    # The floor keeps rows that the data never used from being clipped away.
    weights = group((cost + 0.1 * cost.mean())[None, :, None], spec)
    lower, upper = (
        groups.min(axes, keepdims=True, initial=0),
        groups.max(axes, keepdims=True, initial=0),
    )

    def error(factor: Array) -> Array:
        grid = scaled_grid(lower, upper, factor, spec, is_stored=True)
        return (weights * (grid.round(groups, spec) - groups) ** 2).sum(axes, keepdims=True)

    best = jnp.asarray(FACTORS)[lax.map(error, FACTORS).argmin(0)]
    return scaled_grid(lower, upper, best, spec, is_stored=True)
