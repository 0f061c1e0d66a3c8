"""The order in which `stepwise` runs a scope, with the equations between sites compiled as one.

Layers that are alike share their compiled segments, so compiling does not grow with depth.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import jax
from jax import Array
from jax.extend.core import Var

from jaxquant.transform.programs import Subprogram
from jaxquant.transform.scope import Atom, Scope, variables

Compiled = Callable[..., Sequence[Array]]


class Turn(NamedTuple):
    """One equation's position, or a segment of several as a function.

    Attributes:
        finished: The variables that no later turn reads.
    """

    work: int | Compiled
    inputs: Sequence[Atom]
    outputs: Sequence[Var]
    finished: Sequence[Var] = ()


_SCHEDULES = WeakKeyDictionary[Scope, list[Turn]]()
_SEGMENTS = WeakValueDictionary[Hashable, Compiled]()


def schedule(scope: Scope) -> list[Turn]:
    if scope not in _SCHEDULES:
        _SCHEDULES[scope] = _with_lifetimes(_turns(scope))
    return _SCHEDULES[scope]


def _turns(scope: Scope) -> list[Turn]:
    """What does not depend on data need not wait for a segment, and so does not cut one."""
    turns, waiting = list[Turn](), list[int]()
    for position, eqn in enumerate(scope.eqns):
        is_special = any(position in each for each in (scope.sites, scope.constructs, scope.picks))
        if is_special or eqn.effects:
            turns += [_segment(scope, waiting)] if waiting else []
            waiting = []
        elif any(map(scope.is_data, eqn.invars)):
            waiting.append(position)
            continue
        turns.append(Turn(position, eqn.invars, eqn.outvars))
    return turns + ([_segment(scope, waiting)] if waiting else [])


def _with_lifetimes(turns: list[Turn]) -> list[Turn]:
    last = {
        var: i for i, turn in enumerate(turns) for var in variables((*turn.inputs, *turn.outputs))
    }
    finished: list[list[Var]] = [[] for _ in turns]
    for var, i in last.items():
        finished[i].append(var)
    return [turn._replace(finished=own) for turn, own in zip(turns, finished)]


def _segment(scope: Scope, positions: list[int]) -> Turn:
    eqns, inside = [scope.eqns[position] for position in positions], set(positions)
    made = (var for eqn in eqns for var in eqn.outvars)
    segment = Subprogram(eqns, [var for var in made if not inside.issuperset(scope.readers[var])])
    return Turn(_SEGMENTS.setdefault(segment, jax.jit(segment)), segment.inputs, segment.outputs)
