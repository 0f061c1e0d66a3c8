"""Primitives that find the order of elements. All put the lower position first in a tie."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant.export.onnx.graph import Node, Tensor, carrier, cast, is_float, op, results
from jaxquant.export.onnx.rules.casts import converted, ranked
from jaxquant.export.onnx.rules.control import either
from jaxquant.export.onnx.translate import result_type, rule, trace

POSITIONS = np.dtype(np.int64)


@rule("argmax", "argmin")
def _extreme_position(eqn: JaxprEqn, x: Tensor) -> Node:
    name = "ArgMax" if eqn.primitive.name == "argmax" else "ArgMin"
    (axis,), result = eqn.params["axes"], result_type(eqn)
    found = Tensor(op(name, ranked(x), axis=int(axis), keepdims=0), result.shape, POSITIONS)
    found = converted(found, result.dtype)

    def nan_first(x: Array, found: Array) -> Array:
        return jnp.where((x != x).any(axis), lax.argmax(x != x, axis, found.dtype), found)

    return (trace(nan_first, x, found) if is_float(x.dtype) else found).node


@rule("top_k")
def _top(eqn: JaxprEqn, x: Tensor) -> list[Node]:
    axis = eqn.params["axis"]
    key = trace(_total_order, x) if is_float(x.dtype) else ranked(x)
    _, positions = results(op("TopK", key, [eqn.params["k"]], axis=axis), 2)
    return [op("GatherElements", x, positions, axis=axis), cast(positions, np.int32)]


def _total_order(x: Array) -> Array:
    """Integers in the order of `top_k`, in which the sign of a zero or a NaN counts."""
    x = x.astype(carrier(x.dtype))
    bits = x.view(f"i{x.dtype.itemsize}")
    return bits ^ (bits < 0).astype(bits.dtype) * np.iinfo(bits.dtype).max


@rule("sort")
def _sort(eqn: JaxprEqn, *operands: Tensor) -> list[Node]:
    axis, keys = eqn.params["dimension"], operands[: eqn.params["num_keys"]]

    def nan_last(key: Array) -> list[Array]:
        return [key != key, jnp.where(key != key, 0, key)] if is_float(key.dtype) else [key]

    def despite_nan() -> list[Tensor]:
        return [_ascending([part for key in keys for part in trace(nan_last, key)], axis)]

    if floats := [key for key in keys if is_float(key.dtype)]:
        has_nan = trace(lambda xs: jnp.stack([(x != x).any() for x in xs]).any(), floats)
        (order,) = either(has_nan, despite_nan, lambda: [_ascending(keys, axis)])
    else:
        order = _ascending(keys, axis)
    return [op("GatherElements", x, order, axis=axis) for x in operands]


def _ascending(keys: Sequence[Tensor], axis: int) -> Tensor:
    """The positions that sort by the first key, then the next. TopK is stable, but not on NaN."""
    shape, order = keys[0].shape, None
    for key in map(ranked, reversed(keys)):
        so_far = op("GatherElements", key, order, axis=axis) if order else key
        _, moves = results(op("TopK", so_far, [shape[axis]], axis=axis, largest=0), 2)
        order = op("GatherElements", order, moves, axis=axis) if order else moves
    assert order
    return Tensor(order, shape, POSITIONS)
