"""Evaluates a call again for the converter, with its constants computed and its scans unrolled."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxquant._compat import type_of
from jaxquant.export.listing import live, unroll
from jaxquant.export.litert.flatbuffer import Slot
from jaxquant.export.litert.rules import RULES, RuleContext, is_known, max_pool
from jaxquant.transform.control import inner_equations
from jaxquant.transform.scope import Atom
from jaxquant.transform.sites.base import evaluate


class Held(NamedTuple):
    """A value in the evaluation. A constant that comes from a weight has its path, for errors."""

    array: Any
    path: str = ""


def interpret(jaxpr: Jaxpr, inputs: Sequence[Held], take: Callable[[Slot], Array]) -> list[Held]:
    """The jaxpr's results. `take` gives the array that stands for each weight."""
    listing = live(jaxpr)
    held = dict(zip(listing.inputs, inputs))

    def read(atom: Atom) -> Held:
        if isinstance(atom, Literal):
            return Held(np.asarray(atom.val, type_of(atom).dtype))
        return held[atom]

    for eqn in listing.equations:
        held.update(zip(eqn.outvars, _equation(eqn, list(map(read, eqn.invars)), take)))
    return list(map(read, listing.outputs))


def _equation(eqn: JaxprEqn, operands: list[Held], take: Callable[[Slot], Array]) -> list[Held]:
    name, arrays = eqn.primitive.name, [x.array for x in operands]
    if name == "scan":
        return _unrolled(eqn, operands, take)
    if name == "cond" and is_known(arrays[0]):
        return interpret(eqn.params["branches"][int(arrays[0])], operands[1:], take)
    if any(inner.primitive in RULES for inner in inner_equations(eqn)):
        raise NotImplementedError(
            f"A quantized layer inside {name!r} cannot be exported to LiteRT."
        )
    if is_known(arrays) and eqn.primitive not in RULES:
        with jax.ensure_compile_time_eval():
            return [Held(y, _first_path(operands)) for y in jax.device_get(evaluate(eqn, arrays))]
    for dtype in (type_of(var).dtype for var in eqn.outvars):
        if jnp.issubdtype(dtype, jnp.floating) and dtype != np.float32:
            raise NotImplementedError(
                f"Only float32 models go to LiteRT, but {name!r} gives {dtype}."
            )
    if name == "reduce_window_max" and arrays[0].dtype == np.float32:
        return [Held(max_pool(*arrays, **eqn.params))]
    if eqn.primitive not in RULES:
        return list(map(Held, evaluate(eqn, arrays)))
    settings = dict(eqn.params)
    given = settings.pop("tree").unflatten(arrays)
    results = RULES[eqn.primitive](RuleContext(_first_path(operands), take), *given, **settings)
    return list(map(Held, results))


def _first_path(operands: Sequence[Held]) -> str:
    return next((x.path for x in operands if x.path), "")


def _unrolled(eqn: JaxprEqn, operands: list[Held], take: Callable[[Slot], Array]) -> list[Held]:
    run = partial(interpret, take=take)
    carry, by_result = unroll(eqn, operands, run, lambda x, i: x._replace(array=x.array[i]))
    if eqn.params["length"] == 0:
        types = map(type_of, eqn.outvars[len(carry) :])
        return [*carry, *(Held(np.zeros(y.shape, y.dtype)) for y in types)]
    return [*carry, *(Held(jnp.stack([y.array for y in ys])) for ys in by_result)]
