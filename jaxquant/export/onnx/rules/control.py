"""Loops and branches, which become subgraphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxquant._compat import expand_equation, scan_counts, type_of
from jaxquant.export.listing import unroll
from jaxquant.export.onnx.graph import (
    Body,
    Node,
    Tensor,
    is_symbolic,
    next_number,
    op,
    reached,
    results,
    scalar,
)
from jaxquant.export.onnx.translate import rule, trace, translate
from jaxquant.transform.control import where_running

_TRUE = np.array(True)
_STEP = np.zeros((), np.int64)


@rule("call_hi_primitive", holds_jaxprs=True)
def _expand(eqn: JaxprEqn, *operands: Tensor) -> list[Tensor]:
    """`searchsorted` and others stay one equation until they are lowered."""
    return trace(partial(expand_equation, eqn), *operands)


@rule("cond", holds_jaxprs=True)
def _cond(eqn: JaxprEqn, index: Tensor, *operands: Tensor) -> Sequence[Tensor]:
    branches = eqn.params["branches"]
    if index.known:
        return translate(branches[int(index.array())], operands)

    def from_branch(i: int) -> list[Tensor]:
        if i == len(branches) - 1:
            return translate(branches[i], operands)
        is_taken = trace(lambda index: index == i, index)
        return either(
            is_taken, lambda: translate(branches[i], operands), lambda: from_branch(i + 1)
        )

    return from_branch(0)


def either(
    condition: Tensor, if_true: Callable[[], list[Tensor]], if_false: Callable[[], list[Tensor]]
) -> list[Tensor]:
    """Makes an If, which runs the nodes of only one function. Both must give the same types."""
    first = next_number()
    like = if_true()
    node = op("If", condition, then_branch=Body.of(first, [], like), else_branch=_body(if_false))
    return _results(node, like)


@rule("while", holds_jaxprs=True)
def _while(eqn: JaxprEqn, *operands: Tensor) -> list[Tensor]:
    p = eqn.params
    first, end = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]

    def test(carry: Sequence[Tensor]) -> Tensor:
        return translate(p["cond_jaxpr"], [*operands[:first], *carry])[0]

    def goes_on(carry: Sequence[Tensor]) -> Tensor:
        return trace(jnp.any, test(carry))

    def step(_: Tensor, __: Tensor, *carry: Tensor) -> list[Tensor]:
        after = translate(p["body_jaxpr"], [*operands[first:end], *carry])
        # Under `vmap`, each example has its own condition.
        if (is_running := test(carry)).ndim:
            after = [trace(where_running, is_running, *pair) for pair in zip(after, carry)]
        return [goes_on(after), *after]

    start, forever = operands[end:], np.array(np.iinfo(np.int64).max)
    starts = goes_on(start)
    body = _body(step, _STEP, _TRUE, *start)
    return _results(op("Loop", forever, starts, *start, body=body), start)


@rule("scan", holds_jaxprs=True)
def _scan(eqn: JaxprEqn, *operands: Tensor) -> Sequence[Tensor]:
    consts, carried = scan_counts(eqn)
    length, reverse = eqn.params["length"], eqn.params["reverse"]
    start, xs = operands[consts : consts + carried], operands[consts + carried :]

    def step(i: Tensor, go_on: Tensor, *carry: Tensor) -> list[Tensor]:
        at = op("Sub", scalar(length - 1), i) if reverse else i
        sliced = [Tensor(op("Gather", x, at), x.shape[1:], x.dtype) for x in xs]
        return [go_on, *translate(eqn.params["jaxpr"], [*operands[:consts], *carry, *sliced])]

    if length == 0:
        empty = [np.zeros(y.shape, y.dtype) for y in map(type_of, eqn.outvars[carried:])]
        return [*start, *map(Tensor.of, empty)]
    body = _body(step, _STEP, _TRUE, *start)
    picks_weights = any(node.picks_weights for node in reached(body.outputs, body.first))
    if is_symbolic(length) or not picks_weights:
        loop = op("Loop", scalar(length), _TRUE, *start, body=body)
        made = _results(loop, [type_of(var) for var in eqn.outvars])
        ys = made[carried:]
        return made[:carried] + (trace(lambda ys: [y[::-1] for y in ys], ys) if reverse else ys)

    # Integer kernels need constant weights and scales, so a stack of layers is unrolled.
    carry, by_result = unroll(eqn, operands, translate, _index)
    return [*carry, *(trace(jnp.stack, ys) for ys in by_result)]


def _index(x: Tensor, i: int) -> Tensor:
    return trace(lambda x: lax.index_in_dim(x, i, keepdims=False), x)


def _body(fn: Callable[..., Sequence[Tensor]], *like: Any) -> Body:
    first = next_number()
    inputs = [Tensor.input(x.shape, x.dtype) for x in like]
    return Body.of(first, inputs, fn(*inputs))


def _results(node: Node, types: Sequence[Tensor | ShapedArray]) -> list[Tensor]:
    return [Tensor(y, like.shape, like.dtype) for y, like in zip(results(node, len(types)), types)]
