"""Evaluates a planned jaxpr.

Products read a weight's codes, or its rounded values. Everything else reads the weight itself,
which for a stored one is its dequantized value. The compiler drops what nothing then uses.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxquant._compat import at_source_of, standard_promotion, type_of, under_trace_settings
from jaxquant.arrays import QArray, dequantize
from jaxquant.arrays.devices import pack_sharded
from jaxquant.arrays.packing import packing_for, platform_of
from jaxquant.arrays.sharding import auto_sharded, replicate
from jaxquant.arrays.storing import store
from jaxquant.ops.derivatives import straight_through, with_derivative_of
from jaxquant.ranges import Range, weights
from jaxquant.ranges.range import round_above
from jaxquant.transform.control import CustomGradient, Jit, Loop, ShardMap, called_jaxpr
from jaxquant.transform.fuse.attention import may_attend
from jaxquant.transform.fuse.fuser import Fused, Fuser
from jaxquant.transform.nesting import is_quantized_call
from jaxquant.transform.paired import Paired, exact, on_both, paired, rounded
from jaxquant.transform.plan import Plan
from jaxquant.transform.scope import Atom, Entered, Scope, variables
from jaxquant.transform.sites import Context, Site, Weight
from jaxquant.transform.sites.base import bind, evaluate
from jaxquant.transform.static import StaticRange
from jaxquant.transform.tracking import Controls, SeenByRange, Tracker, manual_axes, weight_range
from jaxquant.transform.views import View
from jaxquant.transform.walk import PRODUCTS
from jaxquant.tree import is_stored

CALLBACKS = ("debug_callback", "debug_print", "io_callback")


@standard_promotion()
def run(plan: Plan, controls: Controls) -> tuple[list[Any], dict[str, Range], SeenByRange]:
    """The arrays of the function's result, the ranges after the call, and what its sites saw."""
    # A learned range starts from reshapes that explicit axes cannot type. Later calls drop this.
    learned = plan.learned_weights()
    whole = [replicate(x) if i in learned else x for i, x in enumerate(plan.arrays)]
    tracker = Tracker.start(replace(plan, arrays=whole), controls)

    def run_once(tracker: Tracker, quantize: bool) -> tuple[SeenByRange, list[Any]]:
        codes = {i: x for i, x in enumerate(plan.arrays) if is_stored(x)}
        values: list[Any] = [dequantize(x.frozen()) if is_stored(x) else x for x in plan.arrays]
        for i, weight in plan.weights.items():
            if quantize and weight.spec and not weight.is_stored:
                kept = weight_range(i, plan.weights, plan.arrays, tracker.ranges)
                codes[i], rounded_value = _round_weight(values[i], weight, kept)
                values[i] = Paired(values[i], rounded_value)
        evaluator = _Evaluator(plan, tracker, codes, quantize)
        seen, results = evaluator.evaluate(
            plan.walk.root, tracker.nothing_seen(), *values, *plan.consts
        )
        return seen, list(map(exact, results))

    def quantized() -> tuple[SeenByRange, list[Any]]:
        if tracker.reads_inputs or not (controls.may_be_unset and plan.static.kept):
            return run_once(tracker, True)
        # Fused layers need their ranges ahead, so they run only if those have been set.
        unfused = partial(run_once, replace(tracker, reads_inputs=True), True)
        return lax.cond(tracker.are_all_set(), partial(run_once, tracker, True), unfused)

    if isinstance(controls.quantize, bool):
        seen, results = quantized() if controls.quantize else run_once(tracker, False)
    else:
        seen, results = lax.cond(controls.quantize, quantized, partial(run_once, tracker, False))
    return results, *tracker.finish(seen)


def store_kept(w: Array, kept: Range, weight: Weight) -> QArray:
    """A weight's codes in a range that is learned or shared."""
    assert weight.spec
    packing = packing_for(platform_of(w), weight.spec)
    pack = partial(weights.store_in_range, spec=weight.spec, layout=weight.layout, packing=packing)
    return pack_sharded(pack, jax.typeof(w).sharding, w, kept)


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


def _any_paired(values: Sequence[Any]) -> bool:
    return any(isinstance(x, Paired) for x in values)


def _unless_differentiated(callback: JaxprEqn, operands: list[Any], custom_operands: Any) -> list:
    """In a derivative, a custom rule runs in its function's place, with callbacks of its own."""

    @jax.custom_jvp
    def call(operands: list[Any], _: Any) -> list:
        return list(evaluate(callback, operands))

    call.defjvp(lambda primals, tangents: ([], []))
    return call(operands, custom_operands)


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
    # The operands of the custom gradients around this scope that have callbacks.
    custom_operands: tuple[Array, ...] = ()

    def evaluate(
        self, scope: Scope, seen: SeenByRange, *inputs: Any
    ) -> tuple[SeenByRange, list[Any]]:
        jaxpr = scope.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*scope.consts, *inputs]))

        def held(atom: Atom) -> Any:
            if isinstance(atom, Literal):
                return atom.val
            if atom not in values:  # Siblings run early, and so need their biases early.
                maker = scope.makers[atom]
                values.update(zip(maker.outvars, evaluate(maker, [*map(read, maker.invars)])))
            return values[atom]

        def read(atom: Atom) -> Any:
            return exact(held(atom))

        fuser = self._fuser(scope, read)
        seen = self._round_points(scope, jaxpr.invars, values, seen)
        for position, eqn in enumerate(jaxpr.eqns):
            with at_source_of(eqn), under_trace_settings(eqn):
                if fuser and (fused := fuser.fused.get(position)):
                    if position == fused.chain.positions[-1]:
                        values[fused.chain.result], is_rounded = self._chain(fuser, fused, held)
                        made = [] if is_rounded else [fused.chain.result]
                        seen = self._round_points(scope, made, values, seen)
                    continue
                if fuser and (attention := fuser.attentions.get(position)):
                    if position == attention.positions[-1]:
                        values[attention.result] = attention.run(held)
                        seen = self._round_points(scope, [attention.result], values, seen)
                    continue
                operands = [held(var) for var in eqn.invars]
                seen, results = self._equation(scope, position, eqn, seen, operands)
                results = [*map(fuser.normed, eqn.outvars, results)] if fuser else results
                values.update(zip(eqn.outvars, results))
                seen = self._round_points(scope, eqn.outvars, values, seen)
        return seen, [held(var) for var in jaxpr.outvars]

    def _chain(self, fuser: Fuser, fused: Fused, held: Callable[[Atom], Any]) -> tuple[Array, bool]:
        """A fused chain's result, and whether it is rounded. A derivative runs its equations."""
        chain, site = fused.chain, fused.chain.site
        first, *links = (fuser.scope.eqns[position] for position in chain.positions)
        y, target = fuser.run(fused, rounded(held(chain.x)))
        point = target if chain.result in fuser.points.rounded else None
        made = {eqn.outvars[0] for eqn in (first, *links)}
        needed = [var for eqn in links for var in variables(eqn.invars) if var not in made]
        operands = [rounded(held(var)) for var in first.invars]
        start: Callable[..., Any] = partial(bind, first)
        inputs: tuple[Any, ...] = (operands,)
        if site:
            if self.plan.weights[site.leaf].is_stored:  # Or its floats would be compiled too.
                operands[site.operand] = None
            static = self.plan.static.inputs.get(site)
            start, inputs = self._site_call(
                site, fuser.kept(static) if static else None, None, operands
            )

        def unfused(inputs: tuple[Any, ...], others: list[Array], kept: Range | None) -> Array:
            values = {first.outvars[0]: start(*inputs), **dict(zip(needed, others))}
            for eqn in links:
                given = [v.val if isinstance(v, Literal) else values[v] for v in eqn.invars]
                values.update(zip(eqn.outvars, evaluate(eqn, given)))
            y = values[chain.result]
            return kept.fake_quantize(y, point.spec) if kept and point else y

        others, kept = [exact(held(var)) for var in needed], point and fuser.kept(point)
        return with_derivative_of(unfused, y, inputs, others, kept, replaces=True), bool(target)

    def _equation(
        self, scope: Scope, position: int, eqn: JaxprEqn, seen: SeenByRange, operands: list[Any]
    ) -> tuple[SeenByRange, Sequence[Any]]:
        if position in scope.picks:
            self.indices.update(scope.picked(position, list(map(exact, operands[1:]))))
        if position in scope.sites:
            return self._site(scope.sites[position], scope.path, seen, [*map(rounded, operands)])
        if position in scope.constructs:
            return self._construct(scope.constructs[position], seen, operands)
        if position in scope.of_weights and _any_paired(operands):
            return seen, on_both(partial(evaluate, eqn), operands)
        operands = list(map(rounded if eqn.primitive.name in PRODUCTS else exact, operands))
        if self.custom_operands and eqn.primitive.name in CALLBACKS and not eqn.outvars:
            return seen, _unless_differentiated(eqn, operands, self.custom_operands)
        if eqn.primitive.name == "jit" and may_attend(eqn) and not is_quantized_call(eqn):
            key = (*scope.path, position)
            body = Scope(called_jaxpr(eqn), (*key, 0), [*map(scope.source, eqn.invars)])
            return self._construct(Entered(Jit(eqn, key), [body], []), seen, operands)
        return seen, evaluate(eqn, operands)

    def _construct(
        self, entered: Entered, seen: SeenByRange, operands: list[Any]
    ) -> tuple[SeenByRange, list[Any]]:
        construct, tracker = entered.construct, self.tracker
        # An index that a traced body makes must not outlive it.
        indices = self.indices if construct.is_inlined else dict(self.indices)
        keys, outer = list(indices), self
        if isinstance(construct, CustomGradient) and construct.eqn.effects:
            outer = replace(self, custom_operands=(*self.custom_operands, *map(exact, operands)))
        if isinstance(construct, Loop):
            operands = [
                self._as_viewed(x, view) if construct.is_carried(i) else x
                for i, (x, view) in enumerate(zip(operands, entered.views))
            ]

        def body(scope: Scope, seen: SeenByRange, *inputs: Any, shared: Any = None) -> Any:
            inner = replace(outer, in_step=self.in_step and not construct.may_diverge)
            inner = replace(inner, indices=indices if construct.is_inlined else dict(indices))
            if shared:
                codes, values, ranges, borrowed, key = shared
                controls = tracker.controls._replace(rounding_key=key)
                own = replace(tracker, ranges=ranges, borrowed=borrowed, controls=controls)
                inner = replace(inner, codes=codes, indices=dict(zip(keys, values)), tracker=own)
            seen, results = inner.evaluate(scope, seen, *inputs)
            if construct.is_inlined:
                return seen, results
            return seen, list(map(self._as_viewed, results, scope.results))

        bodies: list[Any] = [partial(body, scope) for scope in entered.scopes]
        if isinstance(construct, ShardMap):
            ranges = tracker.ranges, tracker.borrowed
            shared = self.codes, [*indices.values()], *ranges, tracker.controls.rounding_key
            return construct.run_sharing(shared, bodies[0], seen, operands)
        return construct.run(bodies, seen, operands, indices)

    def _as_viewed(self, value: Any, view: View | None) -> Any:
        """Paired just if it holds a weight in training, so that all steps and branches agree."""
        leaves = [piece.leaf for piece in view.pieces()] if view else []
        is_trained = any(i in self.codes and not is_stored(self.plan.arrays[i]) for i in leaves)
        return paired(value) if is_trained else exact(value)

    def _fuser(self, scope: Scope, read: Callable[[Atom], Array]) -> Fuser | None:
        """None if a layer's range may not be known before it runs, as while observing.

        A fused layer has no quantized backward pass either.
        """
        recipe, tracker = self.plan.recipe, self.tracker
        rounds_gradients = recipe.gradients and tracker.controls.rounding_key is not None
        if not self.quantize or (recipe.static and tracker.reads_inputs) or rounds_gradients:
            return None

        def kept(static: StaticRange) -> Range:
            return tracker.current(static, self.indices, {}, self.in_step)

        return Fuser(self.plan, scope, self.codes, self.indices, read, kept)

    def _visit(self, static: StaticRange, x: Array, seen: SeenByRange) -> tuple[Range, SeenByRange]:
        # Explicit axes cannot type the histogram of a split array.
        x = replicate(x) if self.tracker.controls.calibrating else x
        return self.tracker.visit(static, x, self.indices, seen, self.in_step)

    def _round_points(
        self, scope: Scope, made: Sequence[Var], values: dict[Var, Any], seen: SeenByRange
    ) -> SeenByRange:
        for var in made:
            if static := self.plan.static.points(scope).rounded.get(var):
                x = exact(values[var])
                kept, seen = self._visit(static, x, seen)
                if self.quantize and not self.plan.static.is_open(static):
                    floor = self.tracker.float_floor(static, x, kept, self.indices, seen)
                    values[var] = round_above(kept, x, static.spec, floor)
        return seen

    def _site(
        self, site: Site, path: tuple[int, ...], seen: SeenByRange, operands: list[Any]
    ) -> tuple[SeenByRange, Any]:
        kept, side = None, 1 - site.operand
        if static := self.plan.static.inputs.get(site):
            kept, seen = self._visit(static, operands[side], seen)
        if not self.quantize:
            return seen, [bind(site.eqn, operands)]
        is_quantized = any(weight.spec for weight in self.plan.site_weights(site).values())
        seed = self._seed(site, path) if is_quantized else None
        compute, inputs = self._site_call(site, kept, seed, operands)
        result = type_of(site.eqn.outvars[0])
        return seen, [auto_sharded(compute, lambda: result.sharding.spec, *inputs)]

    def _site_call(
        self, site: Site, kept: Range | None, seed: Array | None, operands: list[Any]
    ) -> tuple[Callable[..., Array], tuple[Any, ...]]:
        """A function that runs a site and closes over no array, and its arguments."""
        weights, static = self.plan.site_weights(site), self.plan.static.inputs.get(site)
        keys, gradients, side = site.view.index_keys(), self.plan.recipe.gradients, 1 - site.operand

        def compute(codes: Any, indices: list[Any], kept: Any, seed: Any, operands: Any) -> Array:
            if static:
                operands[side] = kept.with_gradients(operands[side], static.spec)
            if operands[site.operand] is None:
                unread = type_of(site.eqn.invars[site.operand])
                operands[site.operand] = jnp.zeros(unread.shape, unread.dtype)
            context = Context(weights, codes, dict(zip(keys, indices)), kept, gradients, seed)
            return _unsharded(site).run(context, operands)

        codes = {leaf: self.codes.get(leaf) for leaf in weights}
        inputs = codes, [self.indices[key] for key in keys], kept, seed, operands
        # Inside a scan, a gradient would otherwise keep a copy of the codes for every step: JAX
        # stacks all that a step makes, even by reshaping. No product runs twice for this.
        return jax.checkpoint(compute, prevent_cse=False), inputs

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
