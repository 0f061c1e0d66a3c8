"""Primitives that combine or order the elements along axes."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxquant.onnx.graph import Node, Value, cast, op, results
from jaxquant.onnx.rules.elementwise import widened
from jaxquant.onnx.translate import Unsupported, result_type, rule, trace

REDUCTIONS = {
    "reduce_and": "ReduceMin",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax",
    "reduce_prod": "ReduceProd",
    "reduce_sum": "ReduceSum",
}

RUNNING: dict[str, Any] = {
    "cumlogsumexp": jnp.logaddexp,
    "cummax": lax.max,
    "cummin": lax.min,
    "cumprod": lax.mul,
}


@rule(*REDUCTIONS)
def _reduce(eqn: JaxprEqn, x: Value) -> Node:
    name, axes = eqn.primitive.name, eqn.params["axes"]
    if name in ("reduce_and", "reduce_or") and x.dtype != bool:
        raise Unsupported("integers")
    if not axes:  # ONNX would reduce them all.
        return x.node
    return widened(lambda x: op(REDUCTIONS[name], x, axes, keepdims=0), x.dtype, x)


@rule("argmax", "argmin")
def _extreme_position(eqn: JaxprEqn, x: Value) -> Node:
    name = "ArgMax" if eqn.primitive.name == "argmax" else "ArgMin"
    find = partial(op, name, axis=int(eqn.params["axes"][0]), keepdims=0)
    return cast(widened(find, np.int64, x), result_type(eqn).dtype)


@rule("cumsum")
def _running_sum(eqn: JaxprEqn, x: Value) -> Node:
    axis, reverse = np.int64(eqn.params["axis"]), int(eqn.params["reverse"])
    return widened(lambda x: op("CumSum", x, axis, reverse=reverse), x.dtype, x)


@rule(*RUNNING)
def _running(eqn: JaxprEqn, x: Value) -> Value:
    return trace(partial(lax.associative_scan, RUNNING[eqn.primitive.name], **eqn.params), x)


@rule("top_k")
def _top(eqn: JaxprEqn, x: Value) -> list[Node]:
    values, positions = results(op("TopK", x, [eqn.params["k"]], axis=eqn.params["axis"]), 2)
    return [values, cast(positions, jnp.int32)]


@rule("sort")
def _sort(eqn: JaxprEqn, key: Value, *others: Value) -> list[Node]:
    """TopK puts the lower position first in a tie, so it is stable."""
    if eqn.params["num_keys"] > 1:
        raise Unsupported("several keys")
    axis = eqn.params["dimension"]
    keys, order = results(op("TopK", key, [key.shape[axis]], axis=axis, largest=0), 2)
    return [keys, *(op("GatherElements", x, order, axis=axis) for x in others)]
