"""`ragged_dot`, where each run of rows has its own matrix, as in a mixture of experts."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant._compat import type_of
from jaxquant.arrays import Role
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.rounding import fake_quantize_rows, saturate
from jaxquant.kernels.operands import Settings
from jaxquant.kernels.product import kernel_dtype, round_ahead_of_basis
from jaxquant.kernels.ragged import RAGGED_PRODUCT, group_of
from jaxquant.ops.derivatives import straight_through
from jaxquant.transform.placement import Placement
from jaxquant.transform.sites.base import Context, Site, Weight, bind, labelled
from jaxquant.transform.views import Piece


class RaggedSite(Site):
    kind = "ragged_dot"

    @classmethod
    def candidates(cls, eqn: JaxprEqn) -> Mapping[int, tuple[Role, ...]]:
        numbers = eqn.params["ragged_dot_dimension_numbers"]
        (x_contract, contract), (batch, _) = numbers.dot_dimension_numbers
        ranks = [type_of(var).ndim for var in eqn.invars]
        is_usual = ranks == [2, 3, 1] and list(x_contract) == [1] and not batch
        if not is_usual or list(numbers.lhs_ragged_dimensions) != [0]:
            return {}
        roles = {numbers.rhs_group_dimensions[0]: Role.STACK, contract[0]: Role.CONTRACT}
        return {1: tuple(roles.get(dim, Role.OUTPUT) for dim in range(3))}

    def place(self, piece: Piece, weight: Weight) -> Placement | None:
        placement = super().place(piece, weight)
        fits = placement and piece is self.view and placement.is_whole(weight.layout)
        return placement if fits and not weight.has_adapter else None

    def run(self, context: Context, operands: Sequence[Any]) -> Array:
        (x, w, sizes), piece = operands, next(self.view.pieces())
        weight, exact = context.weights[piece.leaf], lax.stop_gradient(x)
        spec, grid = weight.activations, context.grid(weight.activations)
        placement, is_empty = self.place(piece, weight), type_of(self.eqn.outvars[0]).size == 0
        if placement is None or is_empty or not (weight.is_stored or spec):
            if spec := weight.without_basis().activations:
                x = straight_through(saturate(fake_quantize_rows(exact, spec, grid), x.dtype), x)
            return bind(self.eqn, (x, w, sizes))
        q, counts = context.codes[piece.leaf], jnp.asarray(sizes, jnp.int32)
        stack = placement.by_role[Role.STACK][:, Role.STACK]
        matrix = jnp.asarray(stack) + placement.first_matrix(context.indices)
        # Each row is a batch of its own, in its group's basis.
        basis = lax.stop_gradient(q.flat_basis() or Basis()).take(matrix[group_of(counts, len(x))])
        exact, spec, grid = round_ahead_of_basis(exact, spec, grid, q.basis)
        inputs = basis.inputs(exact[:, None])[:, 0] if q.basis else exact
        rounded = exact
        if spec:
            rounded = basis.from_inputs(fake_quantize_rows(inputs, spec, grid)[:, None])[:, 0]
        x = straight_through(saturate(rounded, x.dtype), x) if weight.activations else x
        settings = Settings(
            activations=spec,
            precise=self.is_precise,
            operand_dtype=kernel_dtype(x.dtype),
            in_order=not placement.picks and np.array_equal(stack, range(q.matrices().count)),
        )
        with labelled(piece.leaf):
            held = lax.stop_gradient((q.matrices(), matrix, counts, grid))
            (products,) = RAGGED_PRODUCT(inputs, *held, settings=settings)
        products = basis.with_mean(products[:, None], exact[:, None])[:, 0]
        is_in_group = jnp.arange(len(x))[:, None] < counts.sum()
        y = bind(self.eqn, (x, w, sizes))
        return straight_through(jnp.where(is_in_group, products, 0).astype(y.dtype), y)
