"""Rounds one matrix so that its outputs, rather than its weights, change least."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxquant.arrays import Spec
from jaxquant.arrays.formats import Integer
from jaxquant.arrays.matrices import Matrices, group, shared_axes
from jaxquant.arrays.packing import from_tiles, pad_to_multiple
from jaxquant.arrays.rounding import Grid, fit_grid, from_groups, scaled_grid
from jaxquant.tuning.moments import Moments

# How many rows pass their errors among themselves before the rest hear of them.
BLOCK = 32
# The multiples of the widest scale that the search tries.
FACTORS = np.linspace(0.8, 1.2, 17, dtype=np.float32)


def round_matrix(w: Array, moments: Moments, spec: Spec) -> Matrices:
    """Stores `[depth, column]` by GPTQ (Frantar et al., 2022), or plainly if that does better."""
    plain, hessian = Matrices.quantize(w[None], spec), np.asarray(moments.inputs, np.float64)
    energy = hessian.diagonal().mean()
    if not (np.isfinite(hessian).all() and energy > 0):
        return plain
    # Damping keeps dead inputs finite. The fewer the samples, the less they are trusted.
    scarcity = len(w) / float(moments.rows)
    damping = max(0.01, 0.05 * scarcity, (scarcity / 2) ** 2)
    hessian = hessian / energy + damping * np.eye(len(w))
    order = np.argsort(-hessian.diagonal(), kind="stable")
    inverse = np.linalg.inv(hessian)
    factor = np.linalg.cholesky(inverse[np.ix_(order, order)], upper=True)
    inverse32, factor32, hessian32 = (
        jnp.asarray(m, jnp.float32) for m in (inverse, factor, hessian)
    )
    drift = moments.drift(w)
    target = w if drift is None else w + inverse32 @ (drift / np.float32(energy))
    tuned = _compensate(target, order, factor32, spec)
    return tuned if _loss(tuned, target, hessian32) < _loss(plain, target, hessian32) else plain


@jax.jit
def _loss(stored: Matrices, target: Array, hessian: Array) -> Array:
    error = stored.dequantize()[0] - target
    return jnp.vdot(error, hessian @ error)


@partial(jax.jit, static_argnums=3)
def _compensate(w: Array, order: Array, factor: Array, spec: Spec) -> Matrices:
    """Rounds rows in order of importance, moving those still to come to make up for each error."""
    depth, columns = w.shape
    # What an error in a row still costs after the later rows have made up for it.
    cost = jnp.zeros(depth, jnp.float32).at[order].set(factor.diagonal() ** -2)
    # The floor keeps rows that the data never used from being clipped away.
    grid = _search_grid(w, cost + 0.1 * cost.mean(), spec)

    def by_row(part: Array | int) -> Array:
        spread = jnp.broadcast_to(part, group(w[None], spec).shape).astype(jnp.float32)
        rows = from_tiles(from_groups(spread, 2, depth), columns)[0][order]
        return jnp.pad(rows, [(0, -depth % BLOCK), (0, 0)], mode="edge")

    grids = Grid(by_row(grid.scale), by_row(grid.zero_point))
    shares = jnp.triu(factor / factor.diagonal()[:, None], 1)
    shares = pad_to_multiple(pad_to_multiple(shares, 0, BLOCK), 1, BLOCK)

    def round_block(number: Array, rows: Array) -> Array:
        take = partial(lax.dynamic_slice_in_dim, start_index=number * BLOCK, slice_size=BLOCK)
        block, own, outward = take(rows), jax.tree.map(take, grids), take(shares)
        within = take(outward, axis=1)

        def round_row(i: Array, errors: Array) -> Array:
            row = block[i] - within[:, i] @ errors
            return errors.at[i].set(row - Grid(*(part[i] for part in own)).round(row, spec))

        errors = lax.fori_loop(0, BLOCK, round_row, jnp.zeros_like(block))
        # Each row of the block now stands where it stood when it was rounded.
        return rows - outward.T @ errors

    rows = lax.fori_loop(0, len(shares) // BLOCK, round_block, pad_to_multiple(w[order], 0, BLOCK))
    return Matrices.on_grid(rows[jnp.argsort(order)][None], spec, grid)


def _search_grid(w: Array, cost: Array, spec: Spec) -> Grid:
    """For each group, the scale of least error, with each row's error weighted by its cost."""
    groups, axes = group(w[None], spec), shared_axes(spec)
    if not isinstance(spec.levels, Integer):
        return fit_grid(groups, axes, spec, is_stored=True)
    weights = group(cost[None, :, None], spec)
    lower, upper = (
        groups.min(axes, keepdims=True, initial=0),
        groups.max(axes, keepdims=True, initial=0),
    )

    def error(factor: Array) -> Array:
        grid = scaled_grid(lower, upper, factor, spec, is_stored=True)
        return (weights * (grid.round(groups, spec) - groups) ** 2).sum(axes, keepdims=True)

    best = jnp.asarray(FACTORS)[lax.map(error, FACTORS).argmin(0)]
    return scaled_grid(lower, upper, best, spec, is_stored=True)
