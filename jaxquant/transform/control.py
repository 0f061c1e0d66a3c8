"""Primitives that hold jaxprs: how weights pass into each, and how it is rebuilt around sites.

A rebuilt body closes over the stored codes, so no construct needs new operands for them.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from jaxquant._compat import open_jaxpr, scan_counts
from jaxquant.ops.numerics import straight_through
from jaxquant.transform.sites.base import bind
from jaxquant.transform.views import Unfollowable, View

Body = Callable[..., list[Any]]


class Construct:
    """By default a call: one body, with the equation's operands and results, which is inlined."""

    def __init__(self, eqn: JaxprEqn, key: Hashable) -> None:
        self.eqn, self.params, self.key = eqn, eqn.params, key

    def bodies(self) -> list[tuple[Any, Sequence[int]]]:
        """Each inner jaxpr, and the operand that each of its inputs comes from."""
        jaxpr = self.params["jaxpr" if "jaxpr" in self.params else "call_jaxpr"]
        return [(jaxpr, range(len(self.eqn.invars)))]

    def enter(self, operand: int, view: View) -> View:
        """What a body sees of an operand. Raises `Unfollowable` if it is no longer a weight."""
        return view

    def leave(self, outer: Sequence[View | None], inner: list[View | None]) -> list[View | None]:
        """The views of the results, given the operands' and the last body's results'."""
        return inner

    def keeps_constant(self, operand: int) -> bool:
        """Whether a body's input depends on no data if the operand does not."""
        return True

    def run(self, bodies: list[Body], operands: Sequence[Any], indices: dict) -> Sequence[Any]:
        return bodies[0](*operands)


class Jit(Construct):
    def run(self, bodies: list[Body], operands: Sequence[Any], indices: dict) -> Sequence[Any]:
        def constrain(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
            return [
                lax.with_sharding_constraint(x, s) if isinstance(s, NamedSharding) else x
                for x, s in zip(values, shardings)
            ]

        results = bodies[0](*constrain(operands, self.params["in_shardings"]))
        return constrain(results, self.params["out_shardings"])


class CustomGradient(Construct):
    """The value comes from the quantized body, and the derivative from the user's rule."""

    def run(self, bodies: list[Body], operands: Sequence[Any], indices: dict) -> Sequence[Any]:
        values = bodies[0](*(lax.stop_gradient(x) if _is_inexact(x) else x for x in operands))
        return [
            straight_through(value, original) if _is_inexact(value) else value
            for value, original in zip(values, bind(self.eqn, operands))
        ]


class Checkpoint(Construct):
    def leave(self, outer: Sequence[View | None], inner: list[View | None]) -> list[View | None]:
        # An index from inside the body is out of reach after it.
        return [None if view is None or any(view.index_keys()) else view for view in inner]

    def run(self, bodies: list[Body], operands: Sequence[Any], indices: dict) -> Sequence[Any]:
        options = {name: self.params[name] for name in ("prevent_cse", "policy")}
        return jax.checkpoint(bodies[0], **options)(*operands)


class ShardMap(Construct):
    def enter(self, operand: int, view: View) -> View:
        for dim, names in enumerate(self.params["in_specs"][operand]):
            if names:
                names = names if isinstance(names, tuple) else (names,)
                count = math.prod(self.params["mesh"].shape[name] for name in names)
                view = view.resize(dim, view.shape[dim] // count, names) if count > 1 else view
        return view

    def leave(self, outer: Sequence[View | None], inner: list[View | None]) -> list[View | None]:
        return [None] * len(inner)

    def run(self, bodies: list[Body], operands: Sequence[Any], indices: dict) -> Sequence[Any]:
        options = {
            name: self.params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")
        }
        names = self.params["newly_manual_axes"]
        return jax.shard_map(lambda *xs: tuple(bodies[0](*xs)), axis_names=names, **options)(
            *operands
        )


class Cond(Construct):
    def bodies(self) -> list[tuple[Any, Sequence[int]]]:
        return [(branch, range(1, len(self.eqn.invars))) for branch in self.params["branches"]]

    def leave(self, outer: Sequence[View | None], inner: list[View | None]) -> list[View | None]:
        return [None] * len(inner)

    def run(self, bodies: list[Body], operands: Sequence[Any], indices: dict) -> Sequence[Any]:
        if (platforms := self.params.get("branches_platforms")) is None:
            return lax.switch(operands[0], bodies, *operands[1:])
        named = {
            name: body for names, body in zip(platforms, bodies) for name in names or ["default"]
        }
        return lax.platform_dependent(*operands[1:], **named)


class Loop(Construct):
    """Its carried values follow `consts` constants among the operands, and lead the results."""

    body: Any
    consts: int
    carried: int

    def enter(self, operand: int, view: View) -> View:
        if self._is_carried(operand) and not self._is_unchanged(operand):
            raise Unfollowable
        return view

    def leave(self, outer: Sequence[View | None], inner: list[View | None]) -> list[View | None]:
        carried = range(self.consts, self.consts + self.carried)
        kept = [outer[i] if self._is_unchanged(i) else None for i in carried]
        return kept + [None] * (len(inner) - len(kept))

    def keeps_constant(self, operand: int) -> bool:
        """True of a counter: a carried value to which each step only adds a literal."""
        if not self._is_carried(operand):
            return True
        before, after = self._ends(operand)
        return any(
            eqn.outvars == [after] and eqn.invars[0] is before and hasattr(eqn.invars[1], "val")
            for eqn in self.body.eqns
            if eqn.primitive.name in ("add", "sub")
        )

    def _is_carried(self, operand: int) -> bool:
        return 0 <= operand - self.consts < self.carried

    def _is_unchanged(self, operand: int) -> bool:
        before, after = self._ends(operand)
        return before is after

    def _ends(self, operand: int) -> tuple[Any, Any]:
        """The body's variables for a carried operand, before and after a step."""
        return self.body.invars[operand - len(self.eqn.invars)], self.body.outvars[
            operand - self.consts
        ]


class Scan(Loop):
    def __init__(self, eqn: JaxprEqn, key: Hashable) -> None:
        super().__init__(eqn, key)
        self.body, _ = open_jaxpr(self.params["jaxpr"])
        self.consts, self.carried = scan_counts(eqn)

    def enter(self, operand: int, view: View) -> View:
        if operand < self.consts + self.carried:
            return super().enter(operand, view)
        return view.pick(0, self.key).reshape(view.shape[1:])

    def run(self, bodies: list[Body], operands: Sequence[Any], indices: dict) -> Sequence[Any]:
        end = self.consts + self.carried

        def step(carry: list[Any], sliced: tuple[Array, list[Any]]) -> tuple[list[Any], list[Any]]:
            indices[self.key], xs = sliced
            results = bodies[0](*operands[: self.consts], *carry, *xs)
            return results[: self.carried], results[self.carried :]

        xs = jnp.arange(self.params["length"]), list(operands[end:])
        options = {name: self.params[name] for name in ("reverse", "unroll")}
        carry, ys = lax.scan(step, list(operands[self.consts : end]), xs, **options)
        return carry + ys


class While(Loop):
    def __init__(self, eqn: JaxprEqn, key: Hashable) -> None:
        super().__init__(eqn, key)
        self.body, _ = open_jaxpr(self.params["body_jaxpr"])
        self.consts = self.params["cond_nconsts"] + self.params["body_nconsts"]
        self.carried = len(eqn.outvars)

    def bodies(self) -> list[tuple[Any, Sequence[int]]]:
        first, carry = self.params["cond_nconsts"], range(self.consts, len(self.eqn.invars))
        return [
            (self.params["cond_jaxpr"], [*range(first), *carry]),
            (self.params["body_jaxpr"], [*range(first, self.consts), *carry]),
        ]

    def run(self, bodies: list[Body], operands: Sequence[Any], indices: dict) -> Sequence[Any]:
        first = self.params["cond_nconsts"]
        test = partial(bodies[0], *operands[:first])
        step = partial(bodies[1], *operands[first : self.consts])
        return lax.while_loop(
            lambda c: test(*c)[0], lambda c: step(*c), list(operands[self.consts :])
        )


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


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)
