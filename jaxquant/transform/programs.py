"""Reuses compiled programs between calls that the user did not jit.

Such a call must see the present value of all that its function reads, so it is traced every time.
Traces that compute the same thing have equal fingerprints, and share one program.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxquant._compat import trace_settings, type_of
from jaxquant.transform.scope import Atom, variables
from jaxquant.transform.sites.base import evaluate

MOST_PROGRAMS = 128

# Parameters that are new functions in every trace, and matter only to derivatives.
_DERIVATIVE_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "surrogate", "policy")


class Programs:
    """The most recently used programs of one function."""

    def __init__(self) -> None:
        self._programs: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        self._lock = threading.Lock()

    def reuse(self, key: Hashable, program: Callable[..., Any]) -> Callable[..., Any]:
        """The program that was first given with this key."""
        with self._lock:
            program = self._programs.setdefault(key, program)
            self._programs.move_to_end(key)
            if len(self._programs) > MOST_PROGRAMS:
                self._programs.popitem(last=False)
        return program

    def __reduce__(self) -> tuple[Any, ...]:
        return Programs, ()


class Subprogram:
    """Some equations as a function of their `inputs`, equal to any that computes the same."""

    def __init__(self, eqns: Sequence[JaxprEqn], outputs: Sequence[Var]) -> None:
        made = {var for eqn in eqns for var in eqn.outvars}
        read = dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars))
        self.eqns, self.outputs = eqns, outputs
        self.inputs = [var for var in read if var not in made]
        self._key = _fingerprint(self.inputs, eqns, outputs, with_derivatives=False)

    def __call__(self, *operands: Array) -> list[Array]:
        values = dict(zip(self.inputs, operands))
        for eqn in self.eqns:
            own = [atom.val if isinstance(atom, Literal) else values[atom] for atom in eqn.invars]
            values.update(zip(eqn.outvars, evaluate(eqn, own)))
        return [values[var] for var in self.outputs]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Subprogram) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<{len(self.eqns)} equations>"


def fingerprint(jaxpr: Jaxpr, with_derivatives: bool) -> Hashable:
    """A key that is equal for jaxprs with the same values and, if asked, the same derivatives."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    of_equations = _fingerprint(inputs, jaxpr.eqns, jaxpr.outvars, with_derivatives)
    return *map(_array_key, jaxpr.consts), of_equations


def _fingerprint(
    inputs: Sequence[Var], eqns: Sequence[JaxprEqn], outputs: Sequence[Atom], with_derivatives: bool
) -> Hashable:
    numbers = {var: i for i, var in enumerate(inputs)}
    parts: list[Hashable] = [*map(type_of, numbers)]

    def name(var: Atom) -> Hashable:
        return (type_of(var), _array_key(var.val)) if isinstance(var, Literal) else numbers[var]

    for eqn in eqns:
        params = [x for key, x in eqn.params.items() if key not in _DERIVATIVE_RULES]
        parts += (
            eqn.primitive,
            trace_settings(eqn),
            _key(params, with_derivatives),
            *map(name, eqn.invars),
        )
        if with_derivatives and eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            parts.append(_derivative_key(eqn))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    return (*parts, None, *map(name, outputs))


def _key(value: Any, with_derivatives: bool) -> Hashable:
    if isinstance(value, Jaxpr):
        return fingerprint(value, with_derivatives)
    if isinstance(value, tuple | list):
        return tuple(_key(each, with_derivatives) for each in value)
    if isinstance(value, float | np.generic | np.ndarray):
        return _array_key(value)
    return (type(value), value) if isinstance(value, Hashable) else object()


def _array_key(x: Any) -> Hashable:
    """A key for a constant: its bits, since NaN equals nothing, or a JAX array's identity."""
    if isinstance(x, np.ndarray | np.generic | int | float | complex):
        x = np.asarray(x)
        return x.dtype, x.shape, x.tobytes()
    return _Same(x)


class _Same:
    """Equal for one object, which it keeps alive so that no other takes its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _derivative_key(eqn: JaxprEqn) -> Hashable:
    """The fingerprint of a custom derivative, which may read other values than its function."""
    is_reverse = eqn.primitive.name == "custom_vjp_call"

    def derivative(*operands: Any) -> Any:
        # The first operands are closed over, and the rule has no derivative by them.
        inputs = list(enumerate(operands))[eqn.params["num_consts"] :]
        moving = {i: x for i, x in inputs if jnp.issubdtype(x.dtype, jnp.inexact)}

        def call(moved: dict[int, Any]) -> list[Any]:
            results = evaluate(eqn, [moved.get(i, x) for i, x in enumerate(operands)])
            return [y for y in results if jnp.issubdtype(y.dtype, jnp.inexact)]

        if not is_reverse:
            return jax.jvp(call, (moving,), (moving,))
        results, pull_back = jax.vjp(call, moving)
        return results, pull_back(results)

    try:
        return fingerprint(jax.make_jaxpr(derivative)(*map(type_of, eqn.invars)), False)
    except Exception:  # It may raise on purpose, or need its context. Then nothing is reused.
        return object()
