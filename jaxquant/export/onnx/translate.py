"""Turns a jaxpr into nodes.

Constants are computed only when asked for, and a primitive with no rule is an error only if a
node reads its result. Rules ignore some operands, and a loop may take some that it never reads.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxquant._compat import type_of
from jaxquant.export.listing import live
from jaxquant.export.onnx.graph import UNSUPPORTED, Node, Tensor, carrier, full, is_symbolic
from jaxquant.transform.scope import Atom
from jaxquant.transform.sites.base import evaluate

# A rule takes an equation and its operands, and returns a node or value for each result.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}

# A result this many times smaller than its operands is smaller than their codes too, so the file
# holds it even if it does not hold them.
SUMMARY = 32

# Primitives that are never folded into constants, since that would expand the weights inside them.
HOLD_JAXPRS: set[str] = set()


class Unsupported(Exception):
    """A rule cannot export this use of its primitive. The message completes "... with"."""


def rule(*names: str, holds_jaxprs: bool = False) -> Callable[[Rule], Rule]:
    """Registers a function as the rule for the primitives with these names."""

    def register(fn: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, fn))
        HOLD_JAXPRS.update(names if holds_jaxprs else ())
        return fn

    return register


def translate(jaxpr: Jaxpr, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Makes the nodes that compute a jaxpr's results from its inputs."""
    listing = live(jaxpr)
    values = dict(zip(listing.inputs, inputs))

    def read(var: Atom) -> Tensor:
        return _constant(var.val, var) if isinstance(var, Literal) else values[var]

    for eqn in listing.equations:
        values.update(zip(eqn.outvars, _equation(eqn, [read(var) for var in eqn.invars])))
    return [read(var) for var in listing.outputs]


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


def _constant(x: Any, var: Atom) -> Tensor:
    like = type_of(var)
    return Tensor.folded(lambda: x if isinstance(x, jax.Array) else np.asarray(x, like.dtype), like)


def _equation(eqn: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
    types = [type_of(var) for var in eqn.outvars]
    known: list[Any] = [None] * len(types)
    has_symbols = is_symbolic(([x.shape for x in types], [*eqn.params.values()]))
    if all_known(operands) and not has_symbols and eqn.primitive.name not in HOLD_JAXPRS:
        compute = functools.cache(functools.partial(_compute, eqn, operands))
        known = [lambda i=i: compute()[i] for i in range(len(types))]
        # What grows is left to the runtime, since it would swell the file.
        shrinks = all(x.is_folded for x in operands) and _bytes(types) <= _bytes(operands)
        is_summary = SUMMARY * _bytes(types) <= _bytes(operands)
        if shrinks or is_summary or all(like.size == 1 for like in types):
            return [Tensor.folded(make, like) for make, like in zip(known, types)]

    values = []
    follows_bfloat16 = eqn.primitive.name not in HOLD_JAXPRS and any(
        x.dtype == jnp.bfloat16 or x.node.follows_bfloat16 for x in operands
    )
    for made, like, make in zip(_apply_rule(eqn, operands), types, known, strict=True):
        if not like.size and not jax.dtypes.issubdtype(like.dtype, jax.dtypes.extended):
            # Many kernels fail on empty arrays, and none is needed to make one.
            made = full(like.shape, 0, carrier(like.dtype))
        if isinstance(made, Node):
            made = Tensor(made, like.shape, like.dtype, make)
        made.node.shape = like.shape
        made.node.follows_bfloat16 |= follows_bfloat16
        values.append(made)
    return values


def _apply_rule(eqn: JaxprEqn, operands: list[Tensor]) -> Sequence[Node | Tensor]:
    name = eqn.primitive.name
    message = f"The primitive {name!r} cannot be exported to ONNX"
    types = [*operands, *map(type_of, eqn.outvars)]
    if name not in HOLD_JAXPRS and any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in types):
        message += " with complex numbers"
    elif name in RULES and any(type_of(var).size for var in eqn.outvars):
        try:
            made = RULES[name](eqn, *operands)
            return made if eqn.primitive.multiple_results else [made]
        except Unsupported as cause:
            message += f" with {cause}"
    return [Node(UNSUPPORTED, data=message + ".") for _ in eqn.outvars]


def _compute(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    return evaluate(eqn, [x.known() for x in operands])


def _bytes(arrays: Sequence[Any]) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)
