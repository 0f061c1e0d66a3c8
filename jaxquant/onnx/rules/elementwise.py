"""Arithmetic, comparisons, selection and casts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant.native.primitive import in_plain_jax
from jaxquant.onnx.graph import Node, Value, carrier, cast, onnx_type, op
from jaxquant.onnx.translate import RULES, Unsupported, result_type, rule, trace

OPERATORS = {
    **{
        name: name.capitalize()
        for names in (
            "abs add ceil div erf exp floor log max min mul neg sign sqrt sub",
            "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh",
        )
        for name in names.split()
    },
    "add_any": "Add",
    "logistic": "Sigmoid",
    "pow": "Pow",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}

# Primitives in terms of others.
FORMULAS: dict[str, Callable[..., Array]] = {
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "clamp": lambda lower, x, upper: jnp.minimum(jnp.maximum(x, lower), upper),
    "erfc": lambda x: 1 - lax.erf(x),
    "exp2": lambda x: 2**x,
    # These two keep their precision near zero.
    "expm1": lambda x: jnp.tanh(x / 2) * (jnp.exp(x) + 1),
    "log1p": lambda x: jnp.where(abs(x) < 0.01, x * (1 - x * (0.5 - x / 3)), jnp.log(1 + x)),
    "log2": lambda x: jnp.log(x) / np.log(2).item(),
    "is_finite": lambda x: abs(x) < jnp.inf,
    # The order of `sort` and `searchsorted`, in which NaN comes last.
    "le_to": lambda x, y: (x <= y) | (y != y),
    "lt_to": lambda x, y: (x < y) | (y != y) & (x == x),
    "ne": lambda x, y: ~(x == y),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "square": lambda x: x * x,
}


def widened(make: Callable[..., Node], dtype: Any, *operands: Value) -> Node:
    """Takes booleans and short or unsigned integers as int64, which runtimes have kernels for."""
    if operands[0].dtype.name not in ("bool", "int8", "int16", "uint8", "uint16", "uint32"):
        return make(*operands)
    return cast(make(*(cast(x, np.int64) for x in operands)), dtype)


@rule(*OPERATORS)
def _operator(eqn: JaxprEqn, *operands: Value) -> Node:
    name, (x, *others) = OPERATORS[eqn.primitive.name], operands
    if others and others[0].is_folded and jnp.issubdtype(x.dtype, jnp.floating):
        # Runtimes fuse these forms into a convolution, and with them a batch norm.
        if name == "Sub":
            return op("Add", x, op("Neg", others[0]))
        if name == "Max" and not others[0].ndim and others[0].array() == 0:
            return op("Relu", x)
        if name == "Min" and not others[0].ndim and x.node.op == "Relu":
            return op("Clip", *x.node.inputs, np.zeros((), carrier(x.dtype)), others[0])
    return widened(partial(op, name), result_type(eqn).dtype, *operands)


@rule(*FORMULAS)
def _formula(eqn: JaxprEqn, *operands: Value) -> Node:
    wide = (Value(x.node, x.shape, carrier(x.dtype)) for x in operands)
    return trace(FORMULAS[eqn.primitive.name], *wide).node


@rule("rem")
def _remainder(eqn: JaxprEqn, x: Value, y: Value) -> Node | Value:
    if jnp.issubdtype(x.dtype, jnp.integer):
        return trace(lambda x, y: x - lax.div(x, y) * y, x, y)
    return op("Mod", x, y, fmod=1)


@rule("integer_pow")
def _integer_power(eqn: JaxprEqn, x: Value) -> Value:
    def power(x: Array, n: int) -> Array:
        if n < 2:
            return 1 / power(x, -n) if n < 0 else x if n else jnp.ones_like(x)
        return power(x * x, n // 2) * x if n % 2 else power(x * x, n // 2)

    return trace(partial(power, n=eqn.params["y"]), x)


@rule("round")
def _nearest(eqn: JaxprEqn, x: Value) -> Node | Value:
    def away_from_zero(x: Array) -> Array:
        whole = jnp.floor(abs(x))
        return jnp.sign(x) * (whole + (abs(x) - whole >= 0.5))

    if eqn.params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO:
        return trace(away_from_zero, x)
    return op("Round", x)


@rule("select_n")
def _select(eqn: JaxprEqn, which: Value, *cases: Value) -> Node:
    chosen = cases[0]
    for i, case in enumerate(cases[1:], 1):
        is_taken = which if which.dtype == bool else trace(lambda n, i=i: n >= i, which)
        node = widened(partial(op, "Where", is_taken), case.dtype, case, chosen)
        chosen = Value(node, case.shape, case.dtype)
    return chosen.node


@rule("convert_element_type")
def _convert(eqn: JaxprEqn, x: Value) -> Node:
    dtype = result_type(eqn).dtype
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise Unsupported("complex numbers")
    if carrier(dtype) != dtype and dtype.itemsize == 1:  # Unlike a cast to 16 bits, this rounds.
        return cast(op("Cast", x, to=onnx_type(dtype), saturate=0), np.float32)
    return x.node if carrier(dtype) == carrier(x.dtype) else cast(x, carrier(dtype))


RULES["divide"] = lambda eqn, x, y: [op("Div", x, y)]
for name in ("attention", "fake_quant", "hadamard"):
    RULES[name] = lambda eqn, *operands: trace(in_plain_jax(eqn), *operands)
