"""Primitives that only move elements, to places that are known ahead."""

import itertools

import numpy as np
from jax import Array, lax
from jax.core import max_dim
from jax.extend.core import JaxprEqn

from jaxquant.export.onnx.graph import (
    Node,
    Tensor,
    cast,
    op,
    reshape,
    scalar,
    transpose,
)
from jaxquant.export.onnx.rules.casts import converted, widened
from jaxquant.export.onnx.translate import result_type, rule, trace
from jaxquant.transform.follow import UNCHANGED


@rule(*UNCHANGED)
def _identity(eqn: JaxprEqn, *operands: Tensor) -> Tensor | tuple[Tensor, ...]:
    return operands if eqn.primitive.multiple_results else operands[0]


@rule("reshape", "squeeze")
def _reshape(eqn: JaxprEqn, x: Tensor) -> Node:
    order = eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None
    return reshape(transpose(x, order or ()) if order else x, result_type(eqn).shape)


@rule("transpose")
def _transpose(eqn: JaxprEqn, x: Tensor) -> Node:
    return transpose(x, eqn.params["permutation"])


@rule("broadcast_in_dim")
def _broadcast(eqn: JaxprEqn, x: Tensor) -> Node:
    sizes, shape = dict(zip(eqn.params["broadcast_dimensions"], x.shape)), result_type(eqn).shape
    return _expand(x, tuple(sizes.get(axis, 1) for axis in range(len(shape))), shape)


@rule("iota")
def _iota(eqn: JaxprEqn) -> Node:
    result, axis = result_type(eqn), eqn.params["dimension"]
    count = op("Range", *map(scalar, (0, result.shape[axis], 1)))
    aligned = tuple(n if i == axis else 1 for i, n in enumerate(result.shape))
    positions = converted(Tensor(count, (result.shape[axis],), np.dtype(np.int64)), result.dtype)
    return _expand(positions, aligned, result.shape)


@rule("dim_as_value")
def _size(eqn: JaxprEqn) -> Node:
    return cast(scalar(eqn.params["dim"]), result_type(eqn).dtype)


def _expand(x: Node | Tensor, aligned: tuple[int, ...], shape: tuple[int, ...]) -> Node:
    x = reshape(x, aligned)
    return x if aligned == shape else op("Expand", x, shape)


@rule("tile")
def _tile(eqn: JaxprEqn, x: Tensor) -> Node:
    return op("Tile", x, eqn.params["reps"])


@rule("concatenate")
def _concatenate(eqn: JaxprEqn, *parts: Tensor) -> Node:
    return op("Concat", *parts, axis=eqn.params["dimension"])


@rule("stack")
def _stack(eqn: JaxprEqn, *parts: Tensor) -> Node:
    axis = eqn.params["axis"]
    return op("Concat", *(op("Unsqueeze", part, [axis]) for part in parts), axis=axis)


@rule("split")
def _split(eqn: JaxprEqn, x: Tensor) -> list[Node]:
    bounds = itertools.pairwise(itertools.accumulate(eqn.params["sizes"], initial=0))
    return [op("Slice", x, [start], [stop], [eqn.params["axis"]]) for start, stop in bounds]


@rule("unstack")
def _unstack(eqn: JaxprEqn, x: Tensor) -> list[Node]:
    return [op("Gather", x, np.int64(i), axis=eqn.params["axis"]) for i in range(len(eqn.outvars))]


@rule("slice")
def _slice(eqn: JaxprEqn, x: Tensor) -> Node:
    p = eqn.params
    spans = zip(p["start_indices"], p["limit_indices"], range(x.ndim), p["strides"] or [1] * x.ndim)
    cuts = [span for span, n in zip(spans, x.shape) if span != (0, n, span[2], 1)]
    return op("Slice", x, *zip(*cuts)) if cuts else x.node


@rule("rev")
def _reverse(eqn: JaxprEqn, x: Tensor) -> Node:
    cuts = [(-1, np.iinfo(np.int64).min, axis, -1) for axis in eqn.params["dimensions"]]
    return op("Slice", x, *zip(*cuts)) if cuts else x.node


@rule("pad")
def _pad(eqn: JaxprEqn, x: Tensor, fill: Tensor) -> Node | Tensor:
    config = eqn.params["padding_config"]

    def spread_then_pad(x: Array, fill: Array) -> Array:
        for axis, (_, _, gap) in enumerate(config):
            if gap and x.shape[axis]:
                after = [(0, gap * (i == axis + 1), 0) for i in range(x.ndim + 1)]
                x = lax.pad(lax.expand_dims(x, [axis + 1]), fill, after)
                x = lax.slice_in_dim(lax.collapse(x, axis, axis + 2), 0, -gap, axis=axis)
        return lax.pad(x, fill, [(low, high, 0) for low, high, _ in config])

    if not x.size:
        return _expand(fill, (1,) * x.ndim, result_type(eqn).shape)
    if any(gap for _, _, gap in config):
        return trace(spread_then_pad, x, fill)
    # Cutting comes last, since it may cut into the padding of the other side.
    widths = [sides[end] for end in (0, 1) for sides in config]
    added, padded = [max_dim(width, 0) for width in widths], x.node
    if any(width != 0 for width in added):
        padded = widened(lambda x, fill: op("Pad", x, added, fill), x.dtype, x, fill)
    if added == widths:
        return padded
    starts = [max_dim(-low, 0) for low, _, _ in config]
    return op("Slice", padded, starts, [a + n for a, n in zip(starts, result_type(eqn).shape)])
