"""Embedding lookups, which dequantize only the rows they read."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant._compat import type_of
from jaxquant.arrays import Role
from jaxquant.arrays.rounding import saturate
from jaxquant.kernels.lookup import look_up
from jaxquant.transform.placement import select
from jaxquant.transform.sites.base import MISSING, Context, Site, bind, gather_ones
from jaxquant.transform.views import Piece, with_size


class LookupSite(Site):
    """A row of the table is stored as a column, as a tied output head needs it."""

    kind = "lookup"

    @classmethod
    def candidates(cls, eqn: JaxprEqn) -> Mapping[int, tuple[Role, ...]]:
        shape, sizes = type_of(eqn.invars[0]).shape, eqn.params["slice_sizes"]
        numbers = eqn.params.get("dimension_numbers")
        stacked = numbers.operand_batching_dims if numbers else ()
        wide = [dim for dim, size in enumerate(sizes) if size != 1]
        if len(wide) != 1 or sizes[wide[0]] != shape[wide[0]] or tuple(sizes) == shape:
            return {}
        roles = dict.fromkeys(stacked, Role.STACK) | {wide[0]: Role.CONTRACT}
        return {0: tuple(roles.get(dim, Role.OUTPUT) for dim in range(len(shape)))}

    def run(self, context: Context, operands: Sequence[Any]) -> Array:
        piece, result = self.view, type_of(self.eqn.outvars[0])
        if not isinstance(piece, Piece) or not context.weights[piece.leaf].is_stored:
            return bind(self.eqn, operands)
        placement = self.place(piece, context.weights[piece.leaf])
        if placement is None or placement.gathered or result.size == 0:
            return bind(self.eqn, operands)

        # Looking up a table of the rows' addresses keeps all of the equation's rules for indices.
        q, dim = context.codes[piece.leaf], self.roles.index(Role.CONTRACT)
        matrices = q.matrices()
        places = placement.by_role[Role.STACK][:, None] + placement.by_role[Role.OUTPUT]
        addresses = places[..., Role.STACK] * matrices.columns + places[..., Role.OUTPUT]
        order = np.argsort(self.roles, kind="stable")
        shape = with_size(piece.shape, dim, 1)
        table = addresses.reshape([shape[i] for i in order]).transpose(np.argsort(order))
        found, result_dim = self._look_up(jnp.asarray(table), operands[1:], dim)

        matrix, column = jnp.divmod(jnp.maximum(found.ravel(), 0), matrices.columns)
        matrix += placement.first_matrix(context.indices)
        column += placement.fixed[Role.OUTPUT]
        rows = look_up(matrices, matrix, column)
        if basis := q.flat_basis():
            rows = lax.stop_gradient(basis).take(matrix).from_stored(rows[..., None])[..., 0]
        if adapter := q.flat_adapter():
            by_matrix = jnp.einsum("nr,skr->snk", adapter.up[matrix, :, column], adapter.down)
            rows += by_matrix[matrix, jnp.arange(matrix.size)]
        rows = select(rows, placement.rows)
        rows = saturate(rows, q.dtype).astype(result.dtype).reshape(*found.shape, -1)
        rows = rows.swapaxes(result_dim, -1)[..., 0]
        fill = self.eqn.params.get("fill_value")
        return jnp.where(
            found == MISSING, jnp.asarray(np.nan if fill is None else fill, rows.dtype), rows
        )

    def _look_up(self, table: Array, indices: Sequence[Array], dim: int) -> tuple[Array, int]:
        """The equation on a table whose `dim` has size one, and where that dimension ends up."""
        sizes, params = (1,) * table.ndim, self.eqn.params
        if self.eqn.primitive.name == "dynamic_slice":
            return lax.dynamic_slice(table, indices, sizes, allow_negative_indices=False), dim
        numbers = params["dimension_numbers"]
        found = gather_ones(self.eqn, table, indices[0])
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        return found, numbers.offset_dims[dim - sum(other < dim for other in dropped)]
