"""Replaces calls by their equations, for code that looks for patterns or translates a program."""

from collections.abc import Collection, Mapping, Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxquant._compat import type_of
from jaxquant.native.primitive import in_plain_jax
from jaxquant.transform.control import called_jaxpr
from jaxquant.transform.scope import Atom, variables


def inline(
    eqns: Sequence[JaxprEqn],
    given: Mapping[Var, Atom],
    calls: Collection[str],
    markers: Collection[str] = (),
) -> tuple[list[JaxprEqn], dict[Var, Atom]]:
    """The equations with new variables, and what each old variable has become.

    Args:
        eqns: In order.
        given: What to put for their inputs. The others stay.
        calls: The primitives to replace by their jaxprs, whose constants become literals.
        markers: The primitives to drop, since they return their first operands.
    """
    flat, atoms = list[JaxprEqn](), dict(given)
    for eqn in eqns:
        results = _substitute(eqn.invars, atoms)
        if eqn.primitive.name in calls:
            body, results = inline_jaxpr(body_of(eqn), results, calls, markers)
            flat += body
        elif eqn.primitive.name not in markers:
            made = [Var(type_of(var)) for var in eqn.outvars]
            flat.append(eqn.replace(invars=results, outvars=made))
            results = list(made)
        atoms.update(zip(eqn.outvars, results))
    return flat, atoms


def inline_jaxpr(
    jaxpr: Jaxpr, operands: Sequence[Atom], calls: Collection[str], markers: Collection[str] = ()
) -> tuple[list[JaxprEqn], list[Atom]]:
    """`inline` for a whole jaxpr on these operands. Returns its results too."""
    inputs = {var: Literal(x, type_of(var)) for var, x in zip(jaxpr.constvars, jaxpr.consts)}
    eqns, atoms = inline(jaxpr.eqns, inputs | dict(zip(jaxpr.invars, operands)), calls, markers)
    return eqns, _substitute(jaxpr.outvars, atoms)


def needed_for(results: Sequence[Atom], eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """The equations that some results depend on, and those with effects that must be kept."""
    needed, kept = set(variables(results)), []
    for eqn in reversed(eqns):
        has_effects = eqn.effects and not eqn.primitive.name.startswith("debug_")
        if has_effects or not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def body_of(eqn: JaxprEqn) -> Jaxpr:
    """The jaxpr that a call runs, or the definition of one of our operations."""
    if "tree" not in eqn.params:
        return called_jaxpr(eqn)
    return jax.make_jaxpr(in_plain_jax(eqn))(*map(type_of, eqn.invars))


def _substitute(atoms: Sequence[Atom], replacements: Mapping[Var, Atom]) -> list[Atom]:
    return [atom if isinstance(atom, Literal) else replacements.get(atom, atom) for atom in atoms]
