"""Arithmetic, comparisons and selection."""

import math
from collections.abc import Callable
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant.export.onnx.graph import Node, Tensor, carrier, constant_value, is_float, op
from jaxquant.export.onnx.rules.activations import gated
from jaxquant.export.onnx.rules.casts import (
    converted,
    has_ordered_kernels,
    in_carrier,
    ranked,
    widened,
)
from jaxquant.export.onnx.rules.zeros import keeping_signs, with_signs
from jaxquant.export.onnx.translate import result_type, rule, trace
from jaxquant.native.primitive import in_plain_jax
from jaxquant.ops.numerics import DIVIDE

OPERATORS = {
    name: name.capitalize() for name in ("abs", "add", "ceil", "floor", "mul", "neg", "pow", "sub")
} | {"add_any": "Add"}

COMPARISONS = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}

# Primitives in terms of others.
FORMULAS: dict[str, Callable[..., Array]] = {
    "clamp": lambda lower, x, upper: jnp.minimum(jnp.maximum(x, lower), upper),
    "is_finite": lambda x: abs(x) < jnp.inf,
    # The order of `searchsorted`, in which NaN comes last.
    "le_to": lambda x, y: (x <= y) | (y != y),
    "lt_to": lambda x, y: (x < y) | (y != y) & (x == x),
    "ne": lambda x, y: ~(x == y),
    "polynomial": lambda x, *terms: reduce(
        lambda y, term: y * x + term, terms[-2::-1], terms[-1] + jnp.zeros_like(x)
    ),
    "square": lambda x: x * x,
}


@rule(*OPERATORS)
@in_carrier
def _operator(eqn: JaxprEqn, *operands: Tensor) -> Node:
    name, dtype = OPERATORS[eqn.primitive.name], carrier(result_type(eqn).dtype)
    # A power may have an integer exponent, and a product a wider result.
    x, *others = (converted(each, dtype) for each in operands)
    if name == "Sub" and others[0].known and is_float(dtype):
        # Runtimes fuse this form into a convolution, and with it a batch norm.
        return op("Add", x, op("Neg", others[0]))
    if name == "Neg" and x.node.op == "Neg":
        return x.node.inputs[0]
    y = widened(partial(op, name), dtype, x, *others)
    if name == "Mul":
        y.quick_activation = gated(x.node, others[0].node) or gated(others[0].node, x.node)
    return y


@rule(*COMPARISONS)
def _compare(eqn: JaxprEqn, x: Tensor, y: Tensor) -> Node:
    return op(COMPARISONS[eqn.primitive.name], ranked(x), ranked(y))


@rule(*FORMULAS)
@in_carrier
def _formula(eqn: JaxprEqn, *operands: Tensor) -> Tensor:
    return trace(FORMULAS[eqn.primitive.name], *operands)


@rule("max", "min")
@in_carrier
def _extreme(eqn: JaxprEqn, x: Tensor, y: Tensor) -> Node | Tensor:
    name = eqn.primitive.name.capitalize()
    if x.node is y.node:
        return x
    if is_float(x.dtype):
        return _float_extreme(name, x, y)
    if has_ordered_kernels(x.dtype):
        return widened(partial(op, name), x.dtype, x, y)
    return trace(lambda x, y: jnp.where(x > y if name == "Max" else x < y, x, y), x, y)


def _float_extreme(name: str, x: Tensor, y: Tensor) -> Node:
    """Relu and Clip are the forms that runtimes fuse into a convolution."""
    if constant_value(x.node) is not None:
        x, y = y, x
    bound, source = constant_value(y.node), x.node.shortcut or x.node
    if bound is None or math.isnan(bound):
        return keeping_signs(partial(op, name), x, y)
    if name == "Max" and _is_plus_zero(bound) and not y.ndim:
        return with_signs(op("Relu", x))
    if name == "Min" and bound > 0 and not y.ndim:
        if source.op == "Relu":
            return with_signs(op("Clip", *source.inputs, x.dtype.type(0), y))
        lower = source.inputs[1] if source.op == "Max" else None
        if lower and lower.shape == () and abs(constant_value(lower) or 0) > 0:
            return op("Clip", *source.inputs, y)
    return op(name, x, y) if bound else keeping_signs(partial(op, name), x, y)


def _is_plus_zero(number: float) -> bool:
    return number == 0 and not np.signbit(number)


@rule("sign")
@in_carrier
def _sign(eqn: JaxprEqn, x: Tensor) -> Node | Tensor:
    if is_float(x.dtype):
        return keeping_signs(partial(op, "Sign"), x)
    if has_ordered_kernels(x.dtype):
        return widened(partial(op, "Sign"), x.dtype, x)
    return trace(lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype), x)


@rule("div")
@in_carrier
def _divide(eqn: JaxprEqn, x: Tensor, y: Tensor) -> Node | Tensor:
    if not is_float(x.dtype):
        return _integer_quotient(x, y)
    # ONNX Runtime would turn a product with `1 / y` into a division, which rounds otherwise.
    return op("Reciprocal", y) if not x.ndim and constant_value(x.node) == 1 else op("Div", x, y)


def _integer_quotient(x: Tensor, y: Tensor) -> Tensor:
    """ONNX Runtime stops at a divisor of 0, and crashes at -1 if the quotient overflows."""
    is_signed, all_ones = x.dtype.kind == "i", ~x.dtype.type(0)

    def harmless(y: Array) -> Array:
        return jnp.where((y == 0) | (is_signed & (y == all_ones)), 1, y)

    def corrected(quotient: Array, y: Array) -> Array:
        quotient = jnp.where(y == all_ones, -quotient, quotient) if is_signed else quotient
        return jnp.where(y == 0, all_ones, quotient)

    quotient = op("Div", x, trace(harmless, y))
    return trace(corrected, Tensor(quotient, lax.broadcast_shapes(x.shape, y.shape), x.dtype), y)


@rule("rem")
@in_carrier
def _remainder(eqn: JaxprEqn, x: Tensor, y: Tensor) -> Node | Tensor:
    if is_float(x.dtype):
        return op("Mod", x, y, fmod=1)
    return trace(lambda x, y: x - lax.div(x, y) * y, x, y)


@rule("integer_pow")
def _integer_power(eqn: JaxprEqn, x: Tensor) -> Tensor:
    def power(x: Array, n: int) -> Array:
        if n < 2:
            return 1 / power(x, -n) if n < 0 else x if n else jnp.ones_like(x)
        return power(x * x, n // 2) * x if n % 2 else power(x * x, n // 2)

    return trace(partial(power, n=eqn.params["y"]), x)


@rule("round")
@in_carrier
def _nearest(eqn: JaxprEqn, x: Tensor) -> Node | Tensor:
    def away_from_zero(x: Array) -> Array:
        whole = jnp.floor(abs(x))
        return jnp.sign(x) * (whole + (abs(x) - whole >= 0.5))

    if eqn.params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO:
        return trace(away_from_zero, x)
    return op("Round", x)


@rule("select_n")
def _select(eqn: JaxprEqn, which: Tensor, *cases: Tensor) -> Node:
    chosen = cases[0]
    for i, case in enumerate(cases[1:], 1):
        is_taken = which if which.dtype == bool else trace(lambda n, i=i: n >= i, which)
        chosen = Tensor(_where(is_taken, case, chosen), case.shape, case.dtype)
    return chosen.node


def _where(condition: Tensor, x: Tensor, y: Tensor) -> Node:
    """ONNX Runtime loses a minus zero of `x`, or of `y` once it has turned a Not around."""
    pick = partial(op, "Where", condition)
    if not is_float(x.dtype):
        return widened(pick, x.dtype, x, y)
    if constant_value(x.node) and condition.node.op in COMPARISONS.values():
        return pick(x, y)
    return keeping_signs(pick, x, y)


@rule(DIVIDE.primitive.name)
def _exact_divide(eqn: JaxprEqn, x: Tensor, y: Tensor) -> list[Node]:
    return [_divide(eqn, x, y)]


@rule("fake_quant", "hadamard_down", "quantized_ragged_product")
def _by_definition(eqn: JaxprEqn, *operands: Tensor) -> list[Tensor]:
    """These primitives of ours are exported as their definitions in plain JAX."""
    return trace(in_plain_jax(eqn), *operands)
