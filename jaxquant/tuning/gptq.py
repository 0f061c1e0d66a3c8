"""Rounds one matrix so that its outputs, rather than its weights, change least.

Each row makes up for the errors of the rows that were rounded before it, as in GPTQ (Frantar et
al., 2022). Columns do likewise, as in YAQA (Tseng et al., 2025). Both are sorted by rising
importance, and are rounded from the last to the first.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxquant.arrays import Spec
from jaxquant.arrays.blocks import block_units
from jaxquant.arrays.formats import Integer
from jaxquant.arrays.matrices import Matrices, group, shared_axes
from jaxquant.arrays.rounding import Grid, extremes, fit_grid, scaled_grid

# Rows pass errors on one by one within a block of this many, and to other blocks in one product.
BLOCK = 32
# A group of up to this many rows is a block of its own, and chooses its scale when its turn comes.
LONGEST_BLOCK = 128
# If columns make up for each other's errors, they are rounded in this many stages.
STAGES = 8
# The multiples of the widest scale that a search tries.
FACTORS = np.linspace(0.87, 1.17, 16, dtype=np.float32)


class Factor(NamedTuple):
    """For each of some Hessians, an order, and the lower Cholesky factor in that order."""

    order: Array
    root: Array


def factor_rows(hessians: Array, spec: Spec) -> Factor:
    """Factors the Hessians of the inputs, with the important rows last and groups kept together."""
    block, by_group = _blocks(spec, hessians.shape[-1])
    order, arranged = _arrange(hessians, block, by_group)
    del hessians
    return Factor(order, _cholesky(arranged))


def factor_columns(hessians: Array) -> Factor:
    """Factors those of the outputs, `[segment, column, column]`, in whole `STAGES`."""
    order, arranged = _arrange(hessians, 1, False)
    return Factor(order, _cholesky(arranged))


@jax.jit
def solve(factor: Factor, right: Array) -> Array:
    """The inverse of each Hessian times `right`, which is `[group, depth, column]`."""

    def one(order: Array, root: Array, right: Array) -> Array:
        arranged = right.at[order].get(mode="fill", fill_value=0)
        return jax.scipy.linalg.cho_solve((root.T, False), arranged)[order.argsort()][: len(right)]

    return jax.vmap(one)(*factor, right)


@jax.jit(static_argnames="spec")
def round_matrix(w: Array, rows: Factor, columns: Factor | None, spec: Spec) -> Matrices:
    """Rounds and packs a matrix `[depth, column]`.

    A small group is rounded once for each candidate scale when its turn comes, and keeps the best.
    That does better than a scale chosen beforehand, since making up for errors moves the values.

    Args:
        w: The matrix.
        rows: One factor for each equal run of columns, as a grouped convolution has several.
        columns: The factors of the outputs, if columns are to make up for each other's errors.
        spec: The format.
    """
    (depth, width), parts = w.shape, len(rows.order)
    first, grid = Factor(rows.order[0], rows.root[0]), None
    if not _blocks(spec, depth)[1]:
        costs = jnp.take_along_axis(rows.root.diagonal(0, 1, 2) ** 2, rows.order.argsort(), 1)
        grid = _search_grid(w, costs[:, :depth].T.repeat(width // parts, axis=1), spec)
    shape = (-(-depth // spec.group_length(depth)), width)
    given = Gridded(w, grid and Grid(*(_as_table(part, shape) for part in grid)))
    if columns:
        rounded = _round_in_stages(given, first, columns, spec)
    elif parts == 1:
        rounded = _round_rows(given, first, spec)
    else:
        split = jax.tree.map(lambda x: x.reshape(len(x), parts, -1), given)
        rounded = jax.vmap(partial(_round_rows, spec=spec), (1, 0), 1)(split, rows)
        rounded = jax.tree.map(lambda x: lax.collapse(x, 1), rounded)
    assert rounded.grid
    grid = grid or Grid(*(jnp.expand_dims(part, (0, 2)) for part in rounded.grid))
    return Matrices.on_grid(rounded.values[None], spec, grid)


class Gridded(NamedTuple):
    """Values `[depth, column]`, and their grid `[group, column]` once it is chosen."""

    values: Array
    grid: Grid | None


def _as_table(part: Array | int, shape: tuple[int, int]) -> Array:
    """A part of a grid for `group`'s result, as `[group, column]`."""
    return jnp.broadcast_to(jnp.float32(part), (1, shape[0], 1, shape[1])).reshape(shape)


def _blocks(spec: Spec, depth: int) -> tuple[int, bool]:
    """The rows in a block, and whether each block is a group that chooses its own scale."""
    length = spec.group_length(depth)
    by_group = isinstance(spec.levels, Integer) and length <= LONGEST_BLOCK and not spec.per_tensor
    return length if by_group else min(BLOCK, depth), by_group


@jax.jit(static_argnums=(1, 2))
def _arrange(hessians: Array, block: int, by_group: bool) -> tuple[Array, Array]:
    """Sorts each Hessian by its diagonal, padded to whole blocks with rows that affect nothing."""
    depth = hessians.shape[-1]

    def one(hessian: Array) -> tuple[Array, Array]:
        importance = jnp.pad(hessian.diagonal(), (0, -depth % block)).reshape(-1, block)
        if by_group:
            groups = importance.sum(1).argsort()
            order = (groups[:, None] * block + importance.argsort()[groups]).ravel()
        else:
            order = importance.ravel().argsort()
        arranged = hessian.at[order].get(mode="fill", fill_value=0)
        arranged = arranged.T.at[order].get(mode="fill", fill_value=0)
        is_filler = (order[:, None] == order) & (order >= depth)
        return order, jnp.where(is_filler, hessian.diagonal().min(), arranged)

    return jax.vmap(one)(hessians)


_cholesky = jax.jit(partial(lax.linalg.cholesky, symmetrize_input=False), donate_argnums=0)


def _round_in_stages(given: Gridded, rows: Factor, columns: Factor, spec: Spec) -> Gridded:
    """Rounds some columns of every segment in each stage, shifted to cancel the errors so far."""
    (segments, width), (depth, count) = columns.order.shape, given.values.shape
    order = columns.order + width * jnp.arange(segments)[:, None]
    by_stage = order.reshape(segments, STAGES, -1).swapaxes(0, 1)
    roots = jnp.moveaxis(columns.root.reshape(segments, width, STAGES, -1), 2, 0)
    size = width // STAGES

    def round_stage(errors: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Gridded]:
        start, places, root = step
        originals = jax.tree.map(lambda x: x.at[:, places.ravel()].get(mode="clip"), given)
        corner = lax.dynamic_slice_in_dim(root, start, size, axis=1)
        shares = lax.linalg.triangular_solve(corner, root, lower=True)
        aim = lax.collapse((errors @ shares).swapaxes(0, 1), 1)
        rounded = _round_rows(originals._replace(values=originals.values + aim), rows, spec)
        new = (originals.values - rounded.values).reshape(depth, segments, size).swapaxes(0, 1)
        return lax.dynamic_update_slice_in_dim(errors, new, start, axis=2), rounded

    no_errors = jnp.zeros((segments, depth, width), jnp.float32)
    steps = jnp.arange(STAGES) * size, by_stage, roots
    _, rounded = lax.scan(round_stage, no_errors, steps, reverse=True)
    back = by_stage.ravel().argsort()[:count]
    return jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 1)[:, back], rounded)


def _round_rows(given: Gridded, factor: Factor, spec: Spec) -> Gridded:
    """GPTQ itself: rounds the rows block by block, and passes each one's error on to the rest."""
    (depth, columns), (order, root) = given.values.shape, factor
    block, _ = _blocks(spec, depth)
    # The units that several groups share are chosen before any of them is rounded.
    units = block_units(*extremes(group(given.values[None], spec), (2,)), spec)

    def round_block(errors: Array, start: Array) -> tuple[Array, Gridded]:
        places = lax.dynamic_slice_in_dim(order, start, block)
        originals = given.values.at[places].get(mode="fill", fill_value=0)
        below = lax.dynamic_slice_in_dim(root, start, block, axis=1).T
        corner = lax.dynamic_slice_in_dim(below, start, block, axis=1)
        # What a row's error still costs once the later rows have made up for it, and how much of
        # each earlier row's error it makes up for.
        costs, shares = corner.diagonal() ** 2, corner / corner.diagonal()[:, None]
        targets = originals + below @ errors / corner.diagonal()[:, None]
        if given.grid:
            groups = places // spec.group_length(depth)
            grids = jax.tree.map(lambda part: part.at[groups].get(mode="clip"), given.grid)
        else:
            bounds = targets.min(0, initial=0), targets.max(0, initial=0)
            unit = jax.tree.map(lambda part: part[0, places[0] // block], units)
            tried = scaled_grid(*bounds, FACTORS[:, None], spec, is_stored=True, units=unit)
            tried = Grid(*(jnp.float32(part) for part in jnp.broadcast_arrays(*tried)))

        def round_row(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (new, loss), i = state, block - 1 - turn
            target = targets[i] + jnp.tensordot(shares[i], new, 1)
            grid = Grid(grids.scale[i], grids.zero_point[i]) if given.grid else tried
            rounded = grid.round(target, spec)
            return new.at[i].set(originals[i] - rounded), loss + costs[i] * (target - rounded) ** 2

        no_errors = jnp.zeros((block, 1 if given.grid else len(FACTORS), columns), jnp.float32)
        new, loss = lax.fori_loop(0, block, round_row, (no_errors, no_errors[0]))
        best = partial(jnp.take_along_axis, indices=loss.argmin(0)[None], axis=0, mode="clip")
        new = jax.vmap(best)(new)[:, 0]
        chosen = None if given.grid else Grid(*(best(part)[0] for part in tried))
        errors = lax.dynamic_update_slice_in_dim(errors, new, start, 0)
        return errors, Gridded(originals - new, chosen)

    no_errors = jnp.zeros((len(order), columns), jnp.float32)
    starts = jnp.arange(0, len(order), block)
    values, chosen = lax.scan(round_block, no_errors, starts, reverse=True)[1]
    grid = given.grid or jax.tree.map(lambda part: part[order[::block].argsort()], chosen)
    return Gridded(lax.collapse(values, 0, 2)[order.argsort()][:depth], grid)


def _search_grid(w: Array, cost: Array, spec: Spec) -> Grid:
    """For each group, the scale of least error, with each row's error weighted by its cost."""
    groups, axes = group(w[None], spec), shared_axes(spec)
    if not isinstance(spec.levels, Integer):
        return fit_grid(groups, axes, spec, is_stored=True)
    # The floor keeps rows that the data never used from being clipped away.
    weights = group((cost + 0.1 * cost.mean(0))[None], spec)
    lower, upper = extremes(groups, axes)

    def error(factor: Array) -> Array:
        grid = scaled_grid(lower, upper, factor, spec, is_stored=True)
        return (weights * (grid.round(groups, spec) - groups) ** 2).sum(axes, keepdims=True)

    best = jnp.asarray(FACTORS)[lax.map(error, FACTORS).argmin(0)]
    return scaled_grid(lower, upper, best, spec, is_stored=True)
