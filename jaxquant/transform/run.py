"""Evaluates a planned jaxpr.

Every equation gets ordinary arrays, with each weight at its dequantized value, so whatever a
weight reaches is right. Sites read the codes instead, and the compiler drops the dequantization
that nothing then uses.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxquant._compat import open_jaxpr, type_of
from jaxquant.arrays import QArray, dequantize
from jaxquant.arrays.devices import pack_sharded
from jaxquant.arrays.sharding import auto_sharded, replicate
from jaxquant.arrays.storing import store
from jaxquant.ops.numerics import straight_through
from jaxquant.ranges import Range, weights
from jaxquant.transform.control import Construct, ShardMap
from jaxquant.transform.plan import Plan
from jaxquant.transform.sites import Context, Site, Weight
from jaxquant.transform.sites.base import bind
from jaxquant.transform.static import Flow, Static
from jaxquant.transform.static.fused import Fuser
from jaxquant.transform.tracking import Controls, Sightings, Tracker, manual_axes, weight_range
from jaxquant.transform.views import Piece
from jaxquant.transform.walk import Scope
from jaxquant.tree import is_stored


def run(plan: Plan, controls: Controls) -> tuple[list[Any], dict[str, Range], Sightings]:
    """The arrays of the function's result, the ranges after the call, and what its sites saw."""
    # A learned range starts from reshapes that explicit axes cannot type. Later calls drop this.
    learned = plan.learned_weights()
    whole = [replicate(x) if i in learned else x for i, x in enumerate(plan.arrays)]
    tracker = Tracker.start(replace(plan, arrays=whole), controls)

    def evaluate(quantize: bool) -> tuple[Sightings, list[Any]]:
        codes = {i: x for i, x in enumerate(plan.arrays) if is_stored(x)}
        values = [dequantize(x.frozen()) if is_stored(x) else x for x in plan.arrays]
        for i, weight in plan.weights.items():
            if quantize and weight.spec and not weight.is_stored:
                codes[i], values[i] = _round_weight(
                    values[i], weight, weight_range(i, plan.weights, plan.arrays, tracker.ranges)
                )
        evaluator = _Evaluator(plan, tracker, codes, quantize)
        return evaluator.evaluate(plan.walk.root, tracker.nothing_seen(), *values)

    if isinstance(controls.quantize, bool):
        seen, results = evaluate(controls.quantize)
    else:
        seen, results = lax.cond(
            controls.quantize, partial(evaluate, True), partial(evaluate, False)
        )

    # A weight that is only handed back, as `mutable=True` does, must not come back rounded.
    for position, view in enumerate(plan.walk.results):
        if isinstance(view, Piece):
            leaf = plan.arrays[view.leaf]
            if view == Piece.whole(view.leaf, leaf.shape) and results[position].dtype == leaf.dtype:
                results[position] = leaf
    return results, *tracker.finish(seen)


def store_kept(w: Array, kept: Range, weight: Weight) -> QArray:
    """A weight's codes in a range that is learned or shared."""
    pack = partial(weights.store_in_range, spec=weight.spec, layout=weight.layout)
    return pack_sharded(pack, weight.layout, w, kept)


def _round_weight(w: Array, weight: Weight, kept: Range | None) -> tuple[QArray, Array]:
    """A weight in training: its codes, and their values with a straight-through gradient."""
    assert weight.spec
    split = jax.typeof(w).sharding.spec
    if kept is None:
        codes = store(w, weight.spec, weight.layout, f"The weight {weight.path!r}")
    else:
        codes = store_kept(w, kept, weight)
    if kept is not None and weight.spec.learn:
        learning = partial(weights.with_gradients, spec=weight.spec, layout=weight.layout)
        w = auto_sharded(learning, lambda: split, w, kept)
    return codes, straight_through(auto_sharded(dequantize, lambda: split, codes), w)


def _unsharded(site: Site) -> Site:
    """A site runs on automatic axes, where its equation may not name explicit ones."""
    if site.eqn.params.get("out_sharding") is None:
        return site
    return replace(site, eqn=site.eqn.replace(params={**site.eqn.params, "out_sharding": None}))


@dataclass(frozen=True)
class _Evaluator:
    plan: Plan
    tracker: Tracker
    codes: dict[int, QArray]
    quantize: bool
    # The current index of each scan and of each dynamic slice of a weight.
    indices: dict[Hashable, Array] = field(default_factory=dict)
    # False under a branch or a while loop, which devices may take differently.
    in_step: bool = True

    def evaluate(self, scope: Scope, seen: Sightings, *inputs: Any) -> tuple[Sightings, list[Any]]:
        jaxpr, consts = open_jaxpr(scope.jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs]))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else values[var]

        flow = self.plan.static.flows.get(scope.path)
        fuser = flow and self._fuser(flow, read)
        seen = self._round_points(flow, jaxpr.invars, values, seen)
        for position, eqn in enumerate(jaxpr.eqns):
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
            with source, eqn.ctx.manager:
                if fuser and (chain := fuser.flow.fused.get(position)):
                    if position == chain.positions[-1]:
                        values[chain.result] = fuser.run(chain)
                    continue
                operands = [read(var) for var in eqn.invars]
                if position in scope.picks:
                    self.indices.update(scope.picked(position, operands[1:]))
                if position in scope.sites:
                    seen, results = self._site(scope.sites[position], scope.path, seen, operands)
                elif position in scope.constructs:
                    seen, results = self._construct(*scope.constructs[position], seen, operands)
                else:
                    results = bind(eqn, operands)
                    results = results if eqn.primitive.multiple_results else [results]
                # A scale table may round a value on its way from the cache, and a kernel skip it.
                attention = scope.attentions.get(position)
                if attention and attention.cache in values and not (flow and flow.points):
                    results = [attention.run(results[0], read)]
                values.update(zip(eqn.outvars, results))
                seen = self._round_points(flow, eqn.outvars, values, seen)
        return seen, [read(var) for var in jaxpr.outvars]

    def _construct(
        self, construct: Construct, scopes: list[Scope], seen: Sightings, operands: list[Any]
    ) -> tuple[Sightings, list[Any]]:
        # An index that a traced body makes must not outlive it.
        indices = self.indices if construct.is_inlined else dict(self.indices)
        tracker, keys = self.tracker, list(indices)

        def body(scope: Scope, seen: Sightings, *inputs: Any, shared: Any = None) -> Any:
            inner = replace(self, in_step=self.in_step and not construct.may_diverge)
            inner = replace(inner, indices=indices if construct.is_inlined else dict(indices))
            if shared:
                codes, values, ranges, key = shared
                controls = tracker.controls._replace(rounding_key=key)
                own = replace(tracker, ranges=ranges, controls=controls)
                inner = replace(inner, codes=codes, indices=dict(zip(keys, values)), tracker=own)
            return inner.evaluate(scope, seen, *inputs)

        bodies: list[Any] = [partial(body, scope) for scope in scopes]
        if isinstance(construct, ShardMap):
            shared = self.codes, [*indices.values()], tracker.ranges, tracker.controls.rounding_key
            return construct.run_sharing(shared, bodies[0], seen, operands)
        return construct.run(bodies, seen, operands, indices)

    def _fuser(self, flow: Flow, read: Any) -> Fuser | None:
        """None while observing, when a layer's output range is not known before it runs.

        A fused layer has no quantized backward pass either.
        """
        controls = self.tracker.controls
        rounds_gradients = self.plan.recipe.gradients and controls.rounding_key is not None
        if not self.quantize or controls.observer or rounds_gradients:
            return None

        def kept(static: Static) -> Range:
            return self.tracker.current(static, self.indices, {}, self.in_step)

        return Fuser(self.plan.static, flow, self.codes, self.indices, read, kept)

    def _visit(self, static: Static, x: Array, seen: Sightings) -> tuple[Range, Sightings]:
        # Explicit axes cannot type the histogram of a split array.
        x = replicate(x) if self.tracker.controls.calibrating else x
        return self.tracker.visit(static, x, self.indices, seen, self.in_step)

    def _round_points(
        self, flow: Flow | None, made: Any, values: dict, seen: Sightings
    ) -> Sightings:
        for var in made if flow else ():
            if flow and (static := flow.points.get(var)):
                kept, seen = self._visit(static, values[var], seen)
                values[var] = (
                    kept.fake_quantize(values[var], static.spec) if self.quantize else values[var]
                )
        return seen

    def _site(
        self, site: Site, path: tuple[int, ...], seen: Sightings, operands: list[Any]
    ) -> tuple[Sightings, Any]:
        kept, side = None, 1 - site.operand
        if static := self.plan.static.inputs.get(site):
            kept, seen = self._visit(static, operands[side], seen)
        if not self.quantize:
            return seen, [bind(site.eqn, operands)]
        weights = self.plan.site_weights(site)
        keys = site.view.index_keys()

        def compute(codes: Any, indices: list[Any], kept: Any, seed: Any, operands: Any) -> Any:
            if static:
                operands[side] = kept.with_gradients(operands[side], static.spec)
            by_key, gradients = dict(zip(keys, indices)), self.plan.recipe.gradients
            context = Context(weights, codes, by_key, kept, gradients, seed)
            return _unsharded(site).run(context, operands)

        codes = {leaf: self.codes.get(leaf) for leaf in weights}
        seed = self._seed(site, path) if any(w.spec for w in weights.values()) else None
        inputs = codes, [self.indices[key] for key in keys], kept, seed, operands
        return seen, [
            auto_sharded(compute, lambda: type_of(site.eqn.outvars[0]).sharding.spec, *inputs)
        ]

    def _seed(self, site: Site, path: tuple[int, ...]) -> Array | None:
        """Random bits that differ for each site, step of a scan and device."""
        key = self.tracker.controls.rounding_key
        if key is None or self.plan.recipe.gradients is None:
            return None
        steps: list[Any] = [
            self.indices[path[:n]] for n in range(len(path)) if path[:n] in self.indices
        ]
        for number in (
            self.plan.walk.numbers[site],
            *steps,
            *map(lax.axis_index, manual_axes()),
        ):
            key = jax.random.fold_in(key, number)
        return jax.random.bits(key, dtype=jnp.uint32)
