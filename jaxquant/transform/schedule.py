"""The order in which `stepwise` runs a scope, with the equations between sites compiled as one.

Layers that are alike share their compiled segments, so compiling does not grow with depth.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from jaxquant._compat import trace_settings, type_of
from jaxquant.transform.scope import Atom, Scope, variables
from jaxquant.transform.sites.base import evaluate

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
    made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
    read = dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars))
    inputs = [var for var in read if var not in made]
    outputs = [var for var in made if not inside.issuperset(scope.readers[var])]
    numbers = {var: number for number, var in enumerate((*inputs, *made))}

    def name(atom: Atom) -> Hashable:
        if isinstance(atom, Literal):
            return type_of(atom), np.asarray(atom.val).tobytes()
        return type_of(atom), numbers[atom]

    steps = (
        (eqn.primitive, trace_settings(eqn), *eqn.params.items(), *map(name, eqn.invars))
        for eqn in eqns
    )
    key = tuple(steps), tuple(map(name, outputs))
    compiled = _SEGMENTS.setdefault(key, jax.jit(partial(_run, eqns, inputs, outputs)))
    return Turn(compiled, inputs, outputs)


def _run(
    eqns: list[JaxprEqn], inputs: list[Var], outputs: list[Var], *operands: Array
) -> list[Array]:
    values = dict(zip(inputs, operands))
    for eqn in eqns:
        own = [atom.val if isinstance(atom, Literal) else values[atom] for atom in eqn.invars]
        values.update(zip(eqn.outvars, evaluate(eqn, own)))
    return [values[var] for var in outputs]
