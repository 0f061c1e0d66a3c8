"""Matmuls that share an input, such as attention's three, as one primitive.

With few rows, starting a kernel and its threads costs as much as a small matrix does.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxquant.kernels.operands import After, Operands, Settings
from jaxquant.kernels.product import PRODUCT, in_kernel_types, result_types
from jaxquant.native.primitive import Operation


class Sibling(NamedTuple):
    """One product's settings. It has floats for its inputs and its result, and no static grid.

    Attributes:
        gate: The earlier sibling whose result takes the place of None in `After.whole`.
    """

    settings: Settings
    gate: int | None = None


def with_gate(after: After, gate: int | None, results: Sequence[Any]) -> After:
    """Fills in a `Sibling`'s gate from the earlier ones' results, or their addresses."""
    if gate is None:
        return after
    return after._replace(whole=tuple(results[gate] if x is None else x for x in after.whole))


@partial(jax.jit, static_argnums=2, inline=True)  # Layers of one shape are traced once.
def sibling_products(
    x: Array, operands: list[Operands], siblings: tuple[Sibling, ...]
) -> list[Array]:
    """Each one's result for the inputs `x`, which its `operands` leave out. No gradient."""
    typed = [in_kernel_types(each._replace(x=x)) for each in lax.stop_gradient(operands)]
    others = [each._replace(x=None) for each in typed]  # type: ignore[arg-type]
    return SIBLINGS(lax.stop_gradient(typed[0].x), others, siblings=siblings)


def _one_by_one(x: Array, operands: list[Operands], siblings: Sequence[Sibling]) -> list[Array]:
    results: list[Array] = []
    for own, sibling in zip(operands, siblings):
        own = own._replace(x=x, after=with_gate(own.after, sibling.gate, results))
        results += PRODUCT(own, settings=sibling.settings)
    return results


def _result_types(x: Array, operands: list[Operands], siblings: Sequence[Sibling]) -> list[Any]:
    each = zip(operands, siblings)
    return [result_types(own._replace(x=x), sibling.settings)[0] for own, sibling in each]


SIBLINGS = Operation("sibling_products", _one_by_one, _result_types)
