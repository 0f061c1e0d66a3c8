"""What stands in for a range that no real values have set, or that would destroy its values."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays import Spec
from jaxquant.native.primitive import vary_together
from jaxquant.ranges.observers import Seen
from jaxquant.ranges.range import Range

# Joined to a part this many times as wide, a part would keep under 5 of its 8 bits.
WIDEST_RATIO = 8


def or_extremes(kept: Range, x: Array, spec: Spec) -> Range:
    """`kept` if it is set, and otherwise the extremes of `x`, which only then are looked for."""
    is_set, x = kept.is_set(spec), lax.stop_gradient(x)

    def nothing(x: Array) -> Range:
        return Range(*vary_together(x, *Range.empty()[:3])[1:])

    own = lax.cond(is_set, nothing, lambda x: Seen.of(x).as_range(), x)
    return Range(*(jnp.where(is_set, *pair) for pair in zip(kept[:3], own)))


@partial(jax.jit, static_argnums=1)
def with_gaps_filled(ranges: Sequence[Range], specs: Sequence[Spec]) -> list[Range]:
    """Each unset range takes the widest of its stack of layers or, failing that, of all."""
    # Joined, the ranges take XLA a few steps in all, and not a few for each.
    overall = jnp.zeros(2)
    for spec in dict.fromkeys(specs):
        alike = (jnp.broadcast_arrays(*kept[:3]) for kept, own in zip(ranges, specs) if own == spec)
        joined = Range(*(jnp.concatenate([x.ravel() for x in parts]) for parts in zip(*alike)))
        overall = jnp.maximum(overall, jnp.array(_widest(joined, spec)))

    below, above = overall

    def filled(kept: Range, spec: Spec) -> Range:
        stack = _borrowing(kept, spec, *_widest(kept, spec)) if jnp.size(kept.lower) > 1 else kept
        return _borrowing(stack, spec, below, above)

    return list(map(filled, ranges, specs))


def are_disparate(parts: Sequence[Range]) -> Array:
    """Whether one scale would be far too coarse for one of these ranges."""
    widths = jnp.stack([jnp.maximum(-part.lower, part.upper).max() for part in parts])
    return ((widths > 0) & (WIDEST_RATIO * widths < widths.max())).any()


def _widest(kept: Range, spec: Spec) -> list[Array]:
    """How far the set ranges of a stack reach below zero and above it."""
    bounds = lax.stop_gradient((-kept.lower, kept.upper))
    return [jnp.where(kept.is_set(spec), bound, 0).max(initial=0) for bound in bounds]


@partial(jax.jit, static_argnums=1, inline=True)  # It is traced once for all layers.
def _borrowing(kept: Range, spec: Spec, below: Array, above: Array) -> Range:
    """With nothing to borrow, an unset range stays as it is."""
    stays = kept.is_set(spec) | ~jnp.logical_or(below, above)
    borrowed = -below, above, jnp.float32(1)
    return Range(*(jnp.where(stays, own, other) for own, other in zip(kept[:3], borrowed)))
