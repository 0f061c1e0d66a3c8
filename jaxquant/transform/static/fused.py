"""Runs a chain as one kernel, and hands its codes straight to the next.

The chain's own equations are evaluated too. They supply the gradient, and are otherwise dropped.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxquant._compat import type_of
from jaxquant.arrays import QArray
from jaxquant.arrays.rounding import Grid, saturate
from jaxquant.kernels.layer import Coded, Epilogue, encode, layer
from jaxquant.ops.numerics import largest_magnitude, straight_through
from jaxquant.transform.static.flow import Chain, Flow, Static
from jaxquant.transform.static.planner import Planner


@dataclass
class Fuser:
    """For one evaluation of one scope."""

    planner: Planner
    flow: Flow
    weights: Mapping[int, QArray]
    indices: Mapping[Hashable, Array]
    read: Callable[[Any], Array]
    grid: Callable[[Static], Grid]
    # Values that exist as codes, in their own shape, by variable and range.
    coded: dict[tuple[Any, Any], Coded] = field(default_factory=dict)

    def run(self, chain: Chain) -> Array:
        """The chain's result."""
        form, site, result = chain.form, chain.site, type_of(chain.result)
        assert form
        first = type_of(self.flow.jaxpr.eqns[chain.positions[0]].outvars[0])
        x = self._image(
            chain.x,
            self.planner.input_range(self.flow, chain),
            lambda x: form.to_image(x, form.x_order),
        )
        scale, shift = self._fold(chain)
        residual = chain.residual and self._image(
            chain.residual,
            self.flow.on_grid.get(chain.residual),
            lambda y: form.to_image(y.reshape(first.shape), form.y_order),
        )
        weights = self.weights[next(site.view.pieces()).leaf].matrices() if site else None
        index = form.placement.first_matrix(self.indices) if form.placement else 0

        static = self._output_range(chain)
        is_rounded = static is not None and chain.result in self.flow.points
        as_float = not is_rounded and (static is None or self._has_float_readers(chain, static))
        output = (static.spec, self.grid(static)) if static else None
        epilogue = Epilogue(scale, shift, *chain.bounds, residual)
        y, coded = layer(x, form.window, weights, index, epilogue, output, as_float)

        def restore(image: Array) -> Array:
            return form.from_image(image, first.shape).reshape(result.shape)

        if static:
            self.coded[_key(chain.result, static)] = coded._replace(codes=restore(coded.codes))
        unfused = self.read(chain.result)
        if is_rounded:
            return straight_through(saturate(restore(coded.decode()), result.dtype), unfused)
        if not as_float or chain.result in self.flow.points:
            return unfused
        return straight_through(restore(y).astype(result.dtype), unfused)

    def _output_range(self, chain: Chain) -> Static | None:
        static = self.flow.points.get(chain.result) or self.flow.wanted.get(chain.result)
        # A later dynamic slice may not have its index yet; an enclosing scan does.
        is_known = static and all(self.flow.scope.is_inside(key) for key, _ in static.layers)
        return static if static and is_known and static.is_codable else None

    def _has_float_readers(self, chain: Chain, static: Static) -> bool:
        def takes_codes(other: Chain | None) -> bool:
            wanted = (
                other
                and other.form
                and other.x is chain.result
                and self.planner.input_range(self.flow, other)
            )
            return bool(wanted and _key(None, wanted) == _key(None, static))

        return not all(
            takes_codes(self.flow.starts.get(i)) for i in self.flow.readers[chain.result]
        )

    def _image(self, var: Any, static: Static | None, to_image: Callable[[Array], Array]) -> Any:
        value = lax.stop_gradient(self.read(var))
        if static is None or not static.is_codable:
            return to_image(value)
        if _key(var, static) not in self.coded:
            by_example = value.reshape(len(to_image(value)), -1)
            codes, grids = encode(by_example, static.spec, self.grid(static))
            self.coded[_key(var, static)] = Coded(codes.reshape(value.shape), grids)
        codes, grids = self.coded[_key(var, static)]
        image = to_image(codes)
        # A dense layer takes each pixel for an example. The maximum keeps a NaN scale.
        if len(image) < len(grids):
            return Coded(image, largest_magnitude(grids.reshape(len(image), -1, 2), (1,))[:, 0])
        return Coded(image, jnp.repeat(grids, len(image) // len(grids), axis=0))

    def _fold(self, chain: Chain) -> tuple[Any, Any]:
        scale: Any = 1.0
        shift: Any = 0.0
        for name, var, is_left in chain.affine:
            term = jnp.ravel(self.read(var)).astype(jnp.float32)
            if name in ("mul", "div"):
                factor = term if name == "mul" else 1 / term
                scale, shift = scale * factor, shift * factor
            elif name == "sub" and is_left:
                scale, shift = -scale, term - shift
            else:
                shift += term if name == "add" else -term
        return scale, shift


def _key(var: Any, static: Static) -> tuple[Any, Any]:
    return var, (static.passed_on().sources, static.spec)
