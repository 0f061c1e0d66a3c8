"""Convolutions, which run in plain JAX on rounded values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant.arrays import Role
from jaxquant.arrays.rounding import fake_quantize_rows, saturate
from jaxquant.kernels.backward import round_gradient
from jaxquant.ops.numerics import straight_through, vary_together
from jaxquant.transform.sites.base import Context, Site, bind


class Convolution(Site):
    kind = "conv"

    @classmethod
    def candidates(cls, eqn: JaxprEqn) -> Mapping[int, tuple[Role, ...]]:
        output, *others = eqn.params["dimension_numbers"].rhs_spec
        dims = range(len(others) + 1)
        return {1: tuple(Role.OUTPUT if dim == output else Role.CONTRACT for dim in dims)}

    def run(self, context: Context, operands: Sequence[Any]) -> Array:
        x, w = operands
        spec = context.weights[next(self.view.pieces()).leaf].activations
        if spec is not None:
            # A window spans positions, so a whole example must share its scale.
            batch = self.eqn.params["dimension_numbers"].lhs_spec[0]
            examples = jnp.moveaxis(lax.stop_gradient(x), batch, 0)
            rows = fake_quantize_rows(
                lax.collapse(examples, 1), replace(spec, group_size=None), context.grid(spec)
            )
            rounded = jnp.moveaxis(rows.reshape(examples.shape), 0, batch)
            x = straight_through(saturate(rounded, x.dtype), x)
        y = bind(self.eqn, (x, w))
        if context.gradients is None or context.seed is None:
            return y
        batch = self.eqn.params["dimension_numbers"].out_spec[0]
        shared = tuple(dim for dim in range(y.ndim) if dim != batch)
        return round_gradient(*vary_together(y, context.seed), context.gradients, shared)
