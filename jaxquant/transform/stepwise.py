"""Evaluates a plan eagerly, pausing at each site, so that many batches can advance side by side."""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from jaxquant._compat import type_of
from jaxquant.transform.control import Checkpoint, Cond, Scan, ShardMap, While, where_running
from jaxquant.transform.fuse.capture import RESHAPES
from jaxquant.transform.fuse.chains import follow_site
from jaxquant.transform.schedule import schedule
from jaxquant.transform.scope import Atom, Scope, variables
from jaxquant.transform.sites import Site
from jaxquant.transform.sites.base import evaluate

# The positions that scans, slices and gathers have reached in their weights.
Indices = dict[Hashable, Any]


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
    """A site that is about to run. Whoever resumes the evaluation sends its result.

    Attributes:
        site: The site.
        operand: Computes the operand at a position.
        is_fixed: Whether the weight operand is the same whatever the data.
        residual: The value that the result is about to be added to, if any.
        bias: Finds a leaf that only shifts each channel of the result, and its sign there.
        indices: The positions that scans, slices and gathers have reached.
    """

    site: Site
    operand: Callable[[int], Array]
    is_fixed: bool
    residual: Array | None
    bias: Callable[[], tuple[Leaf, int] | None]
    indices: Indices


Steps = Generator[Pause, Array, list[Any]]
Body = Callable[[list[Any]], Steps]


class Surroundings(NamedTuple):
    """The constructs around a site.

    Attributes:
        scans: The keys of those that are scans.
        is_conditional: Whether one is a `cond` or a `while_loop`, so that the data decides how
            often the site runs.
    """

    scans: tuple[Hashable, ...] = ()
    is_conditional: bool = False


def entered_sites(scope: Scope, outer: Surroundings | None = None) -> dict[Site, Surroundings]:
    """The sites at which `steps` can pause."""
    outer = outer or Surroundings()
    found = dict.fromkeys(scope.sites.values(), outer)
    for construct, scopes, _ in scope.constructs.values():
        inner = Surroundings(
            (*outer.scans, construct.key) if isinstance(construct, Scan) else outer.scans,
            outer.is_conditional or construct.may_diverge,
        )
        for body in () if isinstance(construct, ShardMap) else scopes:
            found |= entered_sites(body, inner)
    return found


def steps(
    scope: Scope,
    inputs: Sequence[Any],
    indices: Indices,
    keeps_results: bool = True,
    follows_data: bool = False,
) -> Steps:
    """Evaluates a scope as a generator, which yields a `Pause` at each site.

    Calls are inlined and scans are unrolled. Other constructs run whole, with no pause.

    Args:
        scope: The jaxpr, and what planning found in it.
        inputs: Its inputs. A `Leaf` among them is read only when it is used.
        indices: It records here the positions that scans, slices and gathers reach.
        keeps_results: Whether to return the scope's results, or to free them as it goes.
        follows_data: Whether to enter `cond` and `while_loop` too, whose conditions must then be
            concrete.
    """
    enter = partial(steps, indices=indices, follows_data=follows_data)
    jaxpr, consts = scope.jaxpr, scope.consts
    # What depends on weights alone is held as a function, so that no batch keeps its own copy.
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs]))
    for var, x in values.items():
        values[var] = _as_shared(x) if len(scope.readers[var]) > 1 else x
    leaves = {var: x for var, x in values.items() if isinstance(x, Leaf)}

    def held(var: Atom) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    def run(position: int, operands: list[Any]) -> Steps:
        eqn = jaxpr.eqns[position]
        if position in scope.picks:
            indices.update(scope.picked(position, list(map(_force, operands[1:]))))
        construct, scopes, _ = scope.constructs.get(position, (None, [], []))
        if site := scope.sites.get(position):
            residual = values.get(_added_to(scope, eqn.outvars[0]))
            is_fixed = callable(operands[site.operand])
            operand, bias = partial(_force_one, operands), partial(_bias, position, scope, leaves)
            return [(yield Pause(site, operand, is_fixed, residual, bias, indices))]
        if isinstance(construct, Scan):
            return (yield from _unroll(construct, partial(enter, scopes[0]), operands, indices))
        if construct and (construct.is_inlined or isinstance(construct, Checkpoint)):
            return (yield from enter(scopes[0], operands))
        if follows_data and isinstance(construct, Cond):
            return (yield from enter(scopes[int(_force(operands[0]))], operands[1:]))
        if follows_data and isinstance(construct, While):
            test, body = (partial(enter, inner) for inner in scopes)
            return (yield from _repeat(construct, test, body, operands))
        if any(map(callable, operands)) and not any(map(scope.is_data, eqn.invars)):
            return [partial(_result, eqn, operands, i) for i in range(len(eqn.outvars))]
        return list(_evaluate(eqn, operands))

    kept = set(variables(jaxpr.outvars)) if keeps_results else set()
    for work, reads, writes, finished in schedule(scope):
        if isinstance(work, int):
            values.update(zip(writes, (yield from run(work, list(map(held, reads))))))
        else:
            values.update(zip(writes, work(*(_force(held(var)) for var in reads))))
        for var in set(finished) - kept:
            del values[var]
    return [held(var) for var in jaxpr.outvars] if keeps_results else []


def _unroll(scan: Scan, body: Body, operands: list[Any], indices: Indices) -> Steps:
    end, order = scan.consts + scan.carried, -1 if scan.params["reverse"] else 1
    carry, ys = list(map(_force, operands[scan.consts : end])), []
    consts = list(map(_as_shared, operands[: scan.consts]))
    for step in range(scan.params["length"])[::order]:
        indices[scan.key] = step
        xs = [_layer(x, step) for x in operands[end:]]
        results = yield from body([*consts, *carry, *xs])
        carry = list(map(_force, results[: scan.carried]))
        ys.append(list(map(_force, results[scan.carried :])))
    return carry + [jnp.stack(parts[::order]) for parts in zip(*ys)]


def _repeat(loop: While, test: Body, body: Body, operands: list[Any]) -> Steps:
    first, operands = loop.params["cond_nconsts"], list(map(_as_shared, operands))
    carry = operands[loop.consts :]
    while True:
        (goes_on,) = map(_force, (yield from test([*operands[:first], *carry])))
        if not np.any(goes_on):
            return carry
        after = yield from body([*operands[first : loop.consts], *carry])
        for i, new in enumerate(after):
            if new is not carry[i]:
                new = _force(new)
                carry[i] = new if np.all(goes_on) else where_running(goes_on, new, _force(carry[i]))


def _as_shared(value: Any) -> Any:
    return replace(value, is_shared=True) if isinstance(value, Leaf) else value


def _added_to(scope: Scope, result: Var) -> Any:
    """The activation of its own shape that a result is added to, if nothing else reads it."""
    eqn = scope.only_reader(result)
    if eqn is None or eqn.primitive.name != "add":
        return None
    (other,) = (var for var in eqn.invars if var is not result)
    return other if scope.is_data(other) and type_of(other).shape == type_of(result).shape else None


def _bias(position: int, scope: Scope, leaves: dict[Var, Leaf]) -> tuple[Leaf, int] | None:
    """The leaf that is added to a site's channels and used nowhere else, and its sign."""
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


def _evaluate(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    return evaluate(eqn, list(map(_force, operands)))


def _result(eqn: JaxprEqn, operands: list[Any], number: int) -> Any:
    return _evaluate(eqn, operands)[number]


def _layer(stack: Any, step: int) -> Any:
    if isinstance(stack, Leaf):
        return replace(stack, layers=(*stack.layers, step))
    return (lambda: stack()[step]) if callable(stack) else stack[step]


def _force(value: Any) -> Any:
    return value() if callable(value) else value


def _force_one(values: list[Any], number: int) -> Any:
    return _force(values[number])
