"""Finds the equations that make up each attention, and runs them as one primitive."""

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from jaxquant._compat import type_of
from jaxquant.kernels.attention import ATTENTION, AttentionLayout, Source, Strided
from jaxquant.transform.control import inner_equations
from jaxquant.transform.fuse.attention.softmax import Softmax
from jaxquant.transform.fuse.attention.strides import (
    CAST,
    Makers,
    Origin,
    Strides,
    as_one_axis,
    find_origin,
    moved,
)
from jaxquant.transform.fuse.capture import is_float
from jaxquant.transform.inlining import inline, needed_for
from jaxquant.transform.paired import exact, rounded
from jaxquant.transform.programs import Subprogram
from jaxquant.transform.scope import Atom, Scope, variables
from jaxquant.transform.sites.base import evaluate
from jaxquant.transform.sites.matmul import dims_by_role
from jaxquant.transform.views import Axis, Dim, Piece, Unfollowable

PRODUCT = "dot_general"
CALLS = ("jit", "custom_jvp_call")
REARRANGING = ("reshape", "squeeze", "transpose", CAST)
MOST_EQUATIONS = 64


@dataclass
class Attention:
    """Two products of activations with a softmax between them.

    Attributes:
        positions: Those of its equations. Nothing else reads any result of theirs but `result`.
        sources: The arrays behind the queries, keys, values and terms, each with any scales.
        inner: The equations inside its calls that make a source.
        factors: What its products multiply. Of a weight in training, those read the rounded values.
    """

    positions: list[int]
    result: Var
    written: Subprogram
    layout: AttentionLayout
    sources: list[tuple[Atom, Atom | None]]
    inner: list[JaxprEqn]
    factors: set[Var]

    def run(self, held: Callable[[Atom], Any]) -> Array:
        made: dict[Any, Array] = {}

        def read(atom: Atom) -> Array:
            is_factor = not isinstance(atom, Literal) and atom in self.factors
            return rounded(held(atom)) if is_factor else exact(held(atom))

        def value(atom: Atom) -> Array:
            return made[atom] if not isinstance(atom, Literal) and atom in made else read(atom)

        for eqn in self.inner:
            made.update(zip(eqn.outvars, evaluate(eqn, [*map(value, eqn.invars)])))
        sources = [
            Source(value(array), value(scale) if scale else None) for array, scale in self.sources
        ]
        inputs, result = [*map(read, self.written.inputs)], type_of(self.result)
        return ATTENTION(
            inputs, sources, equations=self.written, layout=self.layout, result=result
        )[0]


def may_attend(eqn: JaxprEqn) -> bool:
    """Whether a call holds what attention takes."""
    names = [inner.primitive.name for inner in inner_equations(eqn)]
    return names.count(PRODUCT) > 1 and "exp" in names


def find_attentions(
    scope: Scope, avoided: Collection[Var], taken: Collection[int]
) -> Iterator[Attention]:
    """Each attention that skips no `avoided` value, and has no position that is `taken`."""
    taken = set(taken)
    makers = {
        var: eqn
        for var, eqn in scope.makers.items()
        if var not in avoided and scope.made_at[var] not in taken
    }
    for position, eqn in enumerate(scope.eqns):
        if _is_product(eqn) and position not in taken:
            with contextlib.suppress(Unfollowable):
                attention = _match(scope, _region(scope, position, avoided), makers)
                if taken.isdisjoint(attention.positions):
                    taken.update(attention.positions)
                    makers.pop(attention.result, None)
                    yield attention


def _region(scope: Scope, first: int, avoided: Collection[Var]) -> list[int]:
    """The positions of all that reads a product's result, up to and with one other product."""
    positions, waiting = set[int](), [first]
    while waiting:
        position = waiting.pop()
        if position is None or len(positions) > MOST_EQUATIONS or not _is_plain(scope, position):
            raise Unfollowable
        eqn, is_new = scope.eqns[position], position not in positions
        positions.add(position)
        if is_new and (position == first or not _is_product(eqn)):
            if any(var in avoided for var in eqn.outvars):
                raise Unfollowable
            waiting += [reader for var in eqn.outvars for reader in scope.readers[var]]  # type: ignore
    products = [at for at in sorted(positions) if _is_product(scope.eqns[at])]
    if len(products) != 2:
        raise Unfollowable
    # The kernel can write its result in the order in which the next layer wants it.
    result = scope.eqns[products[1]].outvars[0]
    while result not in avoided and (reader := scope.only_reader(result)):
        if reader.primitive.name not in REARRANGING or not is_float(reader.outvars[0]):
            break
        positions.add(scope.made_at[result := reader.outvars[0]])
    # Any later equation is dead code, since nothing reads it.
    return [*sorted(positions - {scope.made_at[result]}), scope.made_at[result]]


def _is_product(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == PRODUCT and bool(dims_by_role(eqn, 0)[1])


def _is_plain(scope: Scope, position: int) -> bool:
    eqn, types = scope.eqns[position], map(type_of, scope.eqns[position].outvars)
    is_special = any(position in each for each in (scope.sites, scope.constructs, scope.of_weights))
    return not (is_special or eqn.effects) and all(map(_is_simple_array, types))


def _is_simple_array(aval: Any) -> bool:
    is_known = all(isinstance(size, int) and size for size in getattr(aval, "shape", [None]))
    return is_known and not aval.sharding.mesh.explicit_axes


def _match(scope: Scope, positions: list[int], outer: Makers) -> Attention:
    result = scope.eqns[positions[-1]].outvars[0]
    eqns = needed_for([result], [scope.eqns[position] for position in sorted(positions)])
    flat, atoms = inline(eqns, {}, CALLS)
    flat = needed_for([atoms[result]], flat)
    makers = ChainMap({var: eqn for eqn in flat for var in eqn.outvars}, outer)  # type: ignore
    products = [eqn for eqn in flat if _is_product(eqn)]
    ends = [atom for eqn in products for atom in (*eqn.invars, *eqn.outvars)]
    if len(products) != 2 or not all(is_float(x) and _is_simple_array(type_of(x)) for x in ends):
        raise Unfollowable
    first, second = products
    pair = [find_origin(atom, makers, takes_factors=True) for atom in first.invars]
    softmax = Softmax(first.outvars[0], [*pair[0].factors, *pair[1].factors], makers)
    for eqn in flat:
        if eqn is not second and not softmax.seen.keys().isdisjoint(variables(eqn.invars)):
            softmax.take(eqn)

    side = int(not isinstance(second.invars[1], Literal) and second.invars[1] in softmax.seen)
    weights, values = softmax.seen[second.invars[side]], second.invars[1 - side]  # type: ignore
    if softmax.keys is None or values in variables(softmax.seen):
        raise Unfollowable
    programs, size = softmax.programs(weights), type_of(first.outvars[0]).size
    origins = [*pair, find_origin(values, makers)]
    strides = [_of_first_product(first, i, origins[i].piece) for i in (0, 1)]
    if strides[0].at(softmax.keys.stride):
        origins[:2], strides = pair[::-1], strides[::-1]
    strides += _of_second_product(
        second, side, weights.piece, origins[2].piece, softmax.keys, size, flat
    )
    *strides, of_result = strides
    strides += [term_strides for _, term_strides in softmax.terms]
    rows, (result_place, *places) = _common_axes([of_result, *strides], softmax.keys, size)
    depth = math.prod(type_of(first.invars[0]).shape[dim] for dim in dims_by_role(first, 0)[1])
    width = type_of(result).size * len(softmax.keys) // size
    for origin, place, features in zip(origins, places, (depth, depth, width)):
        _check_scales(origin, place, features)
    if places[0].key:
        raise Unfollowable
    sizes = rows, len(softmax.keys), depth, width
    layout = AttentionLayout(*sizes, tuple(places), result_place, *programs)
    sources = [(each.array, each.scale) for each in origins]
    sources += [(array, None) for array, _ in softmax.terms]
    inner = needed_for([atom for source in sources for atom in source if atom], flat)
    factors = set(variables([*ends, *(each.array for each in origins)]))
    return Attention(positions, result, Subprogram(eqns, [result]), layout, sources, inner, factors)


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
    flat: Sequence[JaxprEqn],
) -> list[Strides]:
    """The strides of the values, and of the result of the `flat` equations."""
    stack, summed, rows = ([weights.dims[d] for d in dims] for dims in dims_by_role(eqn, side))
    own_stack, own_summed, features = dims_by_role(eqn, 1 - side)
    if as_one_axis(summed) != keys:
        raise Unfollowable
    outputs = _features([values.shape[dim] for dim in features], size)
    own = [values.dims[dim] for dim in (*own_stack, *own_summed, *features)] + [()] * len(rows)
    result = Piece(0, (*stack, *(outputs + rows if side else rows + outputs)))
    for later in flat[flat.index(eqn) + 1 :]:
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
