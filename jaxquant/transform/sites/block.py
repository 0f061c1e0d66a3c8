"""The part of a stored weight that one matmul reads."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxquant.arrays import QArray, Role, Spec
from jaxquant.arrays.basis import ROUND_IN_BASIS, Basis
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.qarray import Adapter
from jaxquant.arrays.rounding import Grid, fake_quantize_rows
from jaxquant.transform.placement import Placement, select, spread


@dataclass(frozen=True)
class WeightBlock:
    """The smallest block of codes that holds a piece of a weight, and the way to and from it.

    A piece's outputs may lie in several matrices, each of which then meets all of the inputs.

    Attributes:
        matrix: The positions in `weights`, for each batch and each of those matrices.
        is_missing: Whether each was gathered from outside the stack.
        rows: Where each of the piece's inputs lies in the block.
        columns: Where each of its outputs lies, with a batch's matrices side by side.
    """

    weights: Matrices
    basis: Basis | None
    adapter: Adapter | None
    matrix: Any
    is_missing: Array | None
    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def covering(
        cls, q: QArray, placement: Placement, indices: Mapping[Hashable, Array]
    ) -> "WeightBlock":
        weights, adapter, basis = q.matrices(), q.flat_adapter(), q.flat_basis()
        outputs = placement.by_role[Role.OUTPUT]
        columns = (outputs + placement.fixed)[:, Role.OUTPUT]
        used = range(weights.depth) if basis else _span(placement.rows)
        depths, widths = weights.cover(used, _span(columns))
        offsets, which = np.unique(outputs[:, Role.STACK], return_inverse=True)
        first = placement.first_matrix(indices) if placement.picks else placement.fixed[Role.STACK]
        matrix = (placement.by_role[Role.STACK][:, Role.STACK, None] + offsets).ravel() + first
        is_missing = None
        if placement.gathered:
            matrix, is_missing = placement.resolve(matrix, weights.count, indices)
        if adapter:
            down = adapter.down[matrix, depths.start : depths.stop]
            adapter = Adapter(down, adapter.up[matrix, :, widths.start : widths.stop])
        if (len(depths), len(widths)) != (weights.depth, weights.columns):
            weights, basis = (
                weights.take(matrix).block(depths, widths),
                basis and basis.take(matrix),
            )
            matrix = np.arange(len(matrix))
        columns = which * len(widths) + columns - widths.start
        return cls(
            weights, basis, adapter, matrix, is_missing, placement.rows - depths.start, columns
        )

    def inputs(self, x: Array) -> Array:
        padded, repeats = spread(x, self.rows, self.weights.depth), len(self.matrix) // len(x)
        return jnp.repeat(padded, repeats, axis=0) if repeats > 1 else padded

    def outputs(self, y: Array, batch: int) -> Array:
        if self.is_missing is not None:
            y = jnp.where(self.is_missing[:, None, None], jnp.nan, y)
        side_by_side = y.reshape(batch, len(y) // batch, *y.shape[1:]).swapaxes(1, 2)
        return select(lax.collapse(side_by_side, 2), self.columns)

    def rounded(self, x: Array, spec: Spec, grid: Grid | None) -> Array:
        """The values that a product of the block rounds `x` to."""
        padded = spread(lax.stop_gradient(x), self.rows, self.weights.depth)
        basis = self.basis and self.basis.take(self.matrix[:: len(self.matrix) // len(x)])
        return select(round_in_basis(padded, spec, grid, basis), self.rows)


def round_in_basis(x: Array, spec: Spec, grid: Grid | None, basis: Basis | None) -> Array:
    """What a product's rounding makes of `x`, back in the model's basis, where ranges hold."""
    if basis is None or grid is not None:
        return fake_quantize_rows(x, spec, grid)
    return ROUND_IN_BASIS(x, lax.stop_gradient(basis), spec=spec)[0]


def _span(positions: np.ndarray) -> range:
    return range(positions.min(), positions.max() + 1)
