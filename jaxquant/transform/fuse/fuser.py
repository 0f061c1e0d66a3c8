"""Runs a chain as one product, in the place of its equations, and hands its codes to the next."""

import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from jaxquant._compat import type_of
from jaxquant.arrays import QArray
from jaxquant.arrays.rounding import Grid, saturate
from jaxquant.kernels.norm import in_one_pass
from jaxquant.kernels.operands import DECODE, After, Before, Coded, Operands, Settings
from jaxquant.kernels.product import kernel_dtype, product
from jaxquant.kernels.siblings import Sibling, sibling_products
from jaxquant.ops.numerics import largest_magnitude
from jaxquant.ranges import Range
from jaxquant.transform.fuse.attention import find_attentions
from jaxquant.transform.fuse.capture import Captured, find_norm, is_float
from jaxquant.transform.fuse.chains import Chain, find_chains, pool_form
from jaxquant.transform.fuse.siblings import find_siblings, gate_of
from jaxquant.transform.plan import Plan
from jaxquant.transform.scope import Atom, Scope
from jaxquant.transform.sites import Site
from jaxquant.transform.sites.base import ProductForm, labelled
from jaxquant.transform.static import StaticRange

# Traced once, and not for each layer.
_decode = jax.jit(lambda coded: DECODE(coded)[0])
_grid: Callable[..., Grid] = jax.jit(Range.grid, static_argnums=1)


class Fused(NamedTuple):
    """A chain that runs as one product.

    Attributes:
        source: The range in which it takes its input as codes, if it can.
    """

    chain: Chain
    form: ProductForm
    norm: Captured | None
    source: StaticRange | None


class Fuser:
    """For one evaluation of one scope.

    Attributes:
        fused: By each of their positions.
        attentions: Likewise.
    """

    def __init__(
        self,
        plan: Plan,
        scope: Scope,
        weights: Mapping[int, QArray],
        indices: Mapping[Hashable, Array],
        read: Callable[[Atom], Array],
        kept: Callable[[StaticRange], Range],
    ) -> None:
        self.plan, self.scope, self.weights, self.indices = plan, scope, weights, indices
        self.read, self.kept, self.points = read, kept, plan.static.points(scope)
        self._norm_of = cache(partial(find_norm, scope, rounded=self.points.rounded))
        chains = find_chains(scope, plan.static.is_layer, set(self.points.rounded))
        fused = filter(None, map(self._fuse, chains))
        self.fused = {position: each for each in fused for position in each.chain.positions}
        # Where a product cannot take a norm in, another kernel can still run it whole.
        taken_in = {each.chain.x for each in self.fused.values() if each.norm}
        inputs = {chain.x for chain in chains if chain.site and _is_plain(chain.x)} - taken_in
        self._norms = {x: norm for x in inputs if (norm := self._norm_of(x))}
        found = find_attentions(scope, self.points.rounded, self.fused)
        self.attentions = {position: each for each in found for position in each.positions}
        sharing = {each.chain.result: each for each in self.fused.values() if self._can_share(each)}
        groups = find_siblings(scope, (each.chain for each in sharing.values()))
        # By the result of the first, which runs them all and leaves the others' in `_early`.
        self._siblings = {group[0].result: [sharing[c.result] for c in group] for group in groups}
        self._early: dict[Var, Array] = {}
        # Values that exist as codes, in their own shape, by variable and range.
        self._coded: dict[tuple[Atom, Hashable], Coded] = {}

    def _fuse(self, chain: Chain) -> Fused | None:
        site, static, x, result = chain.site, self.plan.static, chain.x, chain.result
        if not (_is_plain(x) and _is_plain(result) and self.scope.is_data(x)):
            return None
        if site is None:
            form = (
                pool_form(self.scope.eqns[chain.positions[0]]) if self.plan.recipe.static else None
            )
            return Fused(chain, form, None, self.points.on_grid.get(x)) if form else None
        (weight, *_), kept = self.plan.site_weights(site).values(), static.inputs.get(site)
        if not (self._reads_whole_codes(site) and (form := site.form(weight))):
            return None
        if chain.order:
            form = replace(form, y_order=tuple(map(chain.order.index, form.y_order)))
        if kept and (weight.has_basis or not static.is_known_ahead(kept)):
            return None
        source = kept if kept and kept.spec.levels.fits_int8 and not weight.has_adapter else None
        is_last_axis = form.row_axes == len(form.x_order) - 1 and form.has_leading_rows
        # Another reader would need the norm's result in memory anyway.
        is_private = all(position in self.scope.sites for position in self.scope.readers[x])
        can_norm = form.window is None and is_last_axis and is_private
        norm = self._norm_of(x) if can_norm else None
        return Fused(chain, form, norm, source) if norm or source or chain.positions[1:] else None

    def normed(self, var: Var, value: Array) -> Array:
        """A variable's value, in one pass if it is a norm's result."""
        if (norm := self._norms.get(var)) is None:
            return value
        terms = self._by_channel(norm, value.shape[-1])
        return in_one_pass(value, self.read(norm.x), terms, norm.program)

    def _reads_whole_codes(self, site: Site) -> bool:
        leaf = site.leaf
        weight, q = self.plan.site_weights(site)[leaf], self.weights.get(leaf)
        if q is None or not (weight.is_stored or weight.activations):
            return False
        if q.basis and q.basis.mean is not None:
            return False
        return q.layout.unstacked()[1] == q.item_layout

    def run(self, fused: Fused, x: Array) -> tuple[Array, StaticRange | None]:
        """The chain's result, given its site's input; and its range, if it has been rounded.

        It is rounded if only other products read it, and they take its codes.
        """
        chain, target = fused.chain, self._target(fused)
        if siblings := self._siblings.get(chain.result):
            self._run_siblings(siblings, x)
        dtype = type_of(chain.result).dtype
        if chain.result in self._early:
            return self._as_result(fused, self._early.pop(chain.result).astype(dtype)), None
        as_float = not (
            target and (self._is_rounded_image(fused) or all(self._code_readers(chain, target)))
        )
        operands, settings = self._call(fused, x, self._after(fused, target))
        settings = replace(
            settings,
            dtype=settings.dtype if as_float else None,
            output=target.spec if target else None,
        )
        with labelled(chain.site.leaf, is_fused=True) if chain.site else nullcontext():
            y, coded = product(operands, settings)
        if target:
            codes = self._as_result(fused, coded.codes)
            self._coded[chain.result, target.identity] = coded._replace(codes=codes)
        y = y.astype(dtype) if as_float else saturate(_decode(coded), dtype)
        return self._as_result(fused, y), None if as_float else target

    def _as_result(self, fused: Fused, y: Array) -> Array:
        """Floats or codes from a product, in the shape of its chain's result."""
        shape = type_of(fused.chain.result).shape
        return fused.form.from_kernel(y, self._shape(fused.chain)).reshape(shape)

    def _call(self, fused: Fused, x: Array, after: After) -> tuple[Operands, Settings]:
        """A chain's product, with floats for its result."""
        chain, form, norm, source = fused
        coded_inputs = self._as_codes(chain.x, source, form, form.x_order)
        inputs = coded_inputs or form.to_kernel(self.read(norm.x) if norm else x, form.x_order)
        settings = Settings(
            form.window,
            norm and norm.program,
            operand_dtype=kernel_dtype(x.dtype),
            bounds=chain.bounds,
            program=chain.after and chain.after.program,
            dtype=kernel_dtype(type_of(chain.result).dtype),
        )
        if not ((site := chain.site) and form.placement):
            return Operands(inputs, None, jnp.zeros(1, jnp.int32), after=after), settings
        q, kept = self.weights[site.leaf], self.plan.static.inputs.get(site)
        before = Before(self._by_channel(norm, inputs.shape[-1]), q.flat_basis(), self._grid(kept))
        matrix = form.placement.first_matrix(self.indices)[None]
        spec = self.plan.site_weights(site)[site.leaf].activations
        if adapter := q.flat_adapter():  # Its change goes the way of the residual.
            rows = form.to_kernel(x, form.x_order).astype(jnp.float32)
            change = rows @ adapter.down[matrix] @ adapter.up[matrix]
            change *= 1 if after.scale is None else after.scale
            residual = change if after.residual is None else change + _decode(after.residual)
            after = after._replace(residual=residual)
        operands = Operands(inputs, q.matrices(), matrix, before, after)
        return operands, replace(settings, activations=spec, precise=site.is_precise)

    def _can_share(self, fused: Fused) -> bool:
        """Whether it is a matmul of floats by their last axis, and its matrix is known ahead."""
        chain, form = fused.chain, fused.form
        if not (chain.site and form.placement) or form.window or self.plan.recipe.static:
            return False
        spec = self.plan.site_weights(chain.site)[chain.site.leaf].activations
        is_known = all(self.scope.is_inside(key) for key, _ in form.placement.picks)
        orders = (*range(form.row_axes + 1),), (*sorted(form.y_order),)
        return (
            is_known and (form.x_order, form.y_order) == orders and not (spec and spec.per_tensor)
        )

    def _run_siblings(self, group: list[Fused], x: Array) -> None:
        chains, operands, siblings = [each.chain for each in group], [], []
        for fused in group:
            gate = gate_of(fused.chain, chains)
            after = self._after(fused, None, None if gate is None else chains[gate].result)
            own, settings = self._call(fused, x, after)
            operands.append(own._replace(x=None))  # type: ignore[arg-type]
            siblings.append(Sibling(settings, gate))
        with labelled(*(chain.site.leaf for chain in chains if chain.site), is_fused=True):
            results = sibling_products(own.x, operands, tuple(siblings))
        self._early.update(zip((chain.result for chain in chains), results))

    def _after(self, fused: Fused, target: StaticRange | None, gate: Var | None = None) -> After:
        """A `gate` is a sibling's result, whose place is left empty."""
        chain, form, grid = fused.chain, fused.form, self._grid(target)
        if chain.site is None:
            return After(grid=grid)
        shape, product_shape = self._shape(chain), type_of(chain.site.eqn.outvars[0]).shape
        columns = math.prod(product_shape[axis] for axis in chain.site.output_axes())

        def whole(var: Var) -> Any:
            if var is gate:
                return None
            return form.to_kernel(self.read(var).reshape(shape), form.y_order)

        residual: Array | Coded | None = None
        if added := chain.residual:
            static = self.points.on_grid.get(added)
            residual = self._as_codes(added, static, form, form.y_order, shape) or whole(added)
        links = tuple((link.operation, link.is_left) for link in chain.affine)
        scale, shift = _fold(links, [self.read(link.term) for link in chain.affine], columns)
        others = tuple(map(whole, chain.after.whole if chain.after else ()))
        return After(scale, shift, residual, others, self._by_channel(chain.after, columns), grid)

    def _shape(self, chain: Chain) -> tuple[int, ...]:
        """That of its result, with the axes that its form names."""
        position = chain.positions[1 if chain.order else 0]
        return type_of(self.scope.eqns[position].outvars[0]).shape

    def _by_channel(self, captured: Captured | None, channels: int) -> tuple[Array, ...]:
        return tuple(
            _as_row(self.read(v), channels) for v in (captured.by_channel if captured else ())
        )

    def _grid(self, static: StaticRange | None) -> Grid | None:
        return _grid(self.kept(static), static.spec) if static else None

    def _target(self, fused: Fused) -> StaticRange | None:
        """The range in which a product writes codes, if another one reads them."""
        result = fused.chain.result
        readers = (self.fused.get(at) for at in self.scope.readers[result] if at is not None)
        wanted = (each.source for each in readers if each and each.chain.x is result)
        static = self.points.rounded.get(result) or next(filter(None, wanted), None)
        if not (static and static.spec.levels.fits_int8 and fused.form.has_leading_rows):
            return None
        # A later dynamic slice may not have its index yet; an enclosing scan does.
        has_indices = all(self.scope.is_inside(key) for key, _ in static.layers)
        is_known = has_indices and self.plan.static.is_known_ahead(static)
        is_wanted = self._is_rounded_image(fused) or any(self._code_readers(fused.chain, static))
        return static if is_known and is_wanted else None

    def _is_rounded_image(self, fused: Fused) -> bool:
        """Whether all readers get its codes' values. A matmul's result may hold a mask instead."""
        return bool(fused.form.window) and fused.chain.result in self.points.rounded

    def _code_readers(self, chain: Chain, static: StaticRange) -> list[bool]:
        """For each reader of a chain's result, whether it is a product that takes these codes."""

        def takes_codes(position: int | None) -> bool:
            other = None if position is None else self.fused.get(position)
            if other is None or not other.form.has_leading_rows:
                return False
            if position == other.chain.positions[0]:
                wanted = other.source
            else:
                is_residual = other.chain.residual is chain.result
                wanted = self.points.on_grid.get(chain.result) if is_residual else None
            return wanted is not None and wanted.identity == static.identity

        return list(map(takes_codes, self.scope.readers[chain.result]))

    def _as_codes(
        self,
        var: Var,
        static: StaticRange | None,
        form: ProductForm,
        order: tuple[int, ...],
        shape: tuple[int, ...] | None = None,
    ) -> Coded | None:
        """A value as a product takes it, if its codes in this range are at hand."""
        coded = self._coded.get((var, static.identity)) if static else None
        if coded is None or not form.has_leading_rows:
            return None
        codes = form.to_kernel(coded.codes.reshape(shape or coded.shape), order)
        rows, given = codes.shape[1], coded.grid.scale.size

        def by_row(part: Array) -> Array:
            """A dense layer takes each pixel for a row. The maximum keeps a NaN scale."""
            is_symbolic = jax.export.is_symbolic_dim(rows // given)
            repeats = codes.size // given if is_symbolic else max(rows // given, 1)
            spread = jnp.broadcast_to(part[..., None], (1, given, repeats)).reshape(1, rows, -1)
            return part if rows == given else largest_magnitude(spread, (2,))[..., 0]

        return Coded(codes, jax.tree.map(by_row, coded.grid))


def _is_plain(var: Var) -> bool:
    """Whether it holds some floats, which no explicit mesh axes can split."""
    like = type_of(var)
    return is_float(var) and bool(like.size) and not like.sharding.mesh.explicit_axes


def _as_row(term: Array, channels: int) -> Array:
    return jnp.broadcast_to(jnp.ravel(term), (1, channels))


@partial(jax.jit, static_argnums=(0, 2), inline=True)
def _fold(
    links: tuple[tuple[str, bool], ...], terms: list[Array], channels: int
) -> tuple[Array | None, Array | None]:
    """A chain's links as one scale and one shift, each `[1, channel]` if it is needed."""
    scale: Array | None = None
    shift: Array | None = None
    for (operation, is_left), term in zip(links, terms):
        term = _as_row(term, channels).astype(jnp.float32)
        if operation in ("mul", "div") or (operation == "sub" and is_left):
            factor = {"mul": term, "div": 1 / term, "sub": -jnp.ones_like(term)}[operation]
            scale = factor if scale is None else scale * factor
            shift = None if shift is None else shift * factor
        if operation in ("add", "sub"):
            term = term if operation == "add" or is_left else -term
            shift = term if shift is None else shift + term
    return scale, shift
