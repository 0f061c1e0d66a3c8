"""The ragged product primitive, in which each run of rows has its own matrix."""

import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import Grid
from jaxquant.kernels.operands import Settings
from jaxquant.kernels.product import matmul
from jaxquant.native.primitive import Operation


def group_of(sizes: Array, count: int) -> Array:
    """For each of `count` positions. Those past the end count as the last group's."""
    return jnp.searchsorted(sizes.cumsum()[:-1], jnp.arange(count), "right", method="compare_all")


def _in_blocks(
    x: Array, weights: Matrices, matrix: Array, sizes: Array, grid: Grid | None, settings: Settings
) -> list[Array]:
    """Float32 `[row, column]`, for `[row, depth]` and each group's matrix and size.

    The rows are cut into equal blocks, each within one group. Those of no group give any value.
    """
    count, length = len(x), max(len(x) // (2 * len(sizes)), 1)
    total, blocks = min(count, count // length + len(sizes)), -(-sizes // length)
    # How far each group's rows move.
    shifts = (blocks.cumsum() - blocks) * length - (sizes.cumsum() - sizes)
    groups = group_of(blocks, total)
    rows = jnp.arange(total * length).reshape(total, length) - shifts[groups, None]
    options = settings.activations, settings.precise, grid
    y = matmul(x[rows.clip(0, count - 1)], weights, matrix[groups], *options)
    places = jnp.arange(count) + shifts[group_of(sizes, count)]
    return [lax.collapse(y, 0, 2).at[places].get(mode="clip")]


RAGGED_PRODUCT = Operation("quantized_ragged_product", _in_blocks)
