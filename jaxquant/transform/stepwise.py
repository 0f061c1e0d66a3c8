"""Evaluates a plan eagerly, pausing at each site, so that many batches can advance side by side."""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from jaxquant._compat import type_of
from jaxquant.transform.control import Checkpoint, Construct, Scan
from jaxquant.transform.fuse.capture import RESHAPES
from jaxquant.transform.fuse.chains import follow_site
from jaxquant.transform.scope import Scope, variables
from jaxquant.transform.sites import Site
from jaxquant.transform.sites.base import evaluate


@dataclass(frozen=True)
class Leaf:
    """A leaf of the weights, or the part at some leading indices, read when it is needed.

    Attributes:
        is_shared: Whether several equations or steps on its way here read it.
    """

    read: Callable[[int, tuple[int, ...]], Array]
    number: int
    layers: tuple[int, ...] = ()
    is_shared: bool = False

    def __call__(self) -> Array:
        return self.read(self.number, self.layers)


@dataclass(frozen=True)
class Pause:
    """A site about to run. Whoever resumes the evaluation sends its result.

    Attributes:
        is_fixed: Whether the weight operand is the same whatever the data.
        residual: The value that the result is about to be added to, if any.
        bias: A leaf that only shifts each channel of the result, and its sign there.
    """

    site: Site
    operand: Callable[[int], Array]
    is_fixed: bool
    residual: Array | None
    bias: Callable[[], tuple[Leaf, int] | None]
    indices: dict[Hashable, Any]


Steps = Generator[Pause, Array, list[Any]]


def entered_sites(scope: Scope, repeats: tuple[Hashable, ...] = ()) -> list[tuple[Site, tuple]]:
    """The sites at which `steps` pauses, each with the keys of the scans around it."""
    found = [(site, repeats) for site in scope.sites.values()]
    for construct, scopes, _ in scope.constructs.values():
        if _is_entered(construct):
            inner = (*repeats, construct.key) if isinstance(construct, Scan) else repeats
            found += entered_sites(scopes[0], inner)
    return found


def steps(scope: Scope, inputs: Sequence[Any], indices: dict, keeps_results: bool = True) -> Steps:
    """Calls are inlined and scans unrolled. Other constructs run whole, with no pause."""
    jaxpr, consts = scope.jaxpr, scope.consts
    # What depends on weights alone is held as a function, so that no batch keeps its own copy.
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs]))
    for var, x in values.items():
        values[var] = _as_shared(x) if len(scope.readers[var]) > 1 else x
    leaves = {var: x for var, x in values.items() if isinstance(x, Leaf)}

    def held(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for position, eqn in enumerate(jaxpr.eqns):
        operands = [held(var) for var in eqn.invars]
        if position in scope.picks:
            indices.update(scope.picked(position, list(map(_force, operands[1:]))))
        construct, scopes, _ = scope.constructs.get(position, (None, [], []))
        results: Sequence[Any]
        if site := scope.sites.get(position):
            residual = values.get(_added_to(scope, eqn.outvars[0]))
            is_fixed = callable(operands[site.operand])
            operand, bias = partial(_force_one, operands), partial(_bias, position, scope, leaves)
            results = [(yield Pause(site, operand, is_fixed, residual, bias, indices))]
        elif isinstance(construct, Scan):
            results = yield from _unroll(construct, scopes[0], operands, indices)
        elif construct and _is_entered(construct):
            results = yield from steps(scopes[0], operands, indices)
        elif any(map(callable, operands)) and not any(map(scope.is_data, eqn.invars)):
            results = [partial(_result, eqn, operands, i) for i in range(len(eqn.outvars))]
        else:
            results = _evaluate(eqn, operands)
        values.update(zip(eqn.outvars, results))
        for var in {*variables(eqn.invars), *eqn.outvars}:
            if not any(keeps_results if at is None else at > position for at in scope.readers[var]):
                del values[var]
    return [held(var) for var in jaxpr.outvars] if keeps_results else []


def _unroll(scan: Scan, body: Scope, operands: list[Any], indices: dict) -> Steps:
    end, order = scan.consts + scan.carried, -1 if scan.params["reverse"] else 1
    carry, ys = list(map(_force, operands[scan.consts : end])), []
    consts = list(map(_as_shared, operands[: scan.consts]))
    for step in range(scan.params["length"])[::order]:
        indices[scan.key] = step
        xs = [_layer(x, step) for x in operands[end:]]
        results = yield from steps(body, [*consts, *carry, *xs], indices)
        carry = list(map(_force, results[: scan.carried]))
        ys.append(list(map(_force, results[scan.carried :])))
    return carry + [jnp.stack(parts[::order]) for parts in zip(*ys)]


def _as_shared(value: Any) -> Any:
    return replace(value, is_shared=True) if isinstance(value, Leaf) else value


def _is_entered(construct: Construct) -> bool:
    return construct.is_inlined or isinstance(construct, Checkpoint | Scan)


def _added_to(scope: Scope, result: Any) -> Any:
    eqn = scope.only_reader(result)
    if eqn is None or eqn.primitive.name != "add":
        return None
    (other,) = (var for var in eqn.invars if var is not result)
    return other if scope.is_data(other) and type_of(other).shape == type_of(result).shape else None


def _bias(position: int, scope: Scope, leaves: dict[Any, Leaf]) -> tuple[Leaf, int] | None:
    site, chain = scope.sites[position], follow_site(scope, position, set())
    result, channel = site.eqn.outvars[0], site.channel_axis()
    if channel is None or not chain.affine or chain.affine[0].operation not in ("add", "sub"):
        return None
    name, var, _ = chain.affine[0]  # In `leaf - y` too, a larger leaf is a smaller `y`.
    while not isinstance(var, Literal) and len(scope.readers[var]) == 1:
        if type_of(var).size != type_of(result).shape[channel]:
            break
        if var in leaves and not leaves[var].is_shared:
            return leaves[var], 1 if name == "add" else -1
        maker = scope.makers.get(var)
        if not maker or maker.primitive.name not in (*RESHAPES, "convert_element_type"):
            break
        var = maker.invars[0]
    return None


def _evaluate(eqn: Any, operands: list[Any]) -> Sequence[Any]:
    return evaluate(eqn, list(map(_force, operands)))


def _result(eqn: Any, operands: list[Any], number: int) -> Any:
    return _evaluate(eqn, operands)[number]


def _layer(stack: Any, step: int) -> Any:
    if isinstance(stack, Leaf):
        return replace(stack, layers=(*stack.layers, step))
    return (lambda: stack()[step]) if callable(stack) else stack[step]


def _force(value: Any) -> Any:
    return value() if callable(value) else value


def _force_one(values: list[Any], number: int) -> Any:
    return _force(values[number])
