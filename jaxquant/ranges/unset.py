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
    are_set = list(map(Range.is_set, ranges, specs))
    # Scalars, and no reduction for each range, let XLA fold all this into the ranges' grids.
    stacks, filled = list(map(_widest, ranges, are_set)), []
    overall = [jnp.array([each[side] for each in stacks]).max(initial=0) for side in (0, 1)]
    for kept, is_set, widest in zip(ranges, are_set, stacks):
        below, above = (jnp.where(jnp.logical_or(*widest), *pair) for pair in zip(widest, overall))
        # With nothing to borrow, it stays as it is.
        stays = is_set | ~jnp.logical_or(*overall)
        parts = zip(kept[:3], (-below, above, jnp.float32(1)))
        filled.append(Range(*(jnp.where(stays, own, other) for own, other in parts)))
    return filled


def are_disparate(parts: Sequence[Range]) -> Array:
    """Whether one scale would be far too coarse for one of these ranges."""
    widths = jnp.stack([jnp.maximum(-part.lower, part.upper).max() for part in parts])
    return ((widths > 0) & (WIDEST_RATIO * widths < widths.max())).any()


def _widest(kept: Range, is_set: Array) -> list[Array]:
    """How far the set ranges of a stack reach below zero and above it."""
    bounds = lax.stop_gradient((-kept.lower, kept.upper))
    return [jnp.where(is_set, bound, 0).max(initial=0) for bound in bounds]
