"""Small programs that run on a product's rows, before it or after it, such as a norm or a gelu."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

FUNCTIONS = ("neg", "abs", "exp", "logistic", "tanh", "erf", "erfc", "sqrt", "rsqrt")
# By the names of JAX's primitives. An implementation that runs programs has one for each.
OPERATIONS: dict[str, Callable[..., Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "reduce_sum": lambda x: x.sum(-1, keepdims=True),
    **{name: getattr(lax, name) for name in FUNCTIONS},
}


class Step(NamedTuple):
    """One of `OPERATIONS` on earlier steps' results, or an `"input"` or a `"constant"`.

    Attributes:
        operands: The positions of those steps.
        number: Which input it is, or the constant's value.
    """

    operation: str
    operands: tuple[int, ...] = ()
    number: float = 0


@dataclass(frozen=True)
class Program:
    """Steps in float32, of which the last gives the result. It is hashable, as a jaxpr is not."""

    steps: tuple[Step, ...]

    def __call__(self, *inputs: Array) -> Array:
        floats = [x.astype(jnp.float32) for x in inputs]
        return self.evaluate(OPERATIONS, floats, jnp.float32)

    def evaluate[T](
        self,
        operations: Mapping[str, Callable[..., T]],
        inputs: Sequence[T],
        constant: Callable[[float], T],
        known: Mapping[int, T] = {},
        result: int = -1,
    ) -> T:
        """The `result` step's value, in any kind of arithmetic. `known` steps are not run again."""

        @functools.cache
        def value(position: int) -> T:
            operation, operands, number = self.steps[position]
            if position in known:
                return known[position]
            if operation in operations:
                return operations[operation](*map(value, operands))
            return inputs[int(number)] if operation == "input" else constant(number)

        return value(result)
