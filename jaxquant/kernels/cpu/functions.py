"""The operations of a `Program` on vectors of floats, to about float32's precision."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxquant.kernels.cpu.activations import FLOATS, ROUNDER, ROUNDER_BITS
from jaxquant.kernels.program import Program
from jaxquant.native.codegen import Value, f32, i32

EXPONENT_BIAS = 127
# The first part has few bits, so that its multiples are exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH


def evaluate(
    program: Program, inputs: Sequence[Value], known: Mapping[int, Value] = {}, result: int = -1
) -> Value:
    """`Program.evaluate`. The sums along a row must be `known`."""
    constant = functools.partial(inputs[0].f.value, kind=FLOATS)
    return program.evaluate(OPERATIONS, inputs, constant, known, result)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = x.f.value(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = x.f.multiply_add(total, x, coefficient)
    return total


@functools.cache
def _expm1_coefficients() -> list[float]:
    """Of `expm1(x) / x`, for `x` up to half of `log(2)` either way."""
    x = np.polynomial.chebyshev.chebpts1(32) * math.log(2) / 2
    return np.polynomial.polynomial.polyfit(x, np.expm1(x) / x, 5).tolist()


def _split_exp(x: Value) -> tuple[Value, Value]:
    """For `exp(x) = 2**n * (1 + rest)`: `rest`, and an integer whose low bits hold `n + 127`."""
    f = x.f
    shifted = f.multiply_add(x, 1 / math.log(2), ROUNDER + EXPONENT_BIAS)
    whole = shifted - (ROUNDER + EXPONENT_BIAS)
    small = f.multiply_add(whole, -LN2_LOW, f.multiply_add(whole, -LN2_HIGH, x))
    return small * _polynomial(small, _expm1_coefficients()), shifted.view(i32)


def _power_of_two(biased: Value) -> Value:
    return (biased << 23).view(f32)


def small_exp(x: Value) -> Value:
    """`exp(x)` for `x` up to 88. Results too small for a normal float are zero."""
    rest, biased = _split_exp(x.f.maximum(-88, x))
    return x.f.multiply_add(rest, _power_of_two(biased), _power_of_two(biased))


def _exp(x: Value) -> Value:
    rest, biased = _split_exp(x.f.minimum(100, x.f.maximum(-110, x)))
    # In two steps, so that the result can overflow and underflow.
    both = biased - (ROUNDER_BITS - EXPONENT_BIAS)
    return (1 + rest) * _power_of_two(both >> 1) * _power_of_two(both - (both >> 1))


def _with_sign(magnitude: Value, x: Value) -> Value:
    return x.f.intrinsic("copysign", x.type, magnitude, x)


def _tanh(x: Value) -> Value:
    rest, biased = _split_exp(x.f.minimum(20, x.apply("fabs")) * 2)
    expm1 = x.f.multiply_add(rest, _power_of_two(biased), _power_of_two(biased) - 1)
    return _with_sign(expm1 / (expm1 + 2), x)


@functools.cache
def _erfc_coefficients() -> list[float]:
    """Of `erfc(x) * exp(x**2) / t` in `t - 0.5`, where `t = 2 / (2 + x)` and `x` is up to 10."""
    t = np.polynomial.chebyshev.chebpts1(64) * 5 / 12 + 7 / 12
    values = [math.erfc(x) * math.exp(x * x) for x in 2 / t - 2] / t
    return np.polynomial.polynomial.polyfit(t - 0.5, values, 10).tolist()


def _erfc(x: Value) -> Value:
    t = 2 / (2 + x.apply("fabs"))
    tail = small_exp(0 - x * x) * t * _polynomial(t - 0.5, _erfc_coefficients())
    return x.f.select(x < 0, 2 - tail, tail)


def _erf(x: Value) -> Value:
    terms = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) * 2 / math.pi**0.5 for n in range(7)]
    return x.f.select(x.apply("fabs") < 0.5, x * _polynomial(x * x, terms), 1 - _erfc(x))


OPERATIONS: dict[str, Callable[..., Value]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv},
    "max": lambda a, b: a.f.intrinsic("maximum", a.type, a, b),
    "min": lambda a, b: a.f.intrinsic("minimum", a.type, a, b),
    "select_n": lambda which, if_zero, otherwise: which.f.select(which > 0, otherwise, if_zero),
    "neg": lambda x: x * -1,
    "abs": lambda x: x.apply("fabs"),
    "sqrt": lambda x: x.apply("sqrt"),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "logistic": lambda x: 1 / (1 + small_exp(x.f.minimum(88, 0 - x))),
    **{"exp": _exp, "tanh": _tanh, "erf": _erf, "erfc": _erfc},
}
