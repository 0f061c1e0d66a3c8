"""Walks a jaxpr, following weights to the operations that use them."""

import copy
import functools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxquant._compat import type_of
from jaxquant.arrays import Role
from jaxquant.transform.control import CONSTRUCTS, Construct, CustomGradient, Loop, inner_equations
from jaxquant.transform.follow import follow
from jaxquant.transform.nesting import Claim, claim_p, is_quantized_call
from jaxquant.transform.scope import Atom, Entered, Scope, Source, Views
from jaxquant.transform.sites import KINDS, Site
from jaxquant.transform.views import Piece, Unfollowable, View
from jaxquant.tree import is_float

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


class Walk:
    """Follows weights through a jaxpr, and records what becomes of each.

    The jaxpr has `count` arguments, of which the first are the `leaves`. Leaves that are `state`
    are followed too, but make no site.

    Attributes:
        root: The scope of the whole jaxpr.
        results: The views of its results.
        sites: The sites, in the order in which they run.
        numbers: Each site's position in that order.
        claims: The claims of the quantized calls inside.
        dead_ends: For each leaf, the other primitives that it reaches.
        float_products: Counts the products that run without a weight, by primitive and reason.
    """

    def __init__(self, jaxpr: Any, leaves: Sequence[Any], count: int, state: Collection[int]):
        self._shapes = {i: x.shape for i, x in enumerate(leaves) if is_float(x) and x.size}
        self._state, self._is_in_custom_gradient, self._is_live = state, False, True
        self._start()
        inputs = range(len(jaxpr.invars))
        views = [Piece.whole(i, self._shapes[i]) if i in self._shapes else None for i in inputs]
        ranks = [type_of(var).ndim for var in jaxpr.invars[len(leaves) : count]]
        sources = [Source.WEIGHTS] * len(leaves)
        sources += [Source.DATA if rank > 1 else Source.VECTORS for rank in ranks]
        self.root = self._scope(jaxpr, (), views, sources)
        self.results = self.root.results
        self.numbers = {site: number for number, site in enumerate(self.sites)}

    def _start(self) -> None:
        self.sites: list[Site] = []
        self.claims: list[Claim] = []
        self.dead_ends: dict[int, set[str]] = defaultdict(set)
        self.float_products: Counter[tuple[str, str]] = Counter()

    def _scope(
        self,
        jaxpr: Jaxpr,
        path: tuple[int, ...],
        inputs: Sequence[View | None],
        sources: Sequence[Source],
    ) -> Scope:
        scope = Scope(jaxpr, path, sources)
        views = dict(zip(scope.jaxpr.invars, inputs))

        def look_up(atoms: Sequence[Atom]) -> Views:
            return [None if isinstance(atom, Literal) else views.get(atom) for atom in atoms]

        is_live = self._is_live
        live = scope.live_positions() if is_live else set()
        for position, eqn in enumerate(scope.eqns):
            self._is_live = position in live
            sources, count = list(map(scope.source, eqn.invars)), len(self.sites)
            results = self._equation(scope, position, eqn, look_up(eqn.invars), sources)
            views.update(zip(eqn.outvars, results))
            source = functools.reduce(operator.or_, sources, Source.CONSTANTS)
            if any(results) or (source & ~Source.SITES == Source.WEIGHTS and _can_repeat(eqn)):
                scope.of_weights.add(position)
            source |= Source.SITES if len(self.sites) > count else Source.CONSTANTS
            scope.sources.update(dict.fromkeys(eqn.outvars, source))
        self._is_live = is_live
        scope.results = look_up(scope.jaxpr.outvars)
        return scope

    def _equation(
        self, scope: Scope, position: int, eqn: JaxprEqn, views: Views, sources: list[Source]
    ) -> Sequence[View | None]:
        name, key = eqn.primitive.name, (*scope.path, position)
        if eqn.primitive is claim_p:
            self.claims.append(Claim(eqn, views))
            return []
        if is_quantized_call(eqn):
            return []
        if name in CONSTRUCTS:
            return self._construct(scope, CONSTRUCTS[name](eqn, key), views, sources)
        if site := self._site(eqn, views, sources):
            scope.sites[position] = site
            self.sites.append(site)
            self._end([view for i, view in enumerate(views) if i != site.operand], name)
            return []
        # Flax makes an empty cache by tracing a whole float model, which the compiler then drops.
        if self._is_live:
            self._count_float_products(eqn, Source.CONSTANTS in sources)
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

    def _site(self, eqn: JaxprEqn, views: Views, sources: list[Source]) -> Site | None:
        name = eqn.primitive.name
        if name not in KINDS or not any(views):
            return None
        # A loop counter picks a layer's bias or norm from a stack; only data looks up embeddings.
        if name == "dynamic_slice" and all(s == Source.CONSTANTS for s in sources[1:]):
            return None
        if not jnp.issubdtype(type_of(eqn.outvars[0]).dtype, jnp.floating):
            return None
        sites = [
            KINDS[name](eqn, operand, view, roles)
            for operand, roles in KINDS[name].candidates(eqn).items()
            if (view := views[operand]) and _contracts(view, roles)
            if not any(piece.leaf in self._state for piece in view.pieces())
        ]
        # Where both sides are leaves, the smaller is a learned query or state.
        return max(sites, key=lambda site: self._size(site.view), default=None)

    def _construct(
        self, scope: Scope, construct: Construct, views: Views, sources: list[Source]
    ) -> Views:
        name, entered = construct.eqn.primitive.name, list(views)
        for operand, view in enumerate(views):
            try:
                entered[operand] = view and construct.enter(operand, view)
            except Unfollowable:
                entered[operand] = None
        sources = [s if construct.keeps_source(i) else Source.DATA for i, s in enumerate(sources)]
        if isinstance(construct, Loop):
            self._drop_changing(construct, entered, sources)
        self._end([view for view, kept in zip(views, entered) if kept is None], name)

        scopes = self._bodies(construct, entered, sources)
        results = construct.leave(views, entered, [body.results for body in scopes])
        for body in scopes:
            self._end([view for view, outer in zip(body.results, results) if outer is None], name)
            body.results = [outer and view for view, outer in zip(body.results, results)]
        # `run` must reach a custom gradient's callbacks, which its rule replaces.
        if any(scopes) or (self._is_in_custom_gradient and construct.eqn.effects):
            scope.constructs[construct.key[-1]] = Entered(construct, scopes, entered)
        return results

    def _bodies(self, construct: Construct, entered: Views, sources: list[Source]) -> list[Scope]:
        before = self._is_in_custom_gradient
        self._is_in_custom_gradient |= isinstance(construct, CustomGradient)
        scopes = []
        for number, (jaxpr, used) in enumerate(construct.bodies()):
            inputs = [entered[i] for i in used], [sources[i] for i in used]
            scopes.append(self._scope(jaxpr, (*construct.key, number), *inputs))
        self._is_in_custom_gradient = before
        return scopes

    def _drop_changing(self, loop: Loop, entered: Views, sources: list[Source]) -> None:
        """A carried value stays a weight only if each step hands on the same elements."""
        while doubtful := [i for i in loop.reassigned() if entered[i]]:
            trial = copy.copy(self)
            trial._start()
            results = trial._bodies(loop, entered, sources)[-1].results
            changing = [i for i in doubtful if results[i - loop.consts] != entered[i]]
            if not changing:
                return
            for i in changing:
                entered[i] = None

    def _count_float_products(self, eqn: JaxprEqn, has_constant: bool) -> None:
        name = eqn.primitive.name
        if name in PRODUCTS:
            reason = "an operand is a closed-over array or a constant" if has_constant else ""
            self.float_products[name, reason or "no operand is a weight"] += 1
        for inner in inner_equations(eqn):
            if inner.primitive.name in PRODUCTS:
                self.float_products[inner.primitive.name, f"inside {name}"] += 1

    def _end(self, views: Sequence[View | None], primitive: str) -> None:
        """Records that the weights in these views reach a primitive, where following stops."""
        for view in filter(None, views):
            for piece in view.pieces():
                self.dead_ends[piece.leaf].add(primitive)

    def _size(self, view: View) -> int:
        return sum(math.prod(self._shapes[piece.leaf]) for piece in view.pieces())


def _can_repeat(eqn: JaxprEqn) -> bool:
    """Whether running an equation twice is harmless, and its result may feed a product."""
    return not (eqn.effects or eqn.primitive is claim_p or is_quantized_call(eqn))


def _contracts(view: View, roles: Sequence[Role]) -> bool:
    """Whether the operation sums several distinct elements, and is not an elementwise product."""
    axes = [
        axis
        for piece in view.pieces()
        for dim, role in zip(piece.dims, roles)
        for axis in dim
        if role == Role.CONTRACT
    ]
    terms = math.prod(n for n, role in zip(view.shape, roles) if role == Role.CONTRACT)
    is_split = any(axis.mesh_axes for axis in axes)
    return (terms > 1 or is_split) and all(axis.stride for axis in axes)
