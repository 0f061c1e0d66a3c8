"""Calls, which are inlined, and loops and branches, which become subgraphs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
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
        return either(
            is_taken, lambda: translate(branches[i], operands), lambda: from_branch(i + 1)
        )

    return from_branch(0)


def either(
    condition: Value, if_true: Callable[[], list[Value]], if_false: Callable[[], list[Value]]
) -> list[Value]:
    """Runs only the nodes of one function. Both give values of the same types."""
    first = next_number()
    like = if_true()
    node = op("If", condition, then_branch=Body.of(first, [], like), else_branch=_body(if_false))
    return _results(node, like)


@rule("while", holds_jaxprs=True)
def _while(eqn: JaxprEqn, *operands: Value) -> list[Value]:
    p = eqn.params
    first, end = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]

    def test(carry: Sequence[Value]) -> Value:
        return translate(p["cond_jaxpr"], [*operands[:first], *carry])[0]

    def goes_on(carry: Sequence[Value]) -> Value:
        return trace(jnp.any, test(carry))

    def step(_: Value, __: Value, *carry: Value) -> list[Value]:
        after = translate(p["body_jaxpr"], [*operands[first:end], *carry])
        # Under `vmap` each example has its own condition, and keeps its values once that fails.
        if (is_running := test(carry)).ndim:
            after = [trace(_where_running, is_running, *pair) for pair in zip(after, carry)]
        return [goes_on(after), *after]

    start, forever = operands[end:], np.array(np.iinfo(np.int64).max)
    starts = goes_on(start)
    body = _body(step, _STEP, _TRUE, *start)
    return _results(op("Loop", forever, starts, *start, body=body), start)


def _where_running(is_running: Array, new: Array, old: Array) -> Array:
    return jnp.where(lax.expand_dims(is_running, range(is_running.ndim, new.ndim)), new, old)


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
        loop = op("Loop", np.int64(length), _TRUE, *start, body=body)
        made = _results(loop, [type_of(var) for var in eqn.outvars])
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


def _results(node: Node, types: Sequence[Value | ShapedArray]) -> list[Value]:
    return [Value(y, like.shape, like.dtype) for y, like in zip(results(node, len(types)), types)]
