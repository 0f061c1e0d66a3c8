"""A weight in training has two values: its own, and the rounded one that products read."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array


class Paired(NamedTuple):
    """A value that was made from weights alone, and the same made from their rounded values."""

    exact: Array
    rounded: Array


def exact(value: Any) -> Any:
    return value.exact if isinstance(value, Paired) else value


def rounded(value: Any) -> Any:
    return value.rounded if isinstance(value, Paired) else value


def paired(value: Any) -> Paired:
    return Paired(exact(value), rounded(value))


def on_both(fn: Callable[[list[Any]], Sequence[Any]], operands: Sequence[Any]) -> list[Paired]:
    """Applies a function to the exact and to the rounded operands, and pairs its results."""
    return list(map(Paired, fn([*map(exact, operands)]), fn([*map(rounded, operands)])))
