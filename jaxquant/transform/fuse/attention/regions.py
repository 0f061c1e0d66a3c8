"""Finds the equations that make up each attention, and runs them as one primitive."""

import contextlib
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from jaxquant._compat import type_of
from jaxquant.kernels.attention import ATTENTION, AttentionLayout, Source
from jaxquant.transform.control import inner_equations
from jaxquant.transform.fuse.attention.layout import find_layout, is_product
from jaxquant.transform.fuse.attention.strides import (
    CAST,
    Makers,
    Origin,
)
from jaxquant.transform.fuse.capture import is_float
from jaxquant.transform.inlining import inline, needed_for
from jaxquant.transform.paired import exact, rounded
from jaxquant.transform.programs import Subprogram
from jaxquant.transform.scope import Atom, Scope, is_simple_array, variables
from jaxquant.transform.sites.base import evaluate
from jaxquant.transform.views import Unfollowable

CALLS = ("jit", "custom_jvp_call")
REARRANGING = ("reshape", "squeeze", "transpose", CAST)
MOST_EQUATIONS = 64


@dataclass
class Attention:
    """Two products of activations with a softmax between them.

    Attributes:
        positions: Those of its equations. Nothing else reads any result of theirs but `result`.
        sources: The arrays behind the queries, keys, values and terms.
        inner: The equations inside its calls that make a source.
        factors: What its products multiply. Of a weight in training, those read the rounded values.
    """

    positions: list[int]
    result: Var
    written: Subprogram
    layout: AttentionLayout
    sources: list[Origin]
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
            Source(value(x.array), value(x.scale) if x.scale else None) for x in self.sources
        ]
        inputs, result = [*map(read, self.written.inputs)], type_of(self.result)
        return ATTENTION(
            inputs, sources, equations=self.written, layout=self.layout, result=result
        )[0]


def may_attend(eqn: JaxprEqn) -> bool:
    """Whether a call holds what attention takes."""
    names = [inner.primitive.name for inner in inner_equations(eqn)]
    return names.count("dot_general") > 1 and "exp" in names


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
        if is_product(eqn) and position not in taken:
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
        if is_new and (position == first or not is_product(eqn)):
            if any(var in avoided for var in eqn.outvars):
                raise Unfollowable
            waiting += [reader for var in eqn.outvars for reader in scope.readers[var]]  # type: ignore
    products = [at for at in sorted(positions) if is_product(scope.eqns[at])]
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


def _is_plain(scope: Scope, position: int) -> bool:
    eqn = scope.eqns[position]
    is_special = any(position in each for each in (scope.sites, scope.constructs, scope.of_weights))
    return not (is_special or eqn.effects) and all(map(is_simple_array, eqn.outvars))


def _match(scope: Scope, positions: list[int], outer: Makers) -> Attention:
    result = scope.eqns[positions[-1]].outvars[0]
    eqns = needed_for([result], [scope.eqns[position] for position in sorted(positions)])
    flat, atoms = inline(eqns, {}, CALLS)
    flat = needed_for([atoms[result]], flat)
    makers = ChainMap({var: eqn for eqn in flat for var in eqn.outvars}, outer)  # type: ignore
    layout, sources = find_layout(flat, makers)
    inner = needed_for([x for each in sources for x in (each.array, each.scale) if x], flat)
    operands = [x for eqn in filter(is_product, flat) for x in eqn.invars]
    factors = set(variables([*operands, *(each.array for each in sources[:3])]))
    return Attention(positions, result, Subprogram(eqns, [result]), layout, sources, inner, factors)
