"""Ranges during a call: which one each site uses, and what the sites see."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxquant._errors import suggestion
from jaxquant.ops.numerics import varying_axes
from jaxquant.ranges import Observer, Range, Ranges, Seen, weights

# What each site has seen so far in a call. It is threaded through loops and branches.
Sightings = dict[str, Seen]


class Controls(NamedTuple):
    """What a call is given besides the function's own arguments.

    Attributes:
        starts_ranges: Whether a site that has no range yet gets an empty one, or is an error.
    """

    ranges: Ranges | None = None
    quantize: Any = True
    rounding_key: Array | None = None
    observer: Observer | None = None
    calibrating: bool = False
    starts_ranges: bool = False


@dataclass(frozen=True)
class Tracker:
    """The ranges of one call of a plan."""

    plan: Any
    controls: Controls
    ranges: dict[str, Range]

    @classmethod
    def start(cls, plan: Any, controls: Controls) -> "Tracker":
        given = controls.ranges or {}
        may_start = controls.starts_ranges or controls.calibrating
        ranges = dict(given)
        for name, shape in plan.range_shapes().items():
            if name in given or not may_start:
                ranges[name] = range_of(name, shape, given)
        for i, weight in plan.learned_weights().items():
            if weight.path not in given:
                ranges[weight.path] = weights.initial_range(
                    plan.arrays[i], weight.spec, weight.layout
                )
        for static in plan.static.values():
            ranges.setdefault(static.name, Range.empty(static.shape))
        return cls(plan, controls, ranges)

    def nothing_seen(self) -> Sightings:
        if not (self.controls.observer or self.controls.calibrating):
            return {}
        statics = self.plan.static.values()
        return spread({s.name: Seen.nothing(s.shape, self.controls.calibrating) for s in statics})

    def visit(
        self,
        static: Any,
        x: Array,
        indices: Mapping[Hashable, Array],
        seen: Sightings,
        in_step: bool,
    ) -> tuple[Range, Sightings]:
        """The range for `x`, and the sightings with it. Devices talk only if they run `in_step`."""
        at = tuple(indices[key] for key, _ in static.layers)
        kept = jax.tree.map(lambda part: part[at], self.ranges[static.name])
        if static.name not in seen:
            return kept, seen
        now = Seen.of(x, self.controls.calibrating)
        if observer := self.controls.observer:
            axes = observer.axes(manual_axes()) if in_step else ()
            kept = observer.update(kept, now.across(axes), static.spec)
        return kept, {**seen, static.name: seen[static.name].merge(now, at)}

    def finish(self, seen: Sightings) -> tuple[dict[str, Range], Sightings]:
        """The ranges after the call, and all that it saw."""
        observer = self.controls.observer
        seen = gather(seen, observer.axes(manual_axes()) if observer else manual_axes())
        ranges = dict(self.ranges)
        if observer:
            for static in self.plan.static.values():
                name = static.name
                ranges[name] = observer.update(ranges[name], seen[name], static.spec)
        return lax.stop_gradient(ranges), seen


def manual_axes() -> tuple[str, ...]:
    """The mesh axes of the enclosing `shard_map`s."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def spread(seen: Sightings) -> Sightings:
    """Lets each device of a `shard_map` keep its own sightings."""

    def vary(x: Array) -> Array:
        return lax.pcast(
            x, tuple(a for a in manual_axes() if a not in varying_axes(x)), to="varying"
        )

    return jax.tree.map(vary, seen)


def gather(seen: Sightings, axes: Iterable[Hashable]) -> Sightings:
    return {name: each.across(tuple(axes)) for name, each in seen.items()}


def range_of(name: str, shape: tuple[int, ...], ranges: Ranges) -> Range:
    """One of the user's ranges, checked."""
    if not ranges:
        raise ValueError(
            f"This recipe keeps a range for {name!r}, but the call got no ranges. "
            "Pass ranges= from jq.calibrate or jq.observe."
        )
    if name not in ranges:
        raise ValueError(
            f"ranges has no {name!r}.{suggestion(name, ranges)} Is it another model's?"
        )
    # A checkpoint that is restored without a template has a dictionary in each range's place.
    kept: Any = ranges[name]
    kept = Range(**kept) if isinstance(kept, Mapping) else Range(*kept)
    if jnp.shape(kept.upper) != shape:
        raise ValueError(
            f"The range of {name!r} has shape {jnp.shape(kept.upper)}, but this model needs "
            f"{shape}. Is it another model's?"
        )
    return jax.tree.map(lambda part: jnp.asarray(part, jnp.float32), kept)
