"""Reading and writing at positions that are known only when running.

The operand's indexed axes are flattened into rows, so that one Gather or ScatterND does any case.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant.onnx.graph import Node, Value, cast, op, reshape, transpose
from jaxquant.onnx.translate import Unsupported, result_type, rule, trace

SCATTERS = {
    "scatter": "none",
    "scatter-add": "add",
    "scatter-max": "max",
    "scatter-min": "min",
    "scatter-mul": "mul",
}


class _Windows:
    """A gather's windows, as the rows `[*batch, *indexed axes]` of its flattened operand."""

    def __init__(self, shape: Sequence[int], numbers: Any, sizes: Sequence[int], rank: int) -> None:
        """`rank` is the result's."""
        self.shape, self.numbers, self.sizes = shape, numbers, sizes
        self.indexed = [*numbers.operand_batching_dims, *numbers.start_index_map]
        self.indexed += [i for i, n in enumerate(shape) if i not in self.indexed and sizes[i] != n]
        rest = [i for i in range(len(shape)) if i not in self.indexed]
        self.order = self.indexed + rest
        self.flat_shape = (math.prod(shape[i] for i in self.indexed), *(shape[i] for i in rest))

        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = dict(zip((i for i in range(len(shape)) if i not in dropped), numbers.offset_dims))
        # The result's axes, in the order that reading the rows gives them.
        self.result_order = [i for i in range(rank) if i not in numbers.offset_dims]
        self.result_order += [kept[i] for i in self.order if i in kept]

    def flatten(self, x: Value) -> Node:
        return reshape(transpose(x, self.order), self.flat_shape)

    def rows(self, indices: Array) -> tuple[Array, Array]:
        """The rows, clamped, and whether the window that each belongs to was in bounds."""
        indices = indices if indices.dtype == jnp.int64 else indices.astype(jnp.int32)
        batch, count = indices.shape[:-1], len(self.indexed)
        starts = dict(zip(self.numbers.start_index_map, jnp.unstack(indices, axis=-1)))
        pairs = zip(self.numbers.operand_batching_dims, self.numbers.start_indices_batching_dims)
        starts |= {axis: lax.broadcasted_iota(indices.dtype, batch, dim) for axis, dim in pairs}
        rows, is_inside = jnp.zeros((), indices.dtype), jnp.ones((), bool)
        for i, axis in enumerate(self.indexed):
            start = starts[axis] if axis in starts else jnp.zeros(batch, indices.dtype)
            start = start.reshape(*batch, *[1] * count)
            at = jnp.clip(start, 0, self.shape[axis] - self.sizes[axis])
            is_inside = is_inside & (at == start) if i else at == start
            if self.sizes[axis] > 1:
                at += jnp.arange(self.sizes[axis]).reshape(-1, *[1] * (count - 1 - i))
            rows = rows * self.shape[axis] + at if i else at
        return rows, is_inside


@rule("gather")
def _gather(eqn: JaxprEqn, x: Value, indices: Value) -> Node:
    p, result = eqn.params, result_type(eqn)
    windows = _Windows(x.shape, p["dimension_numbers"], p["slice_sizes"], result.ndim)
    if not windows.indexed:
        raise Unsupported("no indexed axis")
    rows, is_inside = trace(windows.rows, indices)
    found = op("Gather", windows.flatten(x), rows)
    if p["mode"] == lax.GatherScatterMode.FILL_OR_DROP:

        def fill(found: Array, is_inside: Array) -> Array:
            is_inside = lax.expand_dims(is_inside, range(is_inside.ndim, found.ndim))
            return jnp.where(is_inside, found, np.array(p["fill_value"], found.dtype))

        shape = rows.shape + windows.flat_shape[1:]
        found = trace(fill, Value(found, shape, x.dtype), is_inside).node
    found = reshape(found, [result.shape[i] for i in windows.result_order])
    return transpose(found, np.argsort(windows.result_order))


@rule(*SCATTERS, *(name.replace("-", "_") for name in SCATTERS))
def _scatter(eqn: JaxprEqn, x: Value, indices: Value, updates: Value) -> Node:
    name, numbers = eqn.primitive.name.replace("_", "-"), eqn.params["dimension_numbers"]
    function = eqn.params["update_jaxpr"]
    if name == "scatter" and function is not None and function.eqns:
        raise Unsupported("a function to apply")
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    widths = (updates.shape[dim] for dim in numbers.update_window_dims)
    sizes = [1 if axis in dropped else next(widths) for axis in range(x.ndim)]
    windows = _Windows(x.shape, lax.GatherDimensionNumbers(*numbers), sizes, updates.ndim)
    if not windows.indexed:
        raise Unsupported("no indexed axis")
    rows, is_inside = trace(windows.rows, indices)
    flat, (count, *rest) = windows.flatten(x), windows.flat_shape
    drops = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if drops:  # Windows that are out of bounds go to a spare row.
        rows = trace(lambda rows, ok: jnp.where(ok, rows, count), rows, is_inside)
        flat = op("Concat", flat, op("Slice", flat, [0], [1]), axis=0)
    new = reshape(transpose(updates, windows.result_order), (math.prod(rows.shape), *rest))
    places = cast(reshape(rows, (math.prod(rows.shape), 1)), np.int64)
    flat = op("ScatterND", flat, places, new, reduction=SCATTERS[name])
    flat = op("Slice", flat, [0], [count]) if drops else flat
    return transpose(reshape(flat, [x.shape[i] for i in windows.order]), np.argsort(windows.order))


@rule("dynamic_slice")
def _dynamic_slice(eqn: JaxprEqn, x: Value, *starts: Value) -> Node:
    sizes = np.array(eqn.params["slice_sizes"], np.int64)
    joined = op("Concat", *(reshape(cast(start, np.int64), [1]) for start in starts), axis=0)
    first = op("Min", op("Max", joined, np.int64(0)), x.shape - sizes)
    return op("Slice", x, first, op("Add", first, sizes))


@rule("dynamic_update_slice")
def _dynamic_update(eqn: JaxprEqn, x: Value, update: Value, *starts: Value) -> Value:
    axes = tuple(i for i in range(x.ndim) if update.shape[i] != x.shape[i])
    numbers = lax.ScatterDimensionNumbers(tuple(range(x.ndim)), (), axes)

    def write(x: Array, update: Array, starts: list[Array]) -> Array:
        return lax.scatter(x, jnp.stack(starts), update, numbers, mode="clip")

    return trace(write, x, update, [starts[i] for i in axes]) if axes else update
