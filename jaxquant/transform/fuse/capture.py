"""Turns the elementwise equations around a site into a `Program` for its product."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from jaxquant._compat import type_of
from jaxquant.kernels.operands import Bounds
from jaxquant.kernels.program import OPERATIONS, Program, Step
from jaxquant.transform.control import called_jaxpr
from jaxquant.transform.inlining import inline, needed_for
from jaxquant.transform.scope import Atom, Scope, variables

RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
ON_CONSTANTS: dict[str, Callable[..., Any]] = {"sub": operator.sub, "gt": operator.gt}
MOST_EQUATIONS, HIGHEST_POWER = 32, 4


class Captured(NamedTuple):
    """A program of `x`, then of values of its shape, then of values for each channel."""

    program: Program
    x: Var
    whole: list[Var]
    by_channel: list[Var]


class _Unfusable(Exception):
    pass


def is_float(atom: Atom) -> bool:
    """Whether float32 can stand in for its dtype."""
    return getattr(type_of(atom), "dtype", None) in (jnp.float32, jnp.bfloat16, jnp.float16)


def capture(eqns: Sequence[JaxprEqn], inputs: Sequence[Var]) -> Program | None:
    """The last equation's result as a program of `inputs`, if each has a form in one.

    It ignores shapes, so the caller must have checked those of the reshapes and sums.
    """
    steps = [Step("input", number=i) for i in range(len(inputs))]

    def add(operation: str, *operands: int, number: float = 0) -> int:
        steps.append(Step(operation, operands, number))
        return len(steps) - 1

    def run(eqns: Sequence[JaxprEqn], known: dict[Var, int], result: Atom) -> int:
        def read(atom: Atom) -> int:
            if isinstance(atom, Literal) and not type_of(atom).shape:
                is_nan = atom.val != atom.val  # It would make a program unequal to itself.
                return add("nan") if is_nan else add("constant", number=float(atom.val))
            if isinstance(atom, Literal) or atom not in known:
                raise _Unfusable
            return known[atom]

        for eqn in eqns:
            if (
                len(eqn.outvars) != 1
                or eqn.effects
                or not (is_float(eqn.outvars[0]) or eqn.primitive.name == "gt")
            ):
                raise _Unfusable
            known[eqn.outvars[0]] = apply(eqn, *map(read, eqn.invars))
        return read(result)

    def apply(eqn: JaxprEqn, *operands: int) -> int:
        name = eqn.primitive.name
        if name in ("jit", "custom_jvp_call"):
            inner = called_jaxpr(eqn)
            if any(each.primitive.name in (*RESHAPES, "reduce_sum") for each in inner.eqns):
                raise _Unfusable
            return run(inner.eqns, dict(zip(inner.invars, operands)), inner.outvars[0])
        if name in (*RESHAPES, "convert_element_type", "stop_gradient"):
            return operands[0]
        numbers = [steps[i].number if steps[i].operation == "constant" else None for i in operands]
        # `jnp.var` checks in this way that it has enough values.
        if name in ON_CONSTANTS and None not in numbers:
            return add("constant", number=float(ON_CONSTANTS[name](*numbers)))
        if name == "select_n" and numbers[0] is not None:
            return operands[1 + int(numbers[0])]
        exponent = numbers[1] if name == "pow" else eqn.params.get("y", 2)
        if name in ("square", "integer_pow", "pow") and exponent in range(1, HIGHEST_POWER + 1):
            power = operands[0]
            for _ in range(int(exponent or 1) - 1):
                power = add("mul", power, operands[0])
            return power
        if name not in OPERATIONS:
            raise _Unfusable
        return add(name, *operands)

    try:
        result = run(eqns, {var: i for i, var in enumerate(inputs)}, eqns[-1].outvars[0])
    except _Unfusable:
        return None
    used = {result, *(i for step in steps for i in step.operands)}
    fits = all(map(is_float, inputs)) and all(steps[i].operation != "nan" for i in used)
    return Program(tuple(steps[: result + 1])) if fits else None


def clamp_bounds(eqn: JaxprEqn, bounds: Bounds) -> Bounds | None:
    """If an equation only clamps its one variable, as relu does, what it makes of these bounds."""
    inputs = variables(eqn.invars)
    program = capture([eqn], inputs) if len(inputs) == 1 else None
    used = {step.operation for step in program.steps} - {"input", "constant"} if program else set()
    if not (program and used and used <= {"max", "min"}):
        return None
    lower, upper = (program.evaluate({"max": max, "min": min}, [end], float) for end in bounds)
    return lower, upper


def find_after(
    scope: Scope, x: Var, is_by_channel: Callable[[Var], bool], is_free: Callable[[int], bool]
) -> tuple[list[int], Captured] | None:
    """The longest run of elementwise equations from `x` of which only the last is read elsewhere.

    Returns their positions too. It takes only equations whose position `is_free`.
    """
    shape, inside, found = type_of(x).shape, {x}, None
    positions, whole, by_channel = list[int](), list[Var](), list[Var]()
    waiting = set(scope.readers[x])
    while waiting and None not in waiting and len(positions) < MOST_EQUATIONS:
        position = min(filter(None, waiting))
        eqn = scope.eqns[position]
        others = [v for v in variables(eqn.invars) if v not in (*inside, *whole, *by_channel)]
        whole += [var for var in dict.fromkeys(others) if type_of(var).shape == shape]
        by_channel += [var for var in dict.fromkeys(others) if type_of(var).shape != shape]
        keeps_shape = [type_of(var).shape for var in eqn.outvars] == [shape]
        if not (keeps_shape and is_free(position) and all(map(is_by_channel, by_channel))):
            break
        if eqn.primitive.name in RESHAPES or not capture([eqn], variables(eqn.invars)):
            break
        positions.append(position)
        inside.add(result := eqn.outvars[0])
        if not (waiting := waiting - {position}):
            found = [*positions], [*whole], [*by_channel]
        waiting.update(scope.readers[result])
    if found is None:
        return None
    positions, whole, by_channel = found
    program = capture([scope.eqns[i] for i in positions], [x, *whole, *by_channel])
    return (positions, Captured(program, x, whole, by_channel)) if program else None


def find_norm(scope: Scope, result: Var, rounded: Collection[Var]) -> Captured | None:
    """The program that makes a value from one other by sums along its last axis, as any norm does.

    None of its values may be among those that are `rounded`.
    """
    *rows, depth = shape = type_of(result).shape
    row_shapes = (tuple(rows), (*rows, 1))

    def keeps_rows(eqn: JaxprEqn) -> bool:
        name, given, made = eqn.primitive.name, type_of(eqn.invars[0]), type_of(eqn.outvars[0])
        if name == "reduce_sum":
            return given.shape == shape and tuple(eqn.params["axes"]) == (len(rows),)
        order = eqn.params.get("broadcast_dimensions") or eqn.params.get("dimensions")
        is_moved = name in RESHAPES and (
            given.shape not in row_shapes
            or tuple(order or range(given.ndim)) != (*range(given.ndim),)
        )
        return made.shape in (shape, *row_shapes) and not is_moved

    def suits(term: Var, made: Var) -> bool:
        like = type_of(term)
        is_by_channel = type_of(made).shape == shape and like.shape[-1:] == (like.size,) == (depth,)
        return like.size == 1 or is_by_channel

    # Backwards. A norm starts where one value is all that is needed, after passing a sum.
    needed, eqns, by_channel, found, has_sum = {result}, list[JaxprEqn](), list[Var](), None, False
    while (made := needed & scope.makers.keys()) and len(eqns) < MOST_EQUATIONS:
        var = max(made, key=scope.made_at.__getitem__)
        eqn, inputs = scope.makers[var], variables(scope.makers[var].invars)
        terms = [x for x in inputs if not (scope.is_activation(x) or _is_filled(scope, x))]
        flat = _without_calls([eqn])
        if not (flat and var not in rounded and capture(flat, inputs)):
            break
        if not (_is_filled(scope, var) or all(map(keeps_rows, _varying(flat)))):
            break
        if not all(suits(term, var) for term in terms):
            break
        eqns, by_channel = [eqn, *eqns], list(dict.fromkeys(by_channel + terms))
        needed = needed - {var} | set(inputs) - set(terms)
        has_sum |= any(each.primitive.name == "reduce_sum" for each in flat)
        if has_sum and [type_of(x).shape for x in needed] == [shape]:
            (x,), has_sum = needed, False
            program = capture(_without_calls(eqns), [x, *by_channel])
            found = Captured(program, x, [], by_channel) if program else None
    return found


def _without_calls(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Those that make the last one's result, with none left if a `jit` has several."""
    if len(eqns[-1].outvars) != 1:
        return []
    flat, atoms = inline(eqns, {}, ("jit",))
    return needed_for([atoms[eqns[-1].outvars[0]]], flat)


def _varying(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Those whose results may be more than one number broadcast, so that their shapes matter."""
    filled = set[Var]()
    for eqn in eqns:
        inputs = variables(eqn.invars)
        if eqn.primitive.name != "reduce_sum" and filled.issuperset(inputs):
            filled.update(eqn.outvars)
        else:
            yield eqn


def _is_filled(scope: Scope, atom: Atom) -> bool:
    """Whether it is one number broadcast, as the mean of Flax's `RMSNorm` is."""
    if isinstance(atom, Literal):
        return not type_of(atom).shape
    eqn = scope.makers.get(atom)
    return bool(eqn and eqn.primitive.name in RESHAPES and _is_filled(scope, eqn.invars[0]))
