"""Walks a jaxpr, following weights to the operations that use them."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from jaxquant._compat import open_jaxpr, type_of
from jaxquant.arrays import Role
from jaxquant.transform.attention import Attention, find_attention
from jaxquant.transform.control import CONSTRUCTS, Construct, inner_equations
from jaxquant.transform.follow import follow
from jaxquant.transform.sites import KINDS, Site
from jaxquant.transform.sites.base import gather_ones
from jaxquant.transform.views import Unfollowable, View

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


@dataclass
class Scope:
    """One call of one jaxpr, since identical calls share a jaxpr but not their weights.

    The tables hold only the equations that are not simply evaluated, by position.
    """

    jaxpr: Any
    path: tuple[int, ...]
    sites: dict[int, Site] = field(default_factory=dict)
    constructs: dict[int, tuple[Construct, list["Scope"]]] = field(default_factory=dict)
    # Dynamic slices and gathers of weights, whose indices a site may need.
    picks: set[int] = field(default_factory=set)
    attentions: dict[int, Attention] = field(default_factory=dict)

    def picked(self, position: int, starts: Sequence[Any]) -> dict[Hashable, Any]:
        """The indices of one of `picks`, by key, clamped as the equation clamps them."""
        eqn = open_jaxpr(self.jaxpr)[0].eqns[position]
        shape = type_of(eqn.invars[0]).shape
        if eqn.primitive.name == "gather":
            sizes = [n if size == 1 else 1 for n, size in zip(shape, eqn.params["slice_sizes"])]
            numbers = jnp.arange(math.prod(sizes), dtype=jnp.int32).reshape(sizes)
            return {(*self.path, position): gather_ones(eqn, numbers, starts[0]).ravel()}
        clamped = (jnp.clip(start, 0, size - 1) for start, size in zip(starts, shape))
        return {((*self.path, position), dim): index for dim, index in enumerate(clamped)}

    def is_inside(self, key: Any) -> bool:
        """Whether an index's key is that of a scan around this scope."""
        return key == self.path[: len(key)]

    def __bool__(self) -> bool:
        return bool(self.sites or self.constructs or self.picks)


class Walk:
    """What became of each weight.

    Attributes:
        sites: In the order in which they run.
        numbers: Each one's position in that order.
        dead_ends: For each leaf, the other primitives that it reaches.
        float_products: Counts the products without a weight, by primitive and reason.
    """

    def __init__(self, jaxpr: Any, views: Sequence[View | None], shapes: Mapping[int, Any]) -> None:
        self.sites: list[Site] = []
        self.dead_ends: dict[int, set[str]] = defaultdict(set)
        self.float_products: Counter[tuple[str, str]] = Counter()
        self._shapes = shapes
        self.root, self.results = self._scope(jaxpr, (), views, [False] * len(views))
        self.numbers = {site: number for number, site in enumerate(self.sites)}

    def _scope(
        self,
        closed: Any,
        path: tuple[int, ...],
        inputs: Sequence[Any],
        are_constant: Sequence[bool],
    ) -> tuple[Scope, list[View | None]]:
        jaxpr, _ = open_jaxpr(closed)
        scope, views = Scope(closed, path), dict(zip(jaxpr.invars, inputs))
        # The values that depend on none of the function's arguments.
        constants = {*jaxpr.constvars, *(v for v, yes in zip(jaxpr.invars, are_constant) if yes)}

        makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

        def view_of(var: Any) -> View | None:
            return None if isinstance(var, Literal) else views.get(var)

        for position, eqn in enumerate(jaxpr.eqns):
            constant = [isinstance(var, Literal) or var in constants for var in eqn.invars]
            if all(constant):
                constants.update(eqn.outvars)
            operands = [view_of(var) for var in eqn.invars]
            views.update(zip(eqn.outvars, self._equation(scope, position, eqn, operands, constant)))
            is_float_product = eqn.primitive.name == "dot_general" and not any(operands)
            if is_float_product and (attention := find_attention(eqn, makers)):
                scope.attentions[position] = attention
        return scope, [view_of(var) for var in jaxpr.outvars]

    def _equation(
        self, scope: Scope, position: int, eqn: JaxprEqn, views: list[Any], constant: list[bool]
    ) -> Sequence[View | None]:
        name, key = eqn.primitive.name, (*scope.path, position)
        if name in CONSTRUCTS:
            return self._construct(scope, CONSTRUCTS[name](eqn, key), key, views, constant)
        if site := self._site(eqn, views, constant):
            scope.sites[position] = site
            self.sites.append(site)
            self._end([view for i, view in enumerate(views) if i != site.operand], name)
            return []
        self._count_float_products(eqn, any(constant))
        if not any(views):
            return []
        try:
            results = follow(eqn, views, key)
        except Unfollowable:
            self._end(views, name)
            return []
        if name in ("dynamic_slice", "gather"):
            scope.picks.add(position)
        return results

    def _site(self, eqn: JaxprEqn, views: list[Any], constant: list[bool]) -> Site | None:
        name = eqn.primitive.name
        if name not in KINDS or not any(views):
            return None
        # A loop counter picks a layer's bias or norm from a stack; only data looks up embeddings.
        if name == "dynamic_slice" and all(constant[1:]):
            return None
        if not jnp.issubdtype(type_of(eqn.outvars[0]).dtype, jnp.floating):
            return None
        sites = [
            KINDS[name](eqn, operand, views[operand], roles)
            for operand, roles in KINDS[name].candidates(eqn).items()
            if views[operand] and _contracts(views[operand], roles)
        ]
        # Where both sides are leaves, the smaller is a learned query or state.
        return max(sites, key=lambda site: self._size(site.view), default=None)

    def _construct(
        self, scope: Scope, construct: Construct, key: Any, views: list[Any], constant: list[bool]
    ) -> list[View | None]:
        name, entered = construct.eqn.primitive.name, list(views)
        for operand, view in enumerate(views):
            try:
                entered[operand] = view and construct.enter(operand, view)
            except Unfollowable:
                entered[operand] = None
                self._end([view], name)
        scopes, results = [], []
        for number, (jaxpr, operands) in enumerate(construct.bodies()):
            still_constant = [constant[i] and construct.keeps_constant(i) for i in operands]
            inputs = [entered[i] for i in operands]
            body, inner = self._scope(jaxpr, (*key, number), inputs, still_constant)
            results = construct.leave(views, inner)
            self._end([view for view, kept in zip(inner, results) if kept is None], name)
            scopes.append(body)
        if any(scopes):
            scope.constructs[key[-1]] = construct, scopes
        return results

    def _count_float_products(self, eqn: JaxprEqn, has_constant: bool) -> None:
        name = eqn.primitive.name
        if name in PRODUCTS:
            reason = "an operand is a closed-over array or a constant" if has_constant else ""
            self.float_products[name, reason or "no operand is a weight"] += 1
        for inner in inner_equations(eqn):
            if inner.primitive.name in PRODUCTS:
                self.float_products[inner.primitive.name, f"inside {name}"] += 1

    def _end(self, views: Sequence[View | None], primitive: str) -> None:
        for view in filter(None, views):
            for piece in view.pieces():
                self.dead_ends[piece.leaf].add(primitive)

    def _size(self, view: View) -> int:
        return sum(math.prod(self._shapes[piece.leaf]) for piece in view.pieces())


def _contracts(view: View, roles: Sequence[Role]) -> bool:
    """Whether the operation sums over distinct elements, and is not an elementwise product."""
    return (
        all(
            axis.stride
            for piece in view.pieces()
            for dim, role in zip(piece.dims, roles)
            for axis in dim
            if role == Role.CONTRACT
        )
        and Role.CONTRACT in roles
    )
