"""Turns a jaxpr into nodes.

A quantized call's jaxpr is mostly dead: it also holds the float model, for gradients. So constants
are computed only when asked for, and a primitive with no rule is an error only if it is needed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxquant._compat import open_jaxpr, type_of
from jaxquant.onnx.graph import UNSUPPORTED, Node, Value, carrier, op
from jaxquant.transform.sites.base import evaluate

# A rule takes an equation and its operands, and returns a node or value for each result.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}

# Never computed whole, since that would compute the dead code inside them.
HOLD_JAXPRS: set[str] = set()


class Unsupported(Exception):
    """A rule cannot export this use of its primitive. The message completes "... with"."""


def rule(*names: str, holds_jaxprs: bool = False) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, fn))
        HOLD_JAXPRS.update(names if holds_jaxprs else ())
        return fn

    return register


def translate(closed: Any, inputs: Sequence[Value]) -> list[Value]:
    jaxpr, consts = open_jaxpr(closed)
    values = dict(zip(jaxpr.invars, inputs))
    values.update((var, _constant(x, var)) for var, x in zip(jaxpr.constvars, consts))

    def read(var: Any) -> Value:
        return _constant(var.val, var) if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _equation(eqn, [read(var) for var in eqn.invars])))
    return [read(var) for var in jaxpr.outvars]


def trace(fn: Callable[..., Any], *operands: Any) -> Any:
    """Applies a JAX function to pytrees of values, so that a rule can be written in JAX."""
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    jaxpr, result = jax.make_jaxpr(fn, return_shape=True)(*types)
    return jax.tree.unflatten(
        jax.tree.structure(result), translate(jaxpr, jax.tree.leaves(operands))
    )


def result_type(eqn: JaxprEqn) -> Any:
    return type_of(eqn.outvars[0])


def all_known(tree: Any) -> bool:
    return all(value.known for value in jax.tree.leaves(tree))


def _constant(x: Any, var: Any) -> Value:
    like = type_of(var)
    return Value.folded(lambda: x if isinstance(x, jax.Array) else np.asarray(x, like.dtype), like)


def _equation(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    types = [type_of(var) for var in eqn.outvars]
    known: list[Any] = [None] * len(types)
    if all_known(operands) and eqn.primitive.name not in HOLD_JAXPRS:
        compute = functools.cache(functools.partial(_compute, eqn, operands))
        known = [lambda i=i: compute()[i] for i in range(len(types))]
        # What grows is left to the runtime: it would swell the file, or depend on the batch size.
        shrinks = all(x.is_folded for x in operands) and _bytes(types) <= _bytes(operands)
        if shrinks or all(like.size == 1 for like in types):
            return [Value.folded(make, like) for make, like in zip(known, types)]

    values = []
    follows_bfloat16 = eqn.primitive.name not in HOLD_JAXPRS and any(
        x.dtype == jnp.bfloat16 or x.node.follows_bfloat16 for x in operands
    )
    for made, like, make in zip(_apply_rule(eqn, operands), types, known, strict=True):
        if not like.size and not jax.dtypes.issubdtype(like.dtype, jax.dtypes.extended):
            # Many kernels fail on empty arrays, and none is needed to make one.
            made = op("Expand", np.zeros((), carrier(like.dtype)), like.shape)
        if isinstance(made, Node):
            made = Value(made, like.shape, like.dtype, make)
        made.node.shape = like.shape
        made.node.follows_bfloat16 |= follows_bfloat16
        values.append(made)
    return values


def _apply_rule(eqn: JaxprEqn, operands: list[Value]) -> Sequence[Node | Value]:
    name = eqn.primitive.name
    message = f"The primitive {name!r} cannot be exported to ONNX"
    types = [*operands, *map(type_of, eqn.outvars)]
    if name not in HOLD_JAXPRS and any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in types):
        message += " with complex numbers"
    elif name in RULES and any(type_of(var).size for var in eqn.outvars):
        try:
            # Rules that are written in JAX must not depend on how strict the caller is.
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                made = RULES[name](eqn, *operands)
            return made if eqn.primitive.multiple_results else [made]
        except Unsupported as cause:
            message += f" with {cause}"
    return [Node(UNSUPPORTED, data=message + ".") for _ in eqn.outvars]


def _compute(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    return evaluate(eqn, [x.known() for x in operands])


def _bytes(arrays: Sequence[Any]) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)
