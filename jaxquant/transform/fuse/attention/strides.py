"""Where attention's operands lie in the arrays that they only rearrange.

An axis of the scores is known by its *place*: its stride in the first product's result. The
features of a query, key or value are one more axis, whose place is that result's size.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxquant._compat import type_of
from jaxquant.transform.follow import follow
from jaxquant.transform.fuse.capture import is_float
from jaxquant.transform.scope import Atom, is_simple_array
from jaxquant.transform.views import Axis, Dim, Piece, Unfollowable

MOVES = ("broadcast_in_dim", "copy", "reshape", "slice", "squeeze", "transpose")
CAST = "convert_element_type"

Makers = Mapping[Var, JaxprEqn]


class Origin(NamedTuple):
    """An array of which a value only holds some elements.

    Attributes:
        scale: If the array holds a `KVCache`'s codes, their scales.
        factors: The scalars that the value is multiplied or divided by on its way.
    """

    array: Atom
    piece: Piece
    scale: Atom | None = None
    factors: tuple[tuple[str, Atom], ...] = ()


class Strides(NamedTuple):
    """An operand's first position, and its stride at each place where that changes."""

    start: int
    by_place: dict[int, int]

    @classmethod
    def of(cls, scores: Sequence[Dim], operand: Sequence[Dim], piece: Piece) -> "Strides":
        """Given the same dimensions of the scores and of an operand's `piece`, which broadcasts."""
        by_place = {}
        for own, other in zip(scores, operand, strict=True):
            places, strides = _steps(own), _steps(other) or [(math.prod(map(len, own)), 0)]
            while places:
                (size, place), (other_size, stride) = places.pop(), strides.pop()
                shared = min(size, other_size)
                if size % shared or other_size % shared:
                    raise Unfollowable
                by_place[place] = stride
                places += [(size // shared, place * shared)] * (size > shared)
                strides += [(other_size // shared, stride * shared)] * (other_size > shared)
        axes = (axis for dim in (*piece.dims, piece.fixed) for axis in dim)
        return cls(sum(axis.stride * axis.positions[0] for axis in axes), by_place)

    def at(self, place: int) -> int:
        below = max((each for each in self.by_place if each <= place), default=place)
        return self.by_place.get(below, 0) * (place // below)

    def along(self, first: int, end: float = math.inf) -> int:
        """The stride of the axis between two places, which must be even."""
        stride, inside = self.at(first), (p for p in self.by_place if first < p < end)
        if any(self.at(place) * first != stride * place for place in inside):
            raise Unfollowable
        return stride


def as_one_axis(dims: Sequence[Dim]) -> Axis:
    """Some dimensions of the scores, if they run over neighbouring places in order."""
    steps = _steps([axis for dim in dims for axis in dim])
    if not steps or any(outer != n * inner for (_, outer), (n, inner) in pairwise(steps)):
        raise Unfollowable
    size = math.prod(n for n, _ in steps)
    return Axis(steps[-1][1], size, range(size))


def find_origin(atom: Atom, makers: Makers, takes_factors: bool = False) -> Origin:
    """Follows a value back through the equations that move its elements, or widen them."""
    eqn, whole = _maker(atom, makers), Piece.whole(0, type_of(atom).shape)
    if cache := _codes_and_scale(atom, makers):
        return Origin(cache[0], whole, cache[1])
    if eqn is None or not all(map(is_simple_array, eqn.invars)):
        return Origin(atom, whole)
    name, inputs = eqn.primitive.name, eqn.invars
    if name in ("mul", "div") and takes_factors:
        x, factor = inputs[::-1] if name == "mul" and type_of(inputs[0]).size == 1 else inputs
        if type_of(factor).size == 1 and type_of(x).shape == type_of(atom).shape:
            origin = find_origin(x, makers, takes_factors)
            return origin._replace(factors=(*origin.factors, (name, factor)))
    if name == CAST and isinstance(inputs[0], Literal):
        cast = np.asarray(inputs[0].val).astype(type_of(atom).dtype)
        return Origin(Literal(cast, type_of(atom)), whole)
    is_widened = name == CAST and is_float(inputs[0]) and type_of(atom).dtype == jnp.float32
    if name in MOVES or is_widened:
        origin = find_origin(inputs[0], makers, takes_factors)
        try:
            return origin._replace(piece=moved(eqn, origin.piece))
        except Unfollowable:
            pass
    return Origin(atom, whole)


def moved(eqn: JaxprEqn, piece: Piece) -> Piece:
    (result,) = follow(eqn, [piece], None)
    assert isinstance(result, Piece)
    return result


def _steps(axes: Sequence[Axis]) -> list[tuple[int, int]]:
    return [(len(axis), axis.stride * axis.positions.step) for axis in axes if len(axis) > 1]


def _codes_and_scale(atom: Atom, makers: Makers) -> tuple[Atom, Atom] | None:
    """Matches `KVCache.read`: int8 codes as float32, times a scale for each vector, then a cast."""
    product = _maker(atom, makers)
    if product and product.primitive.name == CAST and is_float(atom):
        product = _maker(product.invars[0], makers)
    if not product or product.primitive.name != "mul":
        return None
    cast, scale = _maker(product.invars[0], makers), product.invars[1]
    if not cast or cast.primitive.name != CAST:
        return None
    codes, shape = type_of(cast.invars[0]), type_of(atom).shape
    found = codes.dtype, codes.shape, type_of(scale).dtype, type_of(scale).shape
    is_cache = found == (jnp.int8, shape, jnp.float32, (*shape[:-1], 1))
    return (cast.invars[0], scale) if is_cache else None


def _maker(atom: Atom, makers: Makers) -> JaxprEqn | None:
    return None if isinstance(atom, Literal) else makers.get(atom)
