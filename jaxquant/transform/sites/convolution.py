"""Convolutions: on the layer kernel where they fit it, else in plain JAX on rounded values."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant._compat import type_of
from jaxquant.arrays import Layout, Role
from jaxquant.arrays.rounding import Grid, fit_grid, saturate
from jaxquant.kernels.backward import round_gradient
from jaxquant.kernels.layer import Window, encode, layer, unfold
from jaxquant.ops.derivatives import straight_through
from jaxquant.ops.numerics import vary_together
from jaxquant.transform.placement import Placement
from jaxquant.transform.sites.base import Context, Form, Site, Weight, bind
from jaxquant.transform.views import Piece


class Convolution(Site):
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

    def channel_axis(self) -> int:
        return self.eqn.params["dimension_numbers"].out_spec[1]

    def form(self, weight: Weight) -> Form | None:
        p, piece = self.eqn.params, self.view
        x_spec, (output, channel, *window), y_spec = p["dimension_numbers"]
        is_plain = set(p["lhs_dilation"]) <= {1} and p["batch_group_count"] == 1
        is_image = len(window) <= 2 and x_spec[0] == y_spec[0] == 0
        has_codes = weight.spec and not weight.has_extras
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
        return Form(moves, (0, *x_spec[2:], x_spec[1]), (0, *y_spec[2:], y_spec[1]), placement)

    def has_input_rows(self, weight: Weight) -> bool:
        form = self.form(weight)
        return form is not None and form.window.groups == 1

    def input_rows(self, weight: Weight, x: Array) -> Array:
        form = self.form(weight)
        assert form
        return unfold(form.to_image(x, form.x_order), form.window)

    def run(self, context: Context, operands: Sequence[Any]) -> Array:
        (x, w), leaf = operands, next(self.view.pieces()).leaf
        numbers, spec = self.eqn.params["dimension_numbers"], context.weights[leaf].activations
        values, grid = lax.stop_gradient(x), None
        if spec is not None:
            # A window spans positions, so a whole example must share its scale.
            shared = tuple(i for i in range(x.ndim) if spec.per_tensor or i != numbers.lhs_spec[0])
            grid = context.grid(spec) or fit_grid(values.astype(jnp.float32), shared, spec)
            x = straight_through(saturate(grid.round(values, spec), x.dtype), x)
        y = bind(self.eqn, (x, w))
        if form := self.kernel_form(context.weights[leaf]):
            y = straight_through(
                self._on_kernel(context, form, leaf, values, grid).astype(y.dtype), y
            )
        if context.gradients is None or context.seed is None:
            return y
        shared = tuple(dim for dim in range(y.ndim) if dim != numbers.out_spec[0])
        return round_gradient(*vary_together(y, context.seed), context.gradients, shared)

    def kernel_form(self, weight: Weight) -> Form | None:
        """`form`, if the formats suit the kernel too."""
        spec = weight.activations
        suits = spec.levels.fits_int8 if spec else weight.is_stored and not self.is_precise
        is_empty = 0 in (type_of(self.x).size, type_of(self.eqn.outvars[0]).size)
        return self.form(weight) if suits and not is_empty else None

    def _on_kernel(
        self, context: Context, form: Form, leaf: int, x: Array, grid: Grid | None
    ) -> Array:
        q, spec = context.codes[leaf], context.weights[leaf].activations
        image: Any = form.to_image(x, form.x_order)
        if spec and grid:
            image = encode(image, spec, Grid(*map(jnp.ravel, grid)))
        assert form.placement
        y, _ = layer(image, form.window, q.matrices(), form.placement.first_matrix(context.indices))
        return form.from_image(y, type_of(self.eqn.outvars[0]).shape)
