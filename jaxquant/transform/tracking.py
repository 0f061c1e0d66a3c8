"""Ranges during a call: which one each site uses, and what the sites see."""

import functools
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
        for static in plan.static.kept.values():
            ranges.setdefault(static.name, Range.empty(static.shape))
        return cls(plan, controls, ranges)

    def nothing_seen(self) -> Sightings:
        if not (self.controls.observer or self.controls.calibrating):
            return {}
        statics = self.plan.static.kept.values()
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
        if static.sources or static.name not in seen:
            return self.current(static, indices, seen, in_step), seen
        at = tuple(indices[key] for key, _ in static.layers)
        now = seen[static.name].merge(Seen.of(x, self.controls.calibrating), at)
        seen = {**seen, static.name: now}
        return self.current(static, indices, seen, in_step), seen

    def current(
        self, static: Any, indices: Mapping[Hashable, Array], seen: Sightings, in_step: bool
    ) -> Range:
        """A range as it stands, given what the call has seen so far."""
        ranges = []
        for name in static.passed_on().sources:
            own = self.plan.static.kept[name]
            at = tuple(indices[key] for key, _ in own.layers)
            kept, now = jax.tree.map(
                lambda part, at=at: part[at], (self.ranges[name], seen.get(name))
            )
            if observer := self.controls.observer:
                axes = observer.axes(manual_axes()) if in_step else ()
                kept = observer.update(kept, now.across(axes), own.spec)
            ranges.append(kept)
        return functools.reduce(Range.union, ranges)

    def finish(self, seen: Sightings) -> tuple[dict[str, Range], Sightings]:
        """The ranges after the call, and all that it saw."""
        observer = self.controls.observer
        seen = gather(seen, observer.axes(manual_axes()) if observer else manual_axes())
        ranges = dict(self.ranges)
        if observer:
            for static in self.plan.static.kept.values():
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


def weight_range(i: int, plans: Mapping[int, Any], leaves: Any, ranges: Ranges) -> Range | None:
    """The range that a float weight is rounded in, unless it simply takes its own."""
    weight = plans[i]
    if weight.spec.learn:
        return range_of(weight.path, weights.range_shape(weight.spec, weight.layout), ranges)
    if weight.partner is None:
        return None
    pair = ((jnp.asarray(leaves[j]), plans[j].layout) for j in (i, weight.partner))
    return weights.joint_range(weight.spec, *pair)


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
