"""Evaluates a planned jaxpr.

Every equation gets ordinary arrays, with each weight at its dequantized value, so whatever a
weight reaches is right. Sites read the codes instead, and the compiler drops the dequantization
that nothing then uses.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxquant._compat import open_jaxpr, type_of
from jaxquant.arrays import dequantize
from jaxquant.arrays.qarray import store
from jaxquant.arrays.sharding import auto_sharded
from jaxquant.ops.numerics import straight_through
from jaxquant.transform.plan import Plan
from jaxquant.transform.sites import Context, Site
from jaxquant.transform.sites.base import bind
from jaxquant.transform.views import Piece
from jaxquant.transform.walk import Scope
from jaxquant.tree import is_stored


def run(plan: Plan) -> list[Any]:
    """The arrays of the function's result."""
    codes = {i: x for i, x in enumerate(plan.arrays) if is_stored(x)}
    values = [dequantize(jax.lax.stop_gradient(x)) if is_stored(x) else x for x in plan.arrays]
    for i, weight in plan.weights.items():
        if weight.spec and not weight.is_stored:
            codes[i] = store(values[i], weight.spec, weight.layout, weight.path)
            rounded = auto_sharded(dequantize, partial(_spec_of, values[i]), codes[i])
            values[i] = straight_through(rounded, values[i])
    results = _evaluate(plan.walk.root, Context(plan.weights, codes, {}), *values)

    # A weight that is only handed back, as `mutable=True` does, must not come back rounded.
    for position, view in enumerate(plan.walk.results):
        if isinstance(view, Piece) and view.leaf in codes:
            leaf = plan.arrays[view.leaf]
            if view == Piece.whole(view.leaf, leaf.shape) and results[position].dtype == leaf.dtype:
                results[position] = leaf
    return results


def _evaluate(scope: Scope, context: Context, *inputs: Any) -> list[Any]:
    jaxpr, consts = open_jaxpr(scope.jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs]))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for position, eqn in enumerate(jaxpr.eqns):
        operands = [read(var) for var in eqn.invars]
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
        with source, eqn.ctx.manager:
            if position in scope.picks:
                for dim, start in enumerate(operands[1:]):
                    last = operands[0].shape[dim] - 1
                    context.indices[(*scope.path, position), dim] = jnp.clip(start, 0, last)
            if position in scope.sites:
                results = [_run_site(scope.sites[position], context, operands)]
            elif position in scope.constructs:
                construct, scopes = scope.constructs[position]
                bodies: list[Any] = [partial(_evaluate, inner, context) for inner in scopes]
                results = list(construct.run(bodies, operands, context.indices))
            else:
                results = bind(eqn, operands)
                results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results))
    return [read(var) for var in jaxpr.outvars]


def _run_site(site: Site, context: Context, operands: list[Any]) -> Any:
    def compute(codes: Any, indices: list[Any], operands: list[Any]) -> Any:
        return site.run(Context(context.weights, codes, dict(zip(keys, indices))), operands)

    keys = list(site.view.index_keys())
    codes = {piece.leaf: context.codes.get(piece.leaf) for piece in site.view.pieces()}
    indices = [context.indices[key] for key in keys]
    return auto_sharded(
        compute, lambda: type_of(site.eqn.outvars[0]).sharding.spec, codes, indices, operands
    )


def _spec_of(x: Any) -> Any:
    return jax.typeof(x).sharding.spec
