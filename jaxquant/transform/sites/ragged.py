"""`ragged_dot`, where each run of rows has its own matrix, as in a mixture of experts."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant._compat import type_of
from jaxquant.arrays import Role
from jaxquant.arrays.rounding import fake_quantize_rows, saturate
from jaxquant.kernels import matmul
from jaxquant.ops.derivatives import straight_through
from jaxquant.transform.placement import Placement
from jaxquant.transform.sites.base import Context, Site, Weight, bind, labelled
from jaxquant.transform.sites.block import round_in_basis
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
        rows, groups, places = _blocks(jnp.asarray(sizes, jnp.int32), len(x))

        def by_row(blocks: Array) -> Array:
            return lax.collapse(blocks, 0, 2).at[places].get(mode="fill", fill_value=0)

        stack = jnp.asarray(placement.by_role[Role.STACK][:, Role.STACK])
        q, matrix = (
            context.codes[piece.leaf],
            stack[groups] + placement.first_matrix(context.indices),
        )
        basis, inputs = q.flat_basis(), exact[rows]
        if spec:
            rounded = round_in_basis(inputs, spec, grid, basis and basis.take(matrix))
            x = straight_through(saturate(by_row(rounded), x.dtype), x)
        y = bind(self.eqn, (x, w, sizes))
        with labelled(piece.leaf):
            products = matmul(
                inputs, q.matrices(), matrix, spec, self.is_precise, grid, basis=basis
            )
        return straight_through(by_row(products).astype(y.dtype), y)


def _blocks(sizes: Array, count: int) -> tuple[Array, Array, Array]:
    """Cuts `count` rows into equal blocks, each within one group.

    Returns each block's rows and group, and each row's place, or one past all if it has no group.
    """
    length = max(count // (2 * len(sizes)), 1)
    total = min(count, count // length + len(sizes))
    blocks = -(-sizes // length)
    ends, block_ends = sizes.cumsum(), blocks.cumsum()
    # How far each group's rows move.
    shifts = (block_ends - blocks) * length - (ends - sizes)
    groups = jnp.searchsorted(block_ends[:-1], jnp.arange(total), "right", method="compare_all")
    rows = jnp.arange(total * length).reshape(total, length) - shifts[groups, None]
    numbers = jnp.arange(count)
    places = numbers + shifts[jnp.searchsorted(ends[:-1], numbers, "right", method="compare_all")]
    return rows.clip(0, count - 1), groups, jnp.where(numbers < ends[-1], places, total * length)
