"""Calls, which are inlined, and loops and branches, which become subgraphs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxquant._compat import scan_counts, type_of
from jaxquant.onnx.graph import Body, Node, Value, next_number, op, reached, results
from jaxquant.onnx.translate import rule, trace, translate
from jaxquant.transform.control import called_jaxpr

CALLS = ("closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr", "jit", "remat2")

_TRUE = np.array(True)
_STEP = np.zeros((), np.int64)


@rule(*CALLS, holds_jaxprs=True)
def _call(eqn: JaxprEqn, *operands: Value) -> list[Value]:
    return translate(called_jaxpr(eqn), operands)


@rule("surrogate", "claim", holds_jaxprs=True)
def _values(eqn: JaxprEqn, *operands: Value) -> Sequence[Value]:
    """These matter only to derivatives and to `convert`. Their other operands are dead code."""
    return operands[: len(eqn.outvars)]


@rule("call_hi_primitive", holds_jaxprs=True)
def _expand(eqn: JaxprEqn, *operands: Value) -> list[Value]:
    """From JAX 0.12, `searchsorted` and others stay one equation until they are lowered."""
    return trace(lambda *xs: eqn.primitive.to_lojax(*xs, **eqn.params), *operands)


@rule("cond", holds_jaxprs=True)
def _cond(eqn: JaxprEqn, index: Value, *operands: Value) -> Sequence[Value]:
    branches = eqn.params["branches"]
    if index.known:
        return translate(branches[int(index.array())], operands)

    def from_branch(i: int) -> list[Value]:
        if i == len(branches) - 1:
            return translate(branches[i], operands)
        is_taken = trace(lambda index: index == i, index)
        taken = _body(lambda: translate(branches[i], operands))
        node = op("If", is_taken, then_branch=taken, else_branch=_body(lambda: from_branch(i + 1)))
        return _results(node, eqn)

    return from_branch(0)


@rule("while", holds_jaxprs=True)
def _while(eqn: JaxprEqn, *operands: Value) -> list[Value]:
    p = eqn.params
    first, end = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]

    def test(carry: Sequence[Value]) -> Value:
        return translate(p["cond_jaxpr"], [*operands[:first], *carry])[0]

    def step(_: Value, __: Value, *carry: Value) -> list[Value]:
        after = translate(p["body_jaxpr"], [*operands[first:end], *carry])
        return [test(after), *after]

    starts, forever = test(operands[end:]), np.array(np.iinfo(np.int64).max)
    body = _body(step, _STEP, _TRUE, *operands[end:])
    return _results(op("Loop", forever, starts, *operands[end:], body=body), eqn)


@rule("scan", holds_jaxprs=True)
def _scan(eqn: JaxprEqn, *operands: Value) -> Sequence[Value]:
    consts, carried = scan_counts(eqn)
    length, reverse = eqn.params["length"], eqn.params["reverse"]
    start, xs = operands[consts : consts + carried], operands[consts + carried :]

    def run(carry: Sequence[Value], sliced: Sequence[Value]) -> list[Value]:
        return translate(eqn.params["jaxpr"], [*operands[:consts], *carry, *sliced])

    def step(i: Value, go_on: Value, *carry: Value) -> list[Value]:
        at = op("Sub", np.int64(length - 1), i) if reverse else i
        return [go_on, *run(carry, [Value(op("Gather", x, at), x.shape[1:], x.dtype) for x in xs])]

    if length == 0:
        empty = [np.zeros(y.shape, y.dtype) for y in map(type_of, eqn.outvars[carried:])]
        return [*start, *map(Value.of, empty)]
    body = _body(step, _STEP, _TRUE, *start)
    if not any(node.picks_weights for node in reached(body.outputs, body.first)):
        made = _results(op("Loop", np.int64(length), _TRUE, *start, body=body), eqn)
        ys = made[carried:]
        return made[:carried] + (trace(lambda ys: [y[::-1] for y in ys], ys) if reverse else ys)

    # Integer kernels need constant weights and scales, so a stack of layers is unrolled.
    carry, steps = list(start), {}
    for i in range(length)[:: -1 if reverse else 1]:
        sliced = trace(lambda xs, i=i: [lax.index_in_dim(x, i, 0, False) for x in xs], xs)
        made = run(carry, sliced)
        carry, steps[i] = made[:carried], made[carried:]
    by_result = zip(*(steps[i] for i in range(length)))
    return [*carry, *(trace(jnp.stack, ys) for ys in by_result)]


def _body(fn: Callable[..., Sequence[Value]], *like: Any) -> Body:
    first = next_number()
    inputs = [Value.input(x.shape, x.dtype) for x in like]
    return Body.of(first, inputs, fn(*inputs))


def _results(node: Node, eqn: JaxprEqn) -> list[Value]:
    types = [type_of(var) for var in eqn.outvars]
    return [Value(y, like.shape, like.dtype) for y, like in zip(results(node, len(types)), types)]
