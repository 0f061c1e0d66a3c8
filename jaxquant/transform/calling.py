"""Runs a plan as one compiled call."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from jaxquant._compat import is_staging, type_of
from jaxquant.ranges import Range
from jaxquant.transform.nesting import CALL_PREFIX, claim, converting
from jaxquant.transform.plan import Plan
from jaxquant.transform.programs import Programs, fingerprint
from jaxquant.transform.run import run
from jaxquant.transform.skeleton import Skeleton
from jaxquant.transform.tracking import Controls, range_of
from jaxquant.tree import dequantize_tree, is_stored


class Outcome(NamedTuple):
    """A call's result, and the ranges after it if it observed them."""

    result: Any
    ranges: dict[str, Range]


def call_plan(plan: Plan, controls: Controls, programs: Programs, name: str) -> Outcome:
    """Runs a plan under one `jit`, whose name tells an enclosing quantized call to leave it alone.

    Outside `jit`, it reuses one of the compiled `programs` if that computes the same thing.
    """
    if converting.value:
        return _only_claim(plan, controls)
    skeleton, given = Skeleton.split(controls)
    handed_back = _handed_back(plan)
    # A program outlives this call, so it must not hold the call's arrays.
    bare = replace(plan, arrays=(), consts=(), results=Skeleton.split(None)[0])

    def program(arrays: list[Any], consts: list[Any], given: list[Any]) -> Outcome:
        controls = skeleton.fill(given)
        results, ranges, _ = run(replace(bare, arrays=arrays, consts=consts), controls)
        computed = [None if i in handed_back else y for i, y in enumerate(results)]
        return Outcome(computed, ranges if controls.observer else {})

    program.__name__ = CALL_PREFIX + name
    if is_staging():
        arrays = claim(plan.arrays, plan.claimed | plan.weights)
        outcome = jax.jit(program)(arrays, plan.consts, given)
    else:
        inputs = plan.arrays, plan.consts, given
        # Tracers outside `jit` mean `grad`, or a transformation that may be inside one.
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(inputs))
        decisions = plan.recipe, *plan.weights.items(), *plan.state, None, *handed_back
        key = fingerprint(plan.walk.root.jaxpr, is_traced), decisions, skeleton
        outcome = programs.reuse(key, jax.jit(program))(*inputs)
    results = [
        plan.arrays[handed_back[i]] if y is None else y for i, y in enumerate(outcome.result)
    ]
    return outcome._replace(result=plan.results.fill(results))


def _handed_back(plan: Plan) -> dict[int, int]:
    """Maps the position of each result that is just a leaf to that leaf's position.

    Such a leaf bypasses the program, so that a stored weight comes back stored.
    """
    jaxpr, found = plan.walk.root.jaxpr, {}
    for position, (var, view) in enumerate(zip(jaxpr.outvars, plan.walk.results)):
        if view:
            i = next(view.pieces()).leaf
            leaf = plan.arrays[i]
            is_same = view.is_leaf(i, leaf.shape) and type_of(var).dtype == leaf.dtype
            if var is jaxpr.invars[i] or (is_same and is_stored(leaf)):
                found[position] = i
    return found


def _only_claim(plan: Plan, controls: Controls) -> Outcome:
    """Runs the float function on claimed arrays, which is all that `convert` needs to see.

    It needs no ranges, and leaves the claims of the quantized calls inside it in view.
    """
    arrays = dequantize_tree(list(plan.arrays))
    weights = {i: w for i, w in plan.weights.items() if i not in plan.changed and not w.is_stored}
    for i, weight in plan.learned_weights().items():
        if i in weights and weight.path in (controls.ranges or {}):
            kept = range_of(weight.path, plan.range_shapes()[weight.path], controls.ranges or {})
            weights[i] = replace(weight, bounds=(len(arrays), len(arrays) + 1))
            arrays += kept.lower, kept.upper
    # The claim hides what this call uses. What only the calls inside it use must reach their own.
    used, claimed = {*plan.weights, *plan.walk.dead_ends}, claim(arrays, weights)
    inputs = [(claimed if i in used else arrays)[i] for i in range(len(plan.arrays))]
    results = jaxpr_as_fun(plan.walk.root.jaxpr)(*inputs, *plan.consts)
    for position, i in _handed_back(plan).items():
        results[position] = plan.arrays[i]
    return Outcome(plan.results.fill(results), {})
