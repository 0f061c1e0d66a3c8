"""Runs a chain as one kernel, in the place of its equations, and hands its codes to the next."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant._compat import type_of
from jaxquant.arrays import QArray
from jaxquant.arrays.rounding import Grid, saturate
from jaxquant.kernels.layer import Coded, Epilogue, encode, in_float, layer
from jaxquant.ops.derivatives import with_derivative_of
from jaxquant.ops.numerics import largest_magnitude
from jaxquant.ranges import Range
from jaxquant.transform.sites.base import Form
from jaxquant.transform.static.flow import Chain, Flow, Static
from jaxquant.transform.static.planner import Planner

# Traced once, and not for each layer.
_decode = jax.jit(Coded.decode)
_grid: Callable[..., Grid] = jax.jit(Range.grid, static_argnums=1)


@dataclass
class Fuser:
    """For one evaluation of one scope."""

    planner: Planner
    flow: Flow
    weights: Mapping[int, QArray]
    indices: Mapping[Hashable, Array]
    read: Callable[[Any], Array]
    kept: Callable[[Static], Range]
    # Values that exist as codes, in their own shape, by variable and range.
    coded: dict[tuple[Any, Any], Coded] = field(default_factory=dict)
    # Results that were rounded for their readers, which then must not round them again.
    handed_on: set[Any] = field(default_factory=set)

    def run(self, chain: Chain) -> tuple[Array, bool]:
        """The chain's result, and whether it is rounded, as it is if only kernels read it."""
        form, site, dtype = chain.form, chain.site, type_of(chain.result).dtype
        assert form
        images = _Images(form, self.flow.jaxpr.eqns[chain.positions[0]].outvars[0], chain.result)
        source = self.planner.inputs.get(site) if site else self._held_range(chain.x)
        target = self._output_range(chain)
        as_float = target is None or not all(self._code_readers(chain, target))
        steps = tuple((name, is_left) for name, _, is_left in chain.affine)
        affine = _fold(steps, [self.read(var) for _, var, _ in chain.affine])
        weights = self.weights[next(site.view.pieces()).leaf].matrices() if site else None
        index = form.placement.first_matrix(self.indices) if form.placement else jnp.int32(0)

        x, added = self._image(chain.x, source, images.of_input), chain.residual
        residual = added and self._image(added, self._held_range(added), images.of_result)
        epilogue = Epilogue(affine[0], affine[1], *chain.bounds, residual)
        output = (target.spec, self._grid(target)) if target else None
        y, coded = layer(x, form.window, weights, index, epilogue, output, as_float)
        if target:
            codes = images.to_result(coded.codes)
            self.coded[chain.result, target.identity] = coded._replace(codes=codes)
        if not as_float and chain.result not in self.flow.points:
            self.handed_on.add(chain.result)

        before = source if site and chain.x not in self.handed_on else None
        after = None if as_float else target

        def unfused(x: Array, added: Any, affine: Any, matrix: Any, ranges: Any) -> Array:
            x = ranges[0].fake_quantize(x, before.spec) if before else x
            (weights, index), residual = matrix, None if added is None else images.of_result(added)
            epilogue = Epilogue(affine[0], affine[1], *chain.bounds, residual)
            y = in_float(
                images.of_input(x).astype(jnp.float32), form.window, weights, index, epilogue
            )
            y = images.to_result(y).astype(dtype)
            return ranges[1].fake_quantize(y, after.spec) if after else y

        y = images.to_result(y.astype(dtype) if as_float else saturate(_decode(coded), dtype))
        ranges = [static and self.kept(static) for static in (before, after)]
        inputs = self.read(chain.x), added and self.read(added), affine, (weights, index), ranges
        return with_derivative_of(unfused, y, *inputs), not as_float

    def _grid(self, static: Static) -> Grid:
        return _grid(self.kept(static), static.spec)

    def _held_range(self, var: Any) -> Static | None:
        """A value's range if its codes are at hand. Making them would round what stays float."""
        static = self.flow.on_grid.get(var)
        return static if static and (var, static.identity) in self.coded else None

    def _output_range(self, chain: Chain) -> Static | None:
        """The range in which the kernel writes codes, if another kernel reads them."""
        static = self.flow.points.get(chain.result) or self.flow.wanted.get(chain.result)
        if static is None or not self.planner.is_codable(static):
            return None
        # A later dynamic slice may not have its index yet; an enclosing scan does.
        is_known = all(self.flow.scope.is_inside(key) for key, _ in static.layers)
        return static if is_known and any(self._code_readers(chain, static)) else None

    def _code_readers(self, chain: Chain, static: Static) -> list[bool]:
        """For each reader of a chain's result, whether it is a kernel that takes these codes."""

        def takes_codes(position: int | None) -> bool:
            other = None if position is None else self.flow.fused.get(position)
            if other is None:
                return False
            if position == other.positions[0]:
                wanted = self.planner.input_range(self.flow, other)
            else:
                wanted = self.flow.on_grid.get(other.residual)
            return wanted is not None and wanted.identity == static.identity

        return list(map(takes_codes, self.flow.readers[chain.result]))

    def _image(self, var: Any, static: Static | None, to_image: Callable[[Array], Array]) -> Any:
        if static is None or not self.planner.is_codable(static):
            return to_image(self.read(var))
        if (var, static.identity) not in self.coded:
            value = self.read(var)
            by_example = value.reshape(len(to_image(value)), -1)
            codes, grids = encode(by_example, static.spec, self._grid(static))
            self.coded[var, static.identity] = Coded(codes.reshape(value.shape), grids)
        codes, grids = self.coded[var, static.identity]
        image = to_image(codes)
        # A dense layer takes each pixel for an example. The maximum keeps a NaN scale.
        if len(image) < len(grids):
            grids = largest_magnitude(grids.reshape(len(image), -1, 2), (1,))[:, 0]
        elif len(image) > len(grids):
            grids = jnp.repeat(grids, len(image) // len(grids), axis=0)
        return Coded(image, grids)


@dataclass(frozen=True)
class _Images:
    """Between a chain's values and the kernel's. `product` is its first equation's result."""

    form: Form
    product: Any
    result: Any

    def of_input(self, x: Array) -> Array:
        return self.form.to_image(x, self.form.x_order)

    def of_result(self, y: Array) -> Array:
        return self.form.to_image(y.reshape(type_of(self.product).shape), self.form.y_order)

    def to_result(self, image: Array) -> Array:
        y = self.form.from_image(image, type_of(self.product).shape)
        return y.reshape(type_of(self.result).shape)


@partial(jax.jit, static_argnums=0)
def _fold(steps: tuple[tuple[str, bool], ...], terms: list[Array]) -> tuple[Array, Array]:
    """A chain's per-channel steps as one scale and one shift."""
    scale, shift = jnp.float32(1), jnp.float32(0)
    for (name, is_left), term in zip(steps, terms):
        term = jnp.ravel(term).astype(jnp.float32)
        if name in ("mul", "div"):
            factor = term if name == "mul" else 1 / term
            scale, shift = scale * factor, shift * factor
        elif name == "sub" and is_left:
            scale, shift = -scale, term - shift
        else:
            shift += term if name == "add" else -term
    return scale, shift
