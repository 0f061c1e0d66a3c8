"""A jaxpr as writers see it: one flat list of the equations that its results need.

A quantized call's own jaxpr is mostly dead, since it also holds the float model for derivatives.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxquant._compat import scan_counts, type_of
from jaxquant.kernels.operands import DECODE
from jaxquant.kernels.product import PRODUCT
from jaxquant.transform.inlining import inline_jaxpr, needed_for
from jaxquant.transform.scope import Atom, variables

CALLS = ("closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr", "jit", "remat2")
# These exist only for our own kernels, so writers get their definitions.
FUSED = ("attention", "sibling_products")
# These return their first operands. The others matter only to `convert`, kernels and derivatives.
MARKERS = ("claim", "norm", "surrogate")


class Listing(NamedTuple):
    """Equations with no calls among them. Constants are literals; loops keep their jaxprs."""

    inputs: list[Var]
    equations: list[JaxprEqn]
    outputs: list[Atom]


def live(jaxpr: Jaxpr) -> Listing:
    """Inlines a jaxpr's calls, and drops the equations that its results do not need."""
    inputs = [Var(type_of(var)) for var in jaxpr.invars]
    equations, outputs = inline_jaxpr(jaxpr, inputs, CALLS + FUSED, MARKERS)
    return Listing(inputs, needed_for(outputs, _with_static_grids(equations)), outputs)


def unroll[T](
    scan: JaxprEqn,
    operands: Sequence[T],
    run: Callable[[Jaxpr, list[T]], list[T]],
    index: Callable[[T, int], T],
) -> tuple[list[T], list[tuple[T, ...]]]:
    """Evaluates a scan step by step, on a writer's own kind of values.

    Args:
        scan: The equation.
        operands: Its operands.
        run: Evaluates a jaxpr.
        index: Takes one position of a value's first axis.

    Returns:
        The last carry, and for each of the other results its value at every position.
    """
    consts, carried = scan_counts(scan)
    carry, xs = list(operands[consts : consts + carried]), operands[consts + carried :]
    steps, order = [], -1 if scan.params["reverse"] else 1
    for i in range(scan.params["length"])[::order]:
        results = run(
            scan.params["jaxpr"], [*operands[:consts], *carry, *(index(x, i) for x in xs)]
        )
        carry = results[:carried]
        steps.append(results[carried:])
    return carry, list(zip(*steps[::order]))


def _with_static_grids(equations: list[JaxprEqn]) -> list[JaxprEqn]:
    """Makes the readers of a product's codes take the static grid that the product was given.

    A product passes its codes on with a grid for each row, but only to mark the rows that hold a
    NaN. No runtime's integer kernel keeps a NaN, and all of them need a constant grid.
    """
    origins: dict[Var, Atom] = {}
    changed = []
    for eqn in equations:
        if eqn.primitive in (PRODUCT.primitive, DECODE.primitive):
            given = [origins.get(x, x) if isinstance(x, Var) else x for x in eqn.invars]
            (operands,), eqn = eqn.params["tree"].unflatten(given), eqn.replace(invars=given)
            writes_codes = "settings" in eqn.params and eqn.params["settings"].output
            if writes_codes and type_of(operands.matrix).size == 1:
                origins.update(zip(eqn.outvars[-2:], jax.tree.leaves(operands.after.grid)))
        elif len(sources := list(variables(eqn.invars))) == 1 and sources[0] in origins:
            origins.update(dict.fromkeys(eqn.outvars, origins[sources[0]]))
        changed.append(eqn)
    return changed
