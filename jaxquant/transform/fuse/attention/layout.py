"""Reads two products and the equations around them as an `AttentionLayout`."""

import itertools
import math
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from jaxquant._compat import type_of
from jaxquant.kernels.attention import AttentionLayout, Strided
from jaxquant.transform.fuse.attention.softmax import Softmax
from jaxquant.transform.fuse.attention.strides import (
    Makers,
    Origin,
    Strides,
    as_one_axis,
    find_origin,
    moved,
)
from jaxquant.transform.fuse.capture import is_float
from jaxquant.transform.scope import is_simple_array
from jaxquant.transform.sites.matmul import dims_by_role
from jaxquant.transform.views import Axis, Dim, Piece, Unfollowable


def is_product(eqn: JaxprEqn) -> bool:
    """Whether it is a matmul, and not an `einsum` that sums nothing."""
    return eqn.primitive.name == "dot_general" and bool(dims_by_role(eqn, 0)[1])


def find_layout(eqns: Sequence[JaxprEqn], makers: Makers) -> tuple[AttentionLayout, list[Origin]]:
    """The layout of equations with no calls among them, and the origin of each of its sources.

    Raises:
        Unfollowable: If they are not attention, or its operands do not lie at even strides.
    """
    products = list(filter(is_product, eqns))
    ends = [atom for eqn in products for atom in (*eqn.invars, *eqn.outvars)]
    if len(products) != 2 or not all(is_float(x) and is_simple_array(x) for x in ends):
        raise Unfollowable
    first, second = products
    pair = [find_origin(atom, makers, takes_factors=True) for atom in first.invars]
    softmax = Softmax(first.outvars[0], [*pair[0].factors, *pair[1].factors], makers)
    for eqn in eqns:
        if eqn is not second and any(map(softmax.seen, eqn.invars)):
            softmax.take(eqn)
    side = int(softmax.seen(second.invars[1]) is not None)
    weights, keys = softmax.seen(second.invars[side]), softmax.keys
    if not (weights and keys) or softmax.seen(second.invars[1 - side]):
        raise Unfollowable
    programs, size = softmax.programs(weights), type_of(first.outvars[0]).size

    # The queries are the operand that does not change along the softmax's axis.
    sources = [(origin, _of_first_product(first, i, origin.piece)) for i, origin in enumerate(pair)]
    sources.sort(key=lambda source: source[1].at(keys.stride) != 0)
    values = find_origin(second.invars[1 - side], makers)
    moves = eqns[eqns.index(second) + 1 :]
    of_values, of_result = _of_second_product(
        second, side, weights.piece, values.piece, keys, size, moves
    )
    sources += [(values, of_values), *softmax.terms]

    rows, (result, *places) = _common_axes([of_result, *(each for _, each in sources)], keys, size)
    depth = math.prod(type_of(first.invars[0]).shape[dim] for dim in dims_by_role(first, 0)[1])
    width = type_of(second.outvars[0]).size * len(keys) // size
    if places[0].key:
        raise Unfollowable
    for (origin, _), place, features in zip(sources, places, (depth, depth, width)):
        _check_scales(origin, place, features)
    layout = AttentionLayout(
        rows, len(keys), depth, width, tuple(places), result, *programs, softmax.is_safe
    )
    return layout, [origin for origin, _ in sources]


def _features(shape: Sequence[int], place: int) -> list[Dim]:
    """The dimensions of this shape, as the one axis of features."""
    sizes = Piece.whole(0, tuple(shape)).dims
    return [tuple(Axis(a.stride * place, a.extent, a.positions) for a in dim) for dim in sizes]


def _of_first_product(eqn: JaxprEqn, side: int, piece: Piece) -> Strides:
    scores, (stack, contract, free) = type_of(eqn.outvars[0]), dims_by_role(eqn, side)
    own, others = [piece.dims[dim] for dim in free], [()] * (scores.ndim - len(stack) - len(free))
    dims = [piece.dims[dim] for dim in stack] + (others + own if side else own + others)
    features = _features([piece.shape[dim] for dim in contract], scores.size)
    places = *Piece.whole(0, scores.shape).dims, *features
    return Strides.of(places, dims + [piece.dims[dim] for dim in contract], piece)


def _of_second_product(
    eqn: JaxprEqn,
    side: int,
    weights: Piece,
    values: Piece,
    keys: Axis,
    size: int,
    moves: Sequence[JaxprEqn],
) -> list[Strides]:
    """The strides of the values, and of the result after some `moves`."""
    stack, summed, rows = ([weights.dims[d] for d in dims] for dims in dims_by_role(eqn, side))
    own_stack, own_summed, features = dims_by_role(eqn, 1 - side)
    if as_one_axis(summed) != keys:
        raise Unfollowable
    outputs = _features([values.shape[dim] for dim in features], size)
    own = [values.dims[dim] for dim in (*own_stack, *own_summed, *features)] + [()] * len(rows)
    result = Piece(0, (*stack, *(outputs + rows if side else rows + outputs)))
    for later in moves:
        result = moved(later, result)
    whole = Piece.whole(0, result.shape)
    return [
        Strides.of([*stack, *summed, *outputs, *rows], own, values),
        Strides.of([*result.dims, (keys,)], [*whole.dims, ()], whole),
    ]


def _common_axes(
    operands: Sequence[Strides], keys: Axis, size: int
) -> tuple[tuple[int, ...], list[Strided]]:
    """Cuts the rows into axes along which every operand has an even stride."""
    first, end = keys.stride, keys.stride * len(keys)
    places = sorted(
        {1, first, end, size, *(p for each in operands for p in each.by_place if p < size)}
    )
    if any(outer % inner for inner, outer in itertools.pairwise(places)):
        raise Unfollowable
    rows = {p: outer // p for p, outer in itertools.pairwise(places) if not first <= p < end}

    def strided(each: Strides) -> Strided:
        feature = each.along(size) if size in each.by_place else 0
        return Strided(each.start, tuple(map(each.at, rows)), each.along(first, end), feature)

    return tuple(rows.values()), [*map(strided, operands)]


def _check_scales(origin: Origin, place: Strided, features: int) -> None:
    """A query, key or value of int8 codes must have one scale."""
    if origin.scale is not None:
        scaled = type_of(origin.array).shape[-1]
        last = place.start % scaled + (features - 1) * place.feature
        if not 0 <= last < scaled or any(stride % scaled for stride in (place.key, *place.rows)):
            raise Unfollowable
