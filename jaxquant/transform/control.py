"""Primitives that hold jaxprs: how weights pass into each, and how it is rebuilt around sites.

A rebuilt body closes over the stored codes, so only `shard_map` needs new operands for them.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.sharding import NamedSharding, PartitionSpec

from jaxquant._compat import scan_counts
from jaxquant.arrays.sharding import replicate
from jaxquant.ops.derivatives import with_derivative_of
from jaxquant.transform.paired import Paired, exact, rounded
from jaxquant.transform.sites.base import evaluate
from jaxquant.transform.tracking import SeenByRange, gather, spread
from jaxquant.transform.views import View, Views

# A body takes the extremes seen so far and its inputs. It returns them updated, and its outputs.
Result = tuple[SeenByRange, list[Any]]
Body = Callable[..., Result]
# A `while_loop` carries those extremes, its own values, and whether it goes on.
WhileState = tuple[SeenByRange, list[Any], Array]


def called_jaxpr(eqn: JaxprEqn) -> Any:
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def inner_equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields the equations of the jaxprs that an equation holds, at any depth."""
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from inner_equations(inner)


class Construct:
    """An equation that holds jaxprs, which are its bodies.

    This base class is a plain call. Its one body has the equation's operands and results, and is
    inlined. `key` is the path of positions that leads to the equation.
    """

    # Whether the devices of a `shard_map` may run its bodies a different number of times.
    may_diverge = False
    is_inlined = True

    def __init__(self, eqn: JaxprEqn, key: tuple[int, ...]) -> None:
        self.eqn, self.params, self.key = eqn, eqn.params, key

    def bodies(self) -> list[tuple[Any, Sequence[int]]]:
        """Each inner jaxpr, and the operand that each of its inputs comes from."""
        return [(called_jaxpr(self.eqn), range(len(self.eqn.invars)))]

    def enter(self, operand: int, view: View) -> View:
        """What a body sees of an operand. Raises `Unfollowable` if it is no longer a weight."""
        return view

    def leave(self, outer: Views, entered: Views, bodies: list[Views]) -> Views:
        """The views of the results, given the operands', outside and inside, and each body's."""
        return bodies[0] if self.is_inlined else list(map(self._outside, bodies[0]))

    def keeps_source(self, operand: int) -> bool:
        """Whether a body's input depends on no more than the operand does."""
        return True

    def _outside(self, view: View | None) -> View | None:
        """A body's view as it is after the construct, where the body's indices are unknown."""

        def is_inner(key: Any) -> bool:
            path = key[0] if isinstance(key[0], tuple) else key
            return path[: len(self.key)] == self.key

        if view is None or any(is_inner(key) for key, _ in view.indexed()):
            return None
        return view.blur() if any(map(is_inner, view.index_keys())) else view

    def run(self, bodies: list[Body], seen: SeenByRange, operands: list, indices: dict) -> Result:
        """Rebuilds the construct around `bodies`, which evaluate its jaxprs in low precision."""
        return bodies[0](seen, *operands)


class Jit(Construct):
    def run(self, bodies: list[Body], seen: SeenByRange, operands: list, indices: dict) -> Result:
        def constrain(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
            return [
                lax.with_sharding_constraint(x, s) if isinstance(s, NamedSharding) else x
                for x, s in zip(values, shardings)
            ]

        seen, results = bodies[0](seen, *constrain(operands, self.params["in_shardings"]))
        return seen, constrain(results, self.params["out_shardings"])


class CustomGradient(Construct):
    """The value comes from the quantized body, and the derivative from the user's rule."""

    def run(self, bodies: list[Body], seen: SeenByRange, operands: list, indices: dict) -> Result:
        frozen = jax.tree.map(lambda x: lax.stop_gradient(x) if _is_inexact(x) else x, operands)
        seen, values = bodies[0](seen, *frozen)

        def attach(side: Callable[[Any], Any]) -> list[Any]:
            """The results on one side of their pairs, with the rule's derivatives at that side."""
            floats = {i: side(y) for i, y in enumerate(values) if _is_inexact(exact(y))}

            def rule(*operands: Array) -> dict[int, Array]:
                results = evaluate(self.eqn, operands)
                return {i: results[i] for i in places}

            places = tuple(floats)
            floats = with_derivative_of(rule, floats, *map(side, operands))
            return [floats.get(i, y) for i, y in enumerate(values)]

        results = attach(rounded)
        if any(isinstance(y, Paired) for y in values):
            sides = zip(values, attach(exact), results)
            results = [Paired(own, y) if isinstance(was, Paired) else y for was, own, y in sides]
        return seen, results


class Checkpoint(Construct):
    is_inlined = False

    def run(self, bodies: list[Body], seen: SeenByRange, operands: list, indices: dict) -> Result:
        options = {name: self.params[name] for name in ("prevent_cse", "policy")}
        return jax.checkpoint(partial(bodies[0], seen), **options)(*operands)


class ShardMap(Construct):
    is_inlined = False

    def enter(self, operand: int, view: View) -> View:
        for dim, names in enumerate(self.params["in_specs"][operand]):
            if names:
                names = names if isinstance(names, tuple) else (names,)
                count = math.prod(self.params["mesh"].shape[name] for name in names)
                view = view.resize(dim, view.shape[dim] // count, names) if count > 1 else view
        return view

    def leave(self, outer: Views, entered: Views, bodies: list[Views]) -> Views:
        """A weight that goes out as it came in is put together again."""
        sources = dict(zip(zip(entered, map(_splits, self.params["in_specs"])), outer))
        ends = zip(bodies[0], map(_splits, self.params["out_specs"]))
        return [view and sources.get((view, splits)) for view, splits in ends]

    def run_sharing(self, shared: Any, body: Body, seen: SeenByRange, operands: list) -> Result:
        """Passes `shared` to every device: a body cannot close over explicitly sharded arrays."""
        names, whole = self.params["newly_manual_axes"], PartitionSpec()

        def on_device(shared: Any, *inputs: Any) -> tuple[SeenByRange, tuple]:
            nothing = spread({name: each.cleared() for name, each in seen.items()})
            inner, results = body(nothing, *inputs, shared=shared)
            return gather(inner, sorted(names)), tuple(results)

        inner, results = jax.shard_map(
            on_device,
            mesh=self.params["mesh"],
            in_specs=(whole, *self.params["in_specs"]),
            out_specs=(whole, self.params["out_specs"]),
            axis_names=names,
            check_vma=self.params["check_vma"],
        )(jax.tree.map(replicate, shared), *operands)
        return {name: seen[name].merge(inner[name]) for name in seen}, list(results)


class Cond(Construct):
    may_diverge, is_inlined = True, False

    def bodies(self) -> list[tuple[Any, Sequence[int]]]:
        return [(branch, range(1, len(self.eqn.invars))) for branch in self.params["branches"]]

    def leave(self, outer: Views, entered: Views, bodies: list[Views]) -> Views:
        return [self._outside(views[0]) if len(set(views)) == 1 else None for views in zip(*bodies)]

    def run(self, bodies: list[Body], seen: SeenByRange, operands: list, indices: dict) -> Result:
        if (platforms := self.params.get("branches_platforms")) is None:
            return lax.switch(operands[0], bodies, seen, *operands[1:])
        pairs = zip(platforms, bodies)
        named = {name: body for names, body in pairs for name in names or ["default"]}
        return lax.platform_dependent(seen, *operands[1:], **named)


class Loop(Construct):
    """A loop, whose operands are `consts` constants and then `carried` values.

    Its results start with the carried values.
    """

    is_inlined = False
    body: Jaxpr
    consts: int
    carried: int

    def leave(self, outer: Views, entered: Views, bodies: list[Views]) -> Views:
        """A carried weight leaves as it entered: `Walk` admits only those that no step changes."""
        return entered[self.consts : self.consts + self.carried]

    def keeps_source(self, operand: int) -> bool:
        """A carried value must be unchanged, or a counter to which each step adds a literal."""
        if not self.is_carried(operand):
            return True
        before, after = self._ends(operand)
        return before is after or any(
            eqn.outvars == [after]
            and eqn.invars[0] is before
            and isinstance(eqn.invars[1], Literal)
            for eqn in self.body.eqns
            if eqn.primitive.name in ("add", "sub")
        )

    def is_carried(self, operand: int) -> bool:
        return 0 <= operand - self.consts < self.carried

    def reassigned(self) -> list[int]:
        """The carried operands for which a step gives another variable."""
        carried = range(self.consts, self.consts + self.carried)
        return [i for i in carried if operator.is_not(*self._ends(i))]

    def _ends(self, operand: int) -> tuple[Var, Var | Literal]:
        """The body's variables for a carried operand, before and after a step."""
        before = self.body.invars[operand - len(self.eqn.invars)]
        return before, self.body.outvars[operand - self.consts]


class Scan(Loop):
    def __init__(self, eqn: JaxprEqn, key: tuple[int, ...]) -> None:
        super().__init__(eqn, key)
        self.body = self.params["jaxpr"]
        self.consts, self.carried = scan_counts(eqn)

    def enter(self, operand: int, view: View) -> View:
        if operand < self.consts + self.carried:
            return view
        return view.pick(0, self.key).reshape(view.shape[1:])

    def leave(self, outer: Views, entered: Views, bodies: list[Views]) -> Views:
        length, stacked = self.params["length"], bodies[0][self.carried :]
        ys = [self._outside(y.unpick(self.key, length)) if y and length else None for y in stacked]
        return super().leave(outer, entered, bodies) + ys

    def run(self, bodies: list[Body], seen: SeenByRange, operands: list, indices: dict) -> Result:
        end = self.consts + self.carried

        def step(state: Result, sliced: tuple[Array, list[Any]]) -> tuple[Result, list[Any]]:
            (seen, carry), (indices[self.key], xs) = state, sliced
            seen, results = bodies[0](seen, *operands[: self.consts], *carry, *xs)
            return (seen, results[: self.carried]), results[self.carried :]

        xs = jnp.arange(self.params["length"]), operands[end:]
        options = {name: self.params[name] for name in ("reverse", "unroll")}
        (seen, carry), ys = lax.scan(step, (seen, operands[self.consts : end]), xs, **options)
        return seen, carry + ys


class While(Loop):
    may_diverge = True

    def __init__(self, eqn: JaxprEqn, key: tuple[int, ...]) -> None:
        super().__init__(eqn, key)
        self.body = self.params["body_jaxpr"]
        self.consts = self.params["cond_nconsts"] + self.params["body_nconsts"]
        self.carried = len(eqn.outvars)

    def bodies(self) -> list[tuple[Any, Sequence[int]]]:
        first, carry = self.params["cond_nconsts"], range(self.consts, len(self.eqn.invars))
        return [
            (self.params["cond_jaxpr"], [*range(first), *carry]),
            (self.params["body_jaxpr"], [*range(first, self.consts), *carry]),
        ]

    def run(self, bodies: list[Body], seen: SeenByRange, operands: list, indices: dict) -> Result:
        first = self.params["cond_nconsts"]

        def tested(seen: SeenByRange, carry: list[Any]) -> WhileState:
            seen, (goes_on,) = bodies[0](seen, *operands[:first], *carry)
            return seen, carry, goes_on

        def step(state: WhileState) -> WhileState:
            seen, before, goes_on = state
            seen, after = bodies[1](seen, *operands[first : self.consts], *before)
            if goes_on.ndim:
                after = jax.tree.map(partial(where_running, goes_on), after, before)
            return tested(seen, after)

        start = tested(seen, operands[self.consts :])
        seen, carry, _ = lax.while_loop(lambda state: jnp.any(state[2]), step, start)
        return seen, carry


CONSTRUCTS: dict[str, type[Construct]] = {
    "closed_call": Construct,
    "cond": Cond,
    "custom_jvp_call": CustomGradient,
    "custom_vjp_call": CustomGradient,
    "eval_jaxpr": Construct,
    "jit": Jit,
    "remat2": Checkpoint,
    "scan": Scan,
    "shard_map": ShardMap,
    "while": While,
}


def _is_inexact(x: Array) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def where_running(goes_on: Array, new: Array, old: Array) -> Array:
    """A step of a `while_loop` under `vmap`, in which finished examples keep their old values."""
    return lax.select(lax.broadcast_in_dim(goes_on, new.shape, range(goes_on.ndim)), new, old)


def _splits(spec: PartitionSpec) -> tuple[Any, ...]:
    return tuple((dim, names) for dim, names in enumerate(spec) if names)
