"""Any `dot_general` with a weight on either side, brought to the kernel's one form."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant import kernels
from jaxquant._compat import type_of
from jaxquant.arrays import QArray, Role, Spec
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.rounding import Grid, fake_quantize_rows, saturate
from jaxquant.kernels import backward
from jaxquant.ops.derivatives import mixed_term, straight_through
from jaxquant.transform.placement import Placement
from jaxquant.transform.sites.base import Context, ProductForm, Site, Weight, bind, labelled
from jaxquant.transform.sites.block import WeightBlock, round_in_basis
from jaxquant.transform.views import Choice, Joined, Piece, View


class MatmulSite(Site):
    kind = "matmul"

    @classmethod
    def candidates(cls, eqn: JaxprEqn) -> Mapping[int, tuple[Role, ...]]:
        return {side: tuple(_roles(eqn, side).values()) for side in (1, 0)}

    def output_axes(self) -> Sequence[int]:
        stack, _, output = dims_by_role(self.eqn, self.operand)
        first = type_of(self.eqn.outvars[0]).ndim - len(output) if self.operand else len(stack)
        return range(first, first + len(output))

    def form(self, weight: Weight) -> ProductForm | None:
        stack, contract, _ = dims_by_role(self.eqn, self.operand)
        placement = self.place(self.view, weight) if isinstance(self.view, Piece) else None
        if stack or placement is None or not placement.is_whole(weight.layout):
            return None
        _, x_contract, rows = dims_by_role(self.eqn, 1 - self.operand)
        x_order = (*rows, *(x_contract[i] for i in np.argsort(contract)))
        y_order = sorted(
            range(type_of(self.eqn.outvars[0]).ndim), key=self.output_axes().__contains__
        )
        return ProductForm(None, x_order, tuple(y_order), len(rows), placement)

    def run(self, context: Context, operands: Sequence[Any]) -> Array:
        weights = [context.weights[piece.leaf] for piece in self.view.pieces()]
        result = type_of(self.eqn.outvars[0])
        is_float = context.seed is None and not any(w.is_stored or w.activations for w in weights)
        if result.size == 0 or is_float:
            return bind(self.eqn, operands)

        stack, contract, output = dims_by_role(self.eqn, self.operand)
        x_stack, x_contract, x_rows = dims_by_role(self.eqn, 1 - self.operand)
        x, w = operands[1 - self.operand], operands[self.operand]
        x = x if jnp.issubdtype(jnp.result_type(x), jnp.floating) else jnp.asarray(x, result.dtype)
        row_shape = [x.shape[dim] for dim in x_rows]
        x = jnp.transpose(x, x_stack + x_rows + x_contract)
        x = lax.collapse(x, len(stack), len(stack) + len(x_rows))
        order = stack + contract + output
        roles = tuple(self.roles[dim] for dim in order)
        product = _Product(context, roles, self.eqn.params["precision"], self.is_precise)
        # A kernel can write the result itself, if nothing is still to be added to it.
        is_final = isinstance(self.view, Piece) and weights[0].is_stored and context.seed is None
        if is_final and result.dtype == jnp.bfloat16:
            product = replace(product, dtype=result.dtype)
        y = product.of(self.view.transpose(order), x, jnp.transpose(w, order))

        y = y.reshape(*y.shape[: len(stack)], *row_shape, *y.shape[len(stack) + 1 :])
        if self.operand == 0:
            rows = range(len(stack), len(stack) + len(x_rows))
            y = jnp.moveaxis(y, rows, range(-len(x_rows), 0))
        return y.astype(result.dtype)


@dataclass(frozen=True)
class _Product:
    """`x[*stack, row, *contract]` times `w[*stack, *contract, *output]`."""

    context: Context
    roles: tuple[Role, ...]
    precision: Any
    is_precise: bool
    dtype: Any = jnp.float32

    def of(self, view: View, x: Array, w: Array) -> Array:
        if isinstance(view, Joined):
            return self._joined(view, x, w)
        if isinstance(view, Choice):
            branches = [partial(self.of, part) for part in view.parts]
            return lax.switch(self.context.indices[view.key], branches, x, w)
        sizes = [[n for n, own in zip(w.shape, self.roles) if own == role] for role in Role]
        batch, depth, columns = map(math.prod, sizes)
        rows = x.shape[len(sizes[Role.STACK])]
        y = self._piece(view, x.reshape(batch, rows, depth), w.reshape(batch, depth, columns))
        return y.reshape(*sizes[Role.STACK], rows, *sizes[Role.OUTPUT])

    def _joined(self, view: Joined, x: Array, w: Array) -> Array:
        """Each part is a product of its own, so each follows its own rule and nothing is copied."""
        dim, role = view.key, self.roles[view.key]
        x_dim = dim + (role == Role.CONTRACT)
        xs = itertools.repeat(x) if role == Role.OUTPUT else lax.split(x, view.sizes, x_dim)
        ys = [self.of(*part) for part in zip(view.parts, xs, lax.split(w, view.sizes, dim))]
        if role == Role.CONTRACT:
            return sum(ys[1:], ys[0])
        return jnp.concatenate(ys, dim if role == Role.STACK else dim - len(self.roles))

    def _piece(self, piece: Piece, x: Array, w: Array) -> Array:
        weight = self.context.weights[piece.leaf]
        spec, grid = weight.activations, self.context.grid(weight.activations)
        placement = Placement.find(piece, self.roles, weight.layout) if weight.spec else None
        if placement is None or not (weight.is_stored or spec):
            return self._in_float(x, self._round_apart(piece, x, grid) if spec else None, w)
        q = self.context.codes[piece.leaf]
        _check_shared_scales(q, weight, None if grid else spec)
        block = WeightBlock.covering(q, placement, self.context.indices)
        inputs = block.inputs(x)
        y = block.outputs(self._on_codes(piece.leaf, block, inputs, spec, grid), len(x))
        if weight.is_stored or spec is None:
            return y
        # The product's own derivative, which keeps only the codes, covers `x`. This adds `w`'s.
        for_w = self._in_float(lax.stop_gradient(x), block.rounded(x, spec, grid), w)
        for_both = mixed_term(x.astype(y.dtype), w.astype(y.dtype))
        return straight_through(y, y + for_w.astype(y.dtype) + for_both)

    def _on_codes(
        self, leaf: int, block: WeightBlock, x: Array, spec: Spec | None, grid: Grid | None
    ) -> Array:
        basis, gradients, seed = block.basis, self.context.gradients, self.context.seed
        with labelled(leaf):
            options = spec, self.is_precise, grid, self.dtype, basis
            y = kernels.matmul(x, block.weights, block.matrix, *options)
        if gradients and seed is not None and x.size:
            weights, own = lax.stop_gradient(
                (block.weights.take(block.matrix), basis and basis.take(block.matrix))
            )
            for_x = backward.product(own.inputs(x) if own else x, weights, seed, gradients)
            y = straight_through(y, own.with_mean(for_x, x) if own else for_x)
        if block.adapter:
            y += x.astype(jnp.float32) @ block.adapter.down @ block.adapter.up
        return y

    def _in_float(self, x: Array, rounded: Array | None, w: Array) -> Array:
        if rounded is not None:
            x = straight_through(saturate(rounded, x.dtype), x)
        if self.context.gradients and self.context.seed is not None and x.size:
            return backward.product(x, w, self.context.seed, self.context.gradients)
        dtype = x.dtype if x.dtype == jnp.float64 else jnp.float32
        x, w = (x, w) if x.dtype == w.dtype else (x.astype(dtype), w.astype(dtype))
        options: Any = {"precision": self.precision, "preferred_element_type": dtype}
        # Across a reshape XLA cannot fold the gradient's transpose into its product.
        return (
            jnp.matmul(x[0], w[0], **options)[None] if len(x) == 1 else jnp.matmul(x, w, **options)
        )

    def _round_apart(self, piece: Piece, x: Array, grid: Grid | None) -> Array:
        """Rounds `x` for a float product as one device would, though `shard_map` may split it."""
        weight, basis = self.context.weights[piece.leaf], self._basis_of_shard(piece)
        spec = weight.activations if basis else weight.without_basis().activations
        assert spec
        axes = [
            a for dim, role in zip(piece.dims, self.roles) if role == Role.CONTRACT for a in dim
        ]
        sharded = [(i + 2, axis) for i, axis in enumerate(axes) if axis.mesh_axes]
        x = lax.stop_gradient(x)
        inner = [math.prod(map(len, axes[dim - 2 :])) for dim, _ in sharded]
        keeps_groups = all(spec.group_size and size % spec.group_size == 0 for size in inner)
        if grid or (keeps_groups and not basis):
            return fake_quantize_rows(x, spec, grid)
        whole = x.reshape(*x.shape[:2], *map(len, axes))
        for dim, axis in sharded:
            whole = lax.all_gather(whole, axis.mesh_axes, axis=dim, tiled=True)
        whole = round_in_basis(lax.collapse(whole, 2), spec, None, basis).reshape(whole.shape)
        for dim, axis in sharded:
            start = lax.axis_index(axis.mesh_axes) * len(axis)
            whole = lax.dynamic_slice_in_dim(whole, start, len(axis), dim)
        return whole.reshape(x.shape)

    def _basis_of_shard(self, piece: Piece) -> Basis | None:
        """The basis of each matrix that a piece is a device's share of, if that is known."""
        q, held = self.context.codes.get(piece.leaf), zip(piece.dims, self.roles)
        placement = q and Placement.find(replace(piece, exact=True), self.roles, q.layout)
        axes = [(axis, role) for dim, role in held for axis in dim]
        if not (q and q.basis and placement) or piece.unknowns or placement.gathered:
            return None
        sizes = (
            axis.extent if axis.mesh_axes else len(axis) for axis, r in axes if r == Role.CONTRACT
        )
        is_stack_split = any(axis.mesh_axes for axis, role in axes if role == Role.STACK)
        if is_stack_split or math.prod(sizes) != q.layout.size(Role.CONTRACT):
            return None
        matrix = placement.by_role[Role.STACK][:, Role.STACK]
        return q.flat_basis().take(matrix + placement.first_matrix(self.context.indices))  # type: ignore


def dims_by_role(eqn: JaxprEqn, side: int) -> tuple[list[int], list[int], list[int]]:
    contract, stack = ([int(dim) for dim in pair[side]] for pair in eqn.params["dimension_numbers"])
    others = [dim for dim in range(type_of(eqn.invars[side]).ndim) if dim not in contract + stack]
    return stack, contract, others


def _roles(eqn: JaxprEqn, side: int) -> dict[int, Role]:
    roles = {dim: role for role, dims in zip(Role, dims_by_role(eqn, side)) for dim in dims}
    return dict(sorted(roles.items()))


def _check_shared_scales(q: QArray, weight: Weight, dynamic: Spec | None) -> None:
    """Raises if a `shard_map` around the call has cut through the groups of its inputs."""
    whole, own = q.item_layout.size(Role.CONTRACT), q.layout.size(Role.CONTRACT)
    if dynamic and dynamic.group_size and own < whole and own % dynamic.group_length(whole):
        raise ValueError(
            f"A shard_map leaves this device {own} of the {whole} inputs of {weight.path!r}, but "
            f"{dynamic.group_length(whole)} of them share a scale. Use jit, or put the shard_map "
            "inside the quantized function."
        )
