"""A norm whose result is needed in memory, as where a residual sum reads it too."""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.interpreters import ad

from jaxquant.kernels.program import Program
from jaxquant.native.primitive import Operation


def in_one_pass(written: Array, x: Array, by_channel: Sequence[Array], program: Program) -> Array:
    """`written`, which a kernel may instead compute as `program(x, *by_channel)` in each row."""
    return NORM(written, x, tuple(by_channel), program=program)[0]


def _first(written: Any, *operands: Any, **settings: Any) -> list[Any]:
    return [written]


NORM = Operation("norm", _first, _first)
# A derivative needs the equations' own statistics anyway.
ad.primitive_jvps[NORM.primitive] = lambda primals, tangents, **_: (primals[:1], tangents[:1])
