"""Convolutions: as one product where they fit it, else in plain JAX on rounded values."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant._compat import type_of
from jaxquant.arrays import Layout, Role
from jaxquant.arrays.rounding import fit_grid, saturate
from jaxquant.kernels.backward import round_gradient
from jaxquant.kernels.product import matmul
from jaxquant.kernels.window import Window
from jaxquant.native.primitive import vary_together
from jaxquant.ops.derivatives import straight_through
from jaxquant.transform.placement import Placement
from jaxquant.transform.sites.base import Context, ProductForm, Site, Weight, bind, labelled
from jaxquant.transform.views import Piece


class ConvolutionSite(Site):
    kind = "conv"

    @classmethod
    def candidates(cls, eqn: JaxprEqn) -> Mapping[int, tuple[Role, ...]]:
        output, *others = eqn.params["dimension_numbers"].rhs_spec
        dims = range(len(others) + 1)
        return {1: tuple(Role.OUTPUT if dim == output else Role.CONTRACT for dim in dims)}

    def layout(self, piece: Piece, shape: tuple[int, ...]) -> Layout:
        layout = super().layout(piece, shape)
        _, channel, *window = self.eqn.params["dimension_numbers"].rhs_spec
        taps = [axis for dim in window for axis in piece.dims[dim]]
        if any(axis.stride < tap.stride for axis in piece.dims[channel] for tap in taps):
            return layout
        count = int(np.prod([tap.extent for tap in taps]))
        return Layout(layout.shape, layout.runs, count if piece.dims[channel] else 1)

    def output_axes(self) -> Sequence[int]:
        return self.eqn.params["dimension_numbers"].out_spec[1:2]

    def form(self, weight: Weight) -> ProductForm | None:
        p, piece = self.eqn.params, self.view
        x_spec, (output, channel, *window), y_spec = p["dimension_numbers"]
        is_plain = set(p["lhs_dilation"]) <= {1} and p["batch_group_count"] == 1
        is_image = len(window) <= 2 and x_spec[0] == y_spec[0] == 0
        has_codes = weight.spec and not (weight.has_adapter or weight.has_basis)
        if not (is_plain and is_image and has_codes and isinstance(piece, Piece)):
            return None
        roles = [Role.CONTRACT] * (len(window) + 1) + [Role.OUTPUT]
        placement = Placement.find(
            piece.transpose([*window, channel, output]), roles, weight.layout
        )
        if placement is None or not placement.is_whole(weight.layout):
            return None
        size, groups = [piece.shape[dim] for dim in window], p["feature_group_count"]
        moves = Window.over(
            "conv", size, p["window_strides"], p["rhs_dilation"], p["padding"], groups
        )
        return ProductForm(
            moves, (0, *x_spec[2:], x_spec[1]), (0, *y_spec[2:], y_spec[1]), 1, placement
        )

    def run(self, context: Context, operands: Sequence[Any]) -> Array:
        weight, numbers = context.weights[self.leaf], self.eqn.params["dimension_numbers"]
        is_empty = 0 in (type_of(self.x).size, type_of(self.eqn.outvars[0]).size)
        form = self.form(weight) if (weight.is_stored or weight.activations) else None
        if form is None or is_empty:
            y = self._in_float(context, *operands)
        elif weight.is_stored:
            y = self._as_product(context, form, operands[0])
        else:
            value = self._as_product(context, form, lax.stop_gradient(operands[0]))
            y = straight_through(value, self._in_float(context, *operands))
        if context.gradients is None or context.seed is None:
            return y
        shared = tuple(dim for dim in range(y.ndim) if dim != numbers.out_spec[0])
        return round_gradient(*vary_together(y, context.seed), context.gradients, shared)

    def _in_float(self, context: Context, x: Array, w: Array) -> Array:
        if spec := context.weights[self.leaf].activations:
            # A window spans positions, so a whole example must share its scale.
            examples, values = (
                self.eqn.params["dimension_numbers"].lhs_spec[0],
                lax.stop_gradient(x),
            )
            shared = tuple(i for i in range(x.ndim) if spec.per_tensor or i != examples)
            grid = context.grid(spec) or fit_grid(values.astype(jnp.float32), shared, spec)
            x = straight_through(saturate(grid.round(values, spec), x.dtype), x)
        return bind(self.eqn, (x, w))

    def _as_product(self, context: Context, form: ProductForm, x: Array) -> Array:
        assert form.placement
        spec, result = context.weights[self.leaf].activations, type_of(self.eqn.outvars[0])
        images, weights = form.to_kernel(x, form.x_order), context.codes[self.leaf].matrices()
        matrix, grid = form.placement.first_matrix(context.indices)[None], context.grid(spec)
        with labelled(self.leaf):
            y = matmul(images, weights, matrix, spec, self.is_precise, grid, window=form.window)
        return form.from_kernel(y, result.shape).astype(result.dtype)
