"""Roots, and transcendental functions. Each keeps its relative precision in its tails."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxquant.export.onnx.graph import Node, Tensor, op
from jaxquant.export.onnx.rules.casts import in_carrier
from jaxquant.export.onnx.rules.zeros import signs, with_signs
from jaxquant.export.onnx.translate import rule, trace

Formula = Callable[[Array], Array]

# The (numerator, offset) pairs of n / (x + o + n / (x + o + ...)), a minimax fit to
# erfc(x) * exp(x * x) from 0 to 9.3, where erfc underflows. Its relative error is 3.5e-7.
ERFC_FRACTION = (
    (0.564115524, -0.00430025021),
    (0.561941683, 0.948488891),
    (-3.74714637, 4.14923048),
    (11.0995779, -0.113789082),
)


def _erfc(x: Array) -> Array:
    """`1 - erf(x)` would cancel in the tail. An exact gelu runs this, so it takes few passes."""
    size = abs(x)
    denominator = size + ERFC_FRACTION[-1][1]
    for (numerator, _), (_, offset) in zip(ERFC_FRACTION[:0:-1], ERFC_FRACTION[-2::-1]):
        denominator = size + offset + numerator / denominator
    tail = jnp.exp(math.log(ERFC_FRACTION[0][0]) - x * x) / denominator
    two_if_negative = jnp.clip(x * -1e30, 0, 2)
    return jnp.maximum(tail, two_if_negative - tail)


def _log1p(x: Array) -> Array:
    """Takes back what rounding `1 + x` added, where that matters."""
    small = jnp.clip(x, -0.5, 1)
    return jnp.log(1 + x) - (1 + small - 1 - small) / (1 + small)


def _erf_parts(x: Array) -> tuple[Array, Array]:
    """`(s, p)` with `erfc(x) = s + 1 - tanh(p)`: the midpoint rule for an integral, and its pole.

    The integrand is `exp(-t * t) / (t * t + x * x)`. The error falls as `exp(-(pi / step) ** 2)`.
    """
    step, x = 0.5, jnp.clip(x, -30, 30)
    squares = (np.arange(0.5, 13) * step) ** 2
    integral = step * (np.exp(-squares) / (squares + (x * x)[..., None])).sum(-1)
    return 2 / math.pi * x * jnp.exp(-x * x) * integral, x * math.pi / step


def _erf64(x: Array) -> Array:
    integral, pole = _erf_parts(x)
    return jnp.tanh(pole) - integral


def _erfc64(x: Array) -> Array:
    integral, pole = _erf_parts(x)
    return integral + jnp.where(x < 2 * math.pi, 2 / (1 + jnp.exp(2 * pole)), 0)


def _atan64(x: Array) -> Array:
    """Turns by float32's answer. The angle that is left equals its own tangent."""
    x = jnp.clip(x, -1e30, 1e30)
    angle = jnp.atan(x.astype(jnp.float32)).astype(x.dtype)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return angle + (x * cos - sin) / (cos + x * sin)


def _cosh64(x: Array) -> Array:
    root = jnp.exp(x / 2)  # The whole would overflow before the result does.
    return root / 2 * root + 0.5 / root / root


def _asinh64(x: Array) -> Array:
    near_zero = jnp.log1p(abs(x) + x * x / (1 + jnp.sqrt(1 + x * x)))
    return jnp.sign(x) * jnp.where(abs(x) > 1e8, jnp.log(abs(x)) + math.log(2), near_zero)


def _acosh64(x: Array) -> Array:
    near_one = jnp.log1p(x - 1 + jnp.sqrt(x - 1) * jnp.sqrt(x + 1))
    return jnp.where(x > 1e8, jnp.log(x) + math.log(2), near_one)


# These have an operator of the same name, for every float dtype.
OPERATORS = ("exp", "log", "sqrt", "tanh")

FORMULAS: dict[str, Formula] = {
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "erfc": _erfc,
    "exp2": lambda x: 2**x,
    "expm1": lambda x: jnp.tanh(x / 2) * (jnp.exp(x) + 1),
    "log1p": _log1p,
    "log2": lambda x: jnp.log(x) / math.log(2),
    # ONNX Runtime's Sigmoid is off by 1e-7 everywhere, which is all of its value below -16.
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
}

# ONNX Runtime has these operators only for float32.
FLOAT64_FORMULAS: dict[str, Formula] = {
    "acos": lambda x: 2 * jnp.atan(jnp.sqrt((1 - x) / (1 + x))),
    "acosh": _acosh64,
    "asin": lambda x: jnp.atan(x / jnp.sqrt((1 - x) * (1 + x))),
    "asinh": _asinh64,
    "atan": _atan64,
    "atanh": lambda x: (jnp.log1p(x) - jnp.log1p(-x)) / 2,
    "cosh": _cosh64,
    "erf": _erf64,
    "erfc": _erfc64,
    "sinh": lambda x: jnp.tanh(x) * jnp.cosh(x),
    "tan": lambda x: jnp.sin(x) / jnp.cos(x),
}

QUICK_GATES: dict[str, Callable[[Tensor], Node]] = {
    "erfc": lambda x: op("Sub", np.float32(1), op("Erf", x)),
    "logistic": lambda x: op("Sigmoid", x),
}

# Their formulas turn minus zero into plus zero.
LOSE_SIGNS = ("atan", "erf", "log1p")


@rule(*OPERATORS, *FORMULAS, *FLOAT64_FORMULAS)
@in_carrier
def _function(eqn: JaxprEqn, x: Tensor) -> Node:
    name = eqn.primitive.name
    formulas = FORMULAS | FLOAT64_FORMULAS if x.dtype == np.float64 else FORMULAS
    if name not in formulas:
        return op(name.capitalize(), x)
    y = trace(formulas[name], x).node
    if x.dtype == np.float32 and name in QUICK_GATES:
        y.quick_gate = x.node, QUICK_GATES[name](x)
    return with_signs(y, signs(x)) if name in LOSE_SIGNS else y


@rule("cos", "sin")
@in_carrier
def _wave(eqn: JaxprEqn, x: Tensor) -> Node:
    y = op(eqn.primitive.name.capitalize(), x)
    if x.dtype == np.float32:
        return y
    phase = 0.5 if eqn.primitive.name == "cos" else 0
    return trace(partial(_precise_near_roots, phase=phase), x, Tensor(y, x.shape, x.dtype)).node


def _precise_near_roots(x: Array, y: Array, phase: float) -> Array:
    """`y` is `sin(x + phase * pi)` from ONNX Runtime, which knows pi only as a float64."""
    # The first two parts are short, so that their multiples are exact.
    high = float(np.float32(math.pi))
    middle = float(np.float32(math.pi - high))
    low = math.pi - high - middle + math.sin(math.pi)
    root = jnp.round(x / math.pi + phase)
    turns = root - phase
    rest = x - turns * high - turns * middle - turns * low
    series = rest * (1 - rest**2 / 6 + rest**4 / 120) * (1 - 2 * (root % 2))
    return jnp.where((abs(rest) < 0.01) & (abs(x) > 1) & (abs(x) < 1e8), series, y)
