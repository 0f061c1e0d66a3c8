"""One rule for each primitive that moves a weight's elements without changing them."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxquant._compat import type_of
from jaxquant.transform.views import Piece, Unfollowable, View, join, with_size

Views = Sequence[View | None]


def follow(eqn: JaxprEqn, views: Views, key: Hashable) -> Views:
    """The views of an equation's results. A dynamic index into dimension `d` is kept as `(key, d)`.

    Raises:
        Unfollowable: If the equation computes with a weight, or moves it in an unknown way.
    """
    name, results = eqn.primitive.name, [var.aval for var in eqn.outvars]
    if name in UNCHANGED:
        return views
    if not all(getattr(aval, "size", 0) for aval in results):
        raise Unfollowable
    if name in ("concatenate", "stack") and None not in views:
        return [_join(eqn, [view for view in views if view is not None])]
    if name in _RULES and views[0] is not None:
        result = _RULES[name](views[0], results[0], key=key, **eqn.params)
        return result if eqn.primitive.multiple_results else [result]
    raise Unfollowable


def _join(eqn: JaxprEqn, parts: list[View]) -> View:
    if eqn.primitive.name == "concatenate":
        return join(parts, eqn.params["dimension"])
    dim = eqn.params["axis"]
    return join(
        [part.reshape(with_size(type_of(eqn.outvars[0]).shape, dim, 1)) for part in parts], dim
    )


def _cast(view: View, result: Any, **_: Any) -> View:
    if not jnp.issubdtype(result.dtype, jnp.floating):
        raise Unfollowable
    return view


def _transpose(view: View, result: Any, permutation: Sequence[int], **_: Any) -> View:
    return view.transpose(permutation)


def _reshape(view: View, result: Any, dimensions: Sequence[int] | None, **_: Any) -> View:
    return (view if dimensions is None else view.transpose(dimensions)).reshape(result.shape)


def _squeeze(view: View, result: Any, **_: Any) -> View:
    return view.reshape(result.shape)


def _broadcast(view: View, result: Any, broadcast_dimensions: Sequence[int], **_: Any) -> View:
    sizes = dict(zip(broadcast_dimensions, view.shape))
    view = view.transpose(sorted(range(len(sizes)), key=lambda dim: broadcast_dimensions[dim]))
    view = view.reshape(tuple(sizes.get(dim, 1) for dim in range(result.ndim)))
    for dim, size in enumerate(result.shape):
        view = view if view.shape[dim] == size else view.stretch(dim, size)
    return view


def _slice(
    view: View, result: Any, start_indices: Any, limit_indices: Any, strides: Any, **_: Any
) -> View:
    for dim, bounds in enumerate(zip(start_indices, limit_indices, strides or itertools.repeat(1))):
        view = view.select(dim, range(*bounds))
    return view


def _reverse(view: View, result: Any, dimensions: Sequence[int], **_: Any) -> View:
    for dim in dimensions:
        view = view.select(dim, range(view.shape[dim])[::-1])
    return view


def _split(view: View, result: Any, sizes: Sequence[int], axis: int, **_: Any) -> list[View]:
    ends = itertools.accumulate(sizes)
    return [view.select(axis, range(end - size, end)) for size, end in zip(sizes, ends)]


def _unstack(view: View, result: Any, axis: int, **_: Any) -> list[View]:
    return [v.reshape(result.shape) for v in _split(view, result, [1] * view.shape[axis], axis)]


def _dynamic_slice(view: View, result: Any, key: Hashable, slice_sizes: Any, **_: Any) -> View:
    for dim, size in enumerate(slice_sizes):
        if size != view.shape[dim]:
            view = view.pick(dim, (key, dim)) if size == 1 else view.resize(dim, size)
    return view


def _gather(
    view: View, result: Any, key: Hashable, dimension_numbers: Any, slice_sizes: Any, **params: Any
) -> View:
    """Follows a choice of whole matrices, such as experts."""
    if not isinstance(view, Piece):
        raise Unfollowable
    offsets = dimension_numbers.offset_dims
    choices = [dim for dim in range(result.ndim) if dim not in offsets]
    # A kernel can stand for a missing matrix only with NaN.
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    piece = view.blur() if fills and not math.isnan(params["fill_value"]) else view
    for dim, size in enumerate(slice_sizes):
        piece = piece if size in (1, view.shape[dim]) else piece.resize(dim, size)
    chosen = [dim for dim, size in enumerate(slice_sizes) if size == 1]
    piece = piece.gather(chosen, key, tuple(result.shape[dim] for dim in choices))
    order = [*choices, *offsets]
    piece = piece.reshape(tuple(result.shape[dim] for dim in order))
    return piece.transpose([order.index(dim) for dim in range(result.ndim)])


def _all_gather(view: View, result: Any, all_gather_dimension: int, tiled: bool, **_: Any) -> View:
    if not tiled:
        raise Unfollowable
    return view.resize(all_gather_dimension, result.shape[all_gather_dimension])


UNCHANGED = {
    "copy",
    "device_put",
    "layout_constraint",
    "name",
    "optimization_barrier",
    "pvary",
    "reshard",
    "sharding_constraint",
    "stop_gradient",
}

_RULES: dict[str, Callable[..., Any]] = {
    "all_gather": _all_gather,
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _cast,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "unstack": _unstack,
}
