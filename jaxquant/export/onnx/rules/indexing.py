"""Reading and writing at positions that are known only when running.

The operand's indexed axes are flattened into rows, so that one gather or scatter does any case.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant.export.onnx.graph import Node, Tensor, cast, op, reshape, transpose
from jaxquant.export.onnx.rules.casts import in_carrier, widened
from jaxquant.export.onnx.rules.reductions import extreme
from jaxquant.export.onnx.translate import Unsupported, result_type, rule, trace

SCATTERS = {
    "scatter": "none",
    "scatter-add": "add",
    "scatter-max": "max",
    "scatter-min": "min",
    "scatter-mul": "mul",
}


class _Windows:
    """A gather's windows, as the rows `[*batch, *indexed axes]` of its flattened operand."""

    def __init__(
        self,
        shape: Sequence[int],
        numbers: lax.GatherDimensionNumbers,
        sizes: Sequence[int],
        rank: int,
    ) -> None:
        """`shape` is the operand's, `sizes` are a window's, and `rank` is the result's."""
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

    def flatten(self, x: Tensor) -> Node:
        return reshape(transpose(x, self.order), self.flat_shape)

    def rows(self, indices: Array) -> tuple[Array, Array]:
        """The rows, clamped, and whether the window that each belongs to was in bounds."""
        indices = _signed(indices)
        batch, count = indices.shape[:-1], len(self.indexed)
        starts = dict(zip(self.numbers.start_index_map, jnp.unstack(indices, axis=-1)))
        pairs = zip(self.numbers.operand_batching_dims, self.numbers.start_indices_batching_dims)
        starts |= {axis: lax.broadcasted_iota(indices.dtype, batch, dim) for axis, dim in pairs}
        rows, is_inside = jnp.zeros(batch, indices.dtype), jnp.ones(batch, bool)
        for i, axis in enumerate(self.indexed):
            start = starts[axis] if axis in starts else jnp.zeros(batch, indices.dtype)
            start = start.reshape(*batch, *[1] * count)
            at = jnp.clip(start, 0, self.shape[axis] - self.sizes[axis])
            is_inside = is_inside & (at == start) if i else at == start
            if self.sizes[axis] != 1:
                at += jnp.arange(self.sizes[axis]).reshape(-1, *[1] * (count - 1 - i))
            rows = rows * self.shape[axis] + at if i else at
        return rows, is_inside


def _signed(indices: Array) -> Array:
    """As int32 or int64. An unsigned index that is too large for those stays past the end."""
    dtype = jnp.int64 if indices.dtype.itemsize == 8 else jnp.int32
    if indices.dtype in (np.uint32, np.uint64):
        indices = jnp.minimum(indices, jnp.iinfo(dtype).max)
    return indices.astype(dtype)


@rule("gather")
def _gather(eqn: JaxprEqn, x: Tensor, indices: Tensor) -> Node:
    p, result = eqn.params, result_type(eqn)
    windows = _Windows(x.shape, p["dimension_numbers"], p["slice_sizes"], result.ndim)
    rows, is_inside = trace(windows.rows, indices)
    found = op("Gather", windows.flatten(x), rows)
    if p["mode"] == lax.GatherScatterMode.FILL_OR_DROP:

        def fill(found: Array, is_inside: Array) -> Array:
            is_inside = lax.expand_dims(is_inside, range(is_inside.ndim, found.ndim))
            return jnp.where(is_inside, found, np.array(p["fill_value"], found.dtype))

        shape = rows.shape + windows.flat_shape[1:]
        found = trace(fill, Tensor(found, shape, x.dtype), is_inside).node
    found = reshape(found, [result.shape[i] for i in windows.result_order])
    return transpose(found, np.argsort(windows.result_order))


@rule(*SCATTERS)
@in_carrier
def _scatter(eqn: JaxprEqn, x: Tensor, indices: Tensor, updates: Tensor) -> Node:
    name, numbers = eqn.primitive.name, eqn.params["dimension_numbers"]
    function = eqn.params["update_jaxpr"]
    if name == "scatter" and function is not None and function.eqns:
        raise Unsupported("a function to apply")
    if not updates.size:
        return x.node
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    widths = (updates.shape[dim] for dim in numbers.update_window_dims)
    sizes = [1 if axis in dropped else next(widths) for axis in range(x.ndim)]
    windows = _Windows(x.shape, lax.GatherDimensionNumbers(*numbers), sizes, updates.ndim)
    rows, is_inside = trace(windows.rows, indices)
    flat, (count, *rest) = windows.flatten(x), windows.flat_shape
    drops = eqn.params["mode"] != lax.GatherScatterMode.CLIP
    if drops:  # Windows that are out of bounds go to a spare row.
        rows = trace(lambda rows, ok: jnp.where(ok, rows, count), rows, is_inside)
        flat = op("Concat", flat, op("Slice", flat, [0], [1]), axis=0)
    new_shape = (rows.size, *rest)
    new = Tensor(reshape(transpose(updates, windows.result_order), new_shape), new_shape, x.dtype)

    # Windows of different examples never meet. Clipping may bring unique ones together.
    examples = math.prod(indices.shape[i] for i in numbers.scatter_indices_batching_dims)
    is_lone = math.prod(indices.shape[:-1]) == examples
    may_repeat = not (is_lone or (eqn.params["unique_indices"] and drops))
    old = Tensor(flat, (count + drops, *rest), x.dtype)
    flat = _write_rows(SCATTERS[name], old, trace(jnp.ravel, rows), new, may_repeat)
    flat = op("Slice", flat, [0], [count]) if drops else flat
    return transpose(reshape(flat, [x.shape[i] for i in windows.order]), np.argsort(windows.order))


def _write_rows(reduction: str, old: Tensor, rows: Tensor, new: Tensor, may_repeat: bool) -> Node:
    """ONNX Runtime shares a ScatterND's rows among threads, which race where rows repeat."""

    def write(reduction: str, old: Tensor, new: Tensor) -> Node:
        if may_repeat and reduction != "none":
            places = trace(lambda rows: lax.broadcast_in_dim(rows, new.shape, (0,)), rows)
            return op("ScatterElements", old, places, new, reduction=reduction)
        places = cast(reshape(rows, (rows.size, 1)), np.int64)
        return op("ScatterND", old, places, new, reduction=reduction)

    def last_of_each_row(rows: Array, new: Array) -> Array:
        last = jnp.zeros(old.shape[0], jnp.int32).at[rows].max(lax.iota(jnp.int32, rows.size))
        return new.take(last[rows], axis=0, mode="clip")

    if reduction == "none":  # Threads may race to write the same values.
        return write(reduction, old, trace(last_of_each_row, rows, new) if may_repeat else new)
    if old.dtype == bool:
        return widened(partial(write, reduction), old.dtype, old, new)
    if reduction in ("max", "min"):
        return extreme(
            reduction.capitalize(), partial(write, reduction), partial(write, "add"), old, new
        )
    return write(reduction, old, new)


@rule("dynamic_slice")
def _dynamic_slice(eqn: JaxprEqn, x: Tensor, *starts: Tensor) -> Node:
    def clamped(starts: list[Array]) -> Array:
        last = [jnp.asarray(n - size) for n, size in zip(x.shape, sizes)]
        return _signed(jnp.stack(starts)).clip(0, jnp.stack(last))

    if not starts:
        return x.node
    sizes = eqn.params["slice_sizes"]
    first = cast(trace(clamped, starts), np.int64)
    return op("Slice", x, first, op("Add", first, sizes))


@rule("dynamic_update_slice")
def _dynamic_update(eqn: JaxprEqn, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    axes = tuple(i for i in range(x.ndim) if update.shape[i] != x.shape[i])
    numbers = lax.ScatterDimensionNumbers(tuple(range(x.ndim)), (), axes)

    def write(x: Array, update: Array, starts: list[Array]) -> Array:
        return lax.scatter(x, jnp.stack(starts), update, numbers, mode="clip")

    return trace(write, x, update, [starts[i] for i in axes]) if axes else update
