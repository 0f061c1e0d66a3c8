"""One rule for each primitive that moves a weight's elements without changing them."""

import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxquant._compat import type_of
from jaxquant.transform.views import Piece, Shape, Unfollowable, View, Views, join, with_size


def follow(eqn: JaxprEqn, views: Views, key: Hashable) -> Views:
    """The views of an equation's results. A dynamic index into dimension `d` is kept as `(key, d)`.

    Raises:
        Unfollowable: If the equation computes with a weight, or moves it in an unknown way.
    """
    name, results = eqn.primitive.name, [type_of(var) for var in eqn.outvars]
    if name in UNCHANGED:
        return views
    if not all(getattr(aval, "size", 0) for aval in results):
        raise Unfollowable
    if name in ("concatenate", "stack") and None not in views:
        return [_join(eqn, [view for view in views if view is not None])]
    if name in _RULES and views[0] is not None:
        result = _RULES[name](views[0], out=results[0], key=key, **eqn.params)
        return result if eqn.primitive.multiple_results else [result]
    raise Unfollowable


def _join(eqn: JaxprEqn, parts: list[View]) -> View:
    if eqn.primitive.name == "concatenate":
        return join(parts, eqn.params["dimension"])
    dim, shape = eqn.params["axis"], type_of(eqn.outvars[0]).shape
    return join([part.reshape(with_size(shape, dim, 1)) for part in parts], dim)


def _cast(view: View, out: ShapedArray, **_: object) -> View:
    if not jnp.issubdtype(out.dtype, jnp.floating):
        raise Unfollowable
    return view


def _transpose(view: View, permutation: Shape, **_: object) -> View:
    return view.transpose(permutation)


def _reshape(view: View, out: ShapedArray, dimensions: Shape | None, **_: object) -> View:
    return (view if dimensions is None else view.transpose(dimensions)).reshape(out.shape)


def _squeeze(view: View, out: ShapedArray, **_: object) -> View:
    return view.reshape(out.shape)


def _broadcast(view: View, out: ShapedArray, broadcast_dimensions: Shape, **_: object) -> View:
    sizes = dict(zip(broadcast_dimensions, view.shape))
    view = view.transpose(sorted(range(len(sizes)), key=lambda dim: broadcast_dimensions[dim]))
    view = view.reshape(tuple(sizes.get(dim, 1) for dim in range(out.ndim)))
    for dim, size in enumerate(out.shape):
        view = view if view.shape[dim] == size else view.stretch(dim, size)
    return view


def _slice(view: View, strides: Shape | None, **params: Shape) -> View:
    bounds = zip(params["start_indices"], params["limit_indices"], strides or itertools.repeat(1))
    for dim, (start, stop, step) in enumerate(bounds):
        view = view.select(dim, range(start, stop, step))
    return view


def _reverse(view: View, dimensions: Shape, **_: object) -> View:
    for dim in dimensions:
        view = view.select(dim, range(view.shape[dim])[::-1])
    return view


def _split(view: View, sizes: Shape, axis: int, **_: object) -> list[View]:
    ends = itertools.accumulate(sizes)
    return [view.select(axis, range(end - size, end)) for size, end in zip(sizes, ends)]


def _unstack(view: View, out: ShapedArray, axis: int, **_: object) -> list[View]:
    return [v.reshape(out.shape) for v in _split(view, (1,) * view.shape[axis], axis)]


def _dynamic_slice(view: View, key: Hashable, slice_sizes: Shape, **_: object) -> View:
    for dim, size in enumerate(slice_sizes):
        if size != view.shape[dim]:
            view = view.pick(dim, (key, dim)) if size == 1 else view.resize(dim, size)
    return view


def _gather(view: View, out: ShapedArray, key: Hashable, slice_sizes: Shape, **params: Any) -> View:
    """Follows a choice of whole matrices, such as experts."""
    if not isinstance(view, Piece):
        raise Unfollowable
    offsets = params["dimension_numbers"].offset_dims
    choices = [dim for dim in range(out.ndim) if dim not in offsets]
    # For an index out of bounds a kernel gives NaN, so any other fill value needs the floats.
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    piece = view.blur() if fills and not math.isnan(params["fill_value"]) else view
    for dim, size in enumerate(slice_sizes):
        piece = piece if size in (1, view.shape[dim]) else piece.resize(dim, size)
    chosen = [dim for dim, size in enumerate(slice_sizes) if size == 1]
    piece = piece.gather(chosen, key, tuple(out.shape[dim] for dim in choices))
    order = [*choices, *offsets]
    piece = piece.reshape(tuple(out.shape[dim] for dim in order))
    return piece.transpose([order.index(dim) for dim in range(out.ndim)])


def _all_gather(view: View, out: ShapedArray, tiled: bool, **params: int) -> View:
    if not tiled:
        raise Unfollowable
    dim = params["all_gather_dimension"]
    return view.resize(dim, out.shape[dim])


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
