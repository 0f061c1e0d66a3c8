"""How a quantized call shows its weights to a trace that encloses it.

The call passes its arrays through a *claim*, which changes nothing. An enclosing quantized function
then leaves those weights to it, and `convert` learns from the claim how to store them. So wrappers
may sit anywhere in a model, under any of Flax's transforms and bridges.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxquant._compat import type_of
from jaxquant.transform.sites import Weight
from jaxquant.transform.views import Piece, View
from jaxquant.tree import is_stored

# The name of a quantized call's `jit` starts with this, and planning does not look inside it.
CALL_PREFIX = "jq.quantized:"

# While true, quantized calls only make their claims. JAX keys its trace caches by it.
converting: Any = jax.make_user_context(False)


def claim(arrays: Sequence[Any], weights: Mapping[int, Weight]) -> list[Any]:
    """Passes `arrays` through a claim, which says that those at some positions are `weights`.

    Stored weights need no claim, and bypass it.
    """
    kept = [i for i, x in enumerate(arrays) if not is_stored(x)]
    places = {i: place for place, i in enumerate(kept)}
    claimed = tuple(weights[i].renumbered(places) if i in weights else None for i in kept)
    passed = dict(zip(kept, claim_p.bind(*(arrays[i] for i in kept), weights=claimed)))
    return [passed.get(i, x) for i, x in enumerate(arrays)]


@dataclass(frozen=True)
class Claim:
    """A claim's equation, and what each of its operands holds of the enclosing trace's leaves."""

    eqn: JaxprEqn
    views: Sequence[View | None]

    def weights(self, leaves: Sequence[Any]) -> dict[int, Weight | None]:
        """Maps the position of each claimed leaf to its weight.

        The value is None if the leaf is cut, moved or cast on its way, so that the call could not
        take it as a stored weight.
        """
        whole = {i: view.leaf for i, view in enumerate(self.views) if isinstance(view, Piece)}
        found: dict[int, Weight | None] = {}
        for weight, view, var in zip(self.eqn.params["weights"], self.views, self.eqn.invars):
            if weight is None or view is None:
                continue
            found.update((piece.leaf, None) for piece in view.pieces())
            if isinstance(view, Piece):
                # A scan or vmap around the call shows it one layer of a stack.
                leaf, shape = leaves[view.leaf], weight.layout.shape
                stack = leaf.shape[: leaf.ndim - len(shape)]
                is_layer = leaf.shape == (*stack, *shape) and view.ends_with(shape)
                if is_layer and leaf.dtype == type_of(var).dtype:
                    layout = weight.layout.stacked(stack)
                    found[view.leaf] = replace(weight.renumbered(whole), layout=layout)
        return found


def is_quantized_call(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"].startswith(CALL_PREFIX)


claim_p = Primitive("claim")
claim_p.multiple_results = True
claim_p.def_impl(lambda *xs, weights: xs)
claim_p.def_abstract_eval(lambda *types, weights: types)
mlir.register_lowering(claim_p, lambda _, *xs, weights: xs)
ad.primitive_jvps[claim_p] = lambda xs, tangents, **params: (claim_p.bind(*xs, **params), tangents)
batching.primitive_batchers[claim_p] = lambda xs, dims, **params: (
    claim_p.bind(*xs, **params),
    dims,
)
