"""Ranges during a call: which one each site uses, and what the sites see."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxquant._compat import varying_axes
from jaxquant._errors import suggestion
from jaxquant.ranges import Observer, Range, Ranges, Seen
from jaxquant.ranges.observers import MASK_RATIO, mask_threshold
from jaxquant.ranges.range import as_range
from jaxquant.ranges.unset import are_disparate, or_extremes, with_gaps_filled
from jaxquant.ranges.weights import initial_range, joint_range, range_shape

if TYPE_CHECKING:
    from jaxquant.transform.plan import Plan
    from jaxquant.transform.sites import Weight
    from jaxquant.transform.static.points import StaticRange

# What each site has seen so far in a call. It is threaded through loops and branches.
SeenByRange = dict[str, Seen]
# The current position in each loop or stack of layers, by its key.
Indices = Mapping[Hashable, Array]


class Controls(NamedTuple):
    """What a call is given besides the function's own arguments.

    Attributes:
        ranges: The static and learned ranges.
        quantize: Whether to run in low precision. It may be traced.
        rounding_key: The random key for quantized gradients.
        observer: If given, the call updates the ranges with it.
        calibrating: Whether the call records a histogram for each range.
        starts_ranges: Whether a site that has no range yet gets an empty one, or is an error.
        may_be_unset: Whether the ranges may be those of Linen's `init`, of which none is set.
        without_padding: Puts NaN in the place of a value's padding, which then sets no range.
    """

    ranges: Ranges | None = None
    quantize: bool | Array = True
    rounding_key: Array | None = None
    observer: Observer | None = None
    calibrating: bool = False
    starts_ranges: bool = False
    may_be_unset: bool = False
    without_padding: Callable[[Array], Array] | None = None


@dataclass(frozen=True)
class Tracker:
    """The ranges of one call of a plan.

    A range is unset if its site has never seen anything but zeros. Such a site either takes the
    extremes of its own input, or borrows the widest range that is set.

    Attributes:
        plan: The call's plan.
        controls: The call's controls.
        ranges: The ranges at the start of the call.
        reads_inputs: Whether unset ranges take their input's extremes. That keeps layers from
            fusing, so a converted model does so only in branches.
        borrowed: Otherwise the ranges to use, with the unset ones replaced.
    """

    plan: "Plan"
    controls: Controls
    ranges: dict[str, Range]
    reads_inputs: bool
    borrowed: dict[str, Range]

    @classmethod
    def start(cls, plan: "Plan", controls: Controls) -> "Tracker":
        given = controls.ranges or {}
        may_start = controls.starts_ranges or controls.calibrating
        ranges = dict(given)
        for name, shape in plan.range_shapes().items():
            if name not in plan.static.open and (name in given or not may_start):
                ranges[name] = range_of(name, shape, given)
        for i, weight in plan.learned_weights().items():
            if weight.path not in given:
                ranges[weight.path] = initial_range(plan.arrays[i], weight.spec, weight.layout)
        statics = plan.static.in_use()
        for static in statics:
            ranges.setdefault(static.name, Range.empty(static.shape))
        if controls.observer or not any(w.is_stored for w in plan.weights.values()):
            return cls(plan, controls, ranges, True, {})
        filled = with_gaps_filled([ranges[s.name] for s in statics], tuple(s.spec for s in statics))
        return cls(plan, controls, ranges, False, {s.name: r for s, r in zip(statics, filled)})

    def nothing_seen(self) -> SeenByRange:
        if not (self.controls.observer or self.controls.calibrating):
            return {}
        statics = self.plan.static.in_use()
        return spread({s.name: Seen.nothing(s.shape, self.controls.calibrating) for s in statics})

    def are_all_set(self) -> Array:
        each = [self.ranges[s.name].is_set(s.spec).all() for s in self.plan.static.in_use()]
        return jnp.array(each, bool).all()

    def visit(
        self, static: "StaticRange", x: Array, indices: Indices, seen: SeenByRange, in_step: bool
    ) -> tuple[Range, SeenByRange]:
        """Returns the range to round `x` in, and `seen` updated with the extremes of `x`.

        Devices share their extremes only if they are `in_step`: all run this site equally often.
        """
        if self.plan.static.is_open(static):
            return Seen.of(x).as_range(), seen
        if not static.sources and static.name in seen:
            at = tuple(indices[key] for key, _ in static.layers)
            real = self.controls.without_padding(x) if self.controls.without_padding else x
            now = seen[static.name].merge(Seen.of(real, self.controls.calibrating), at)
            seen = {**seen, static.name: now}
        kept = self.current(static, indices, seen, in_step)
        if self._reads_input(static) and not self.controls.calibrating:
            kept = or_extremes(kept, x, static.spec)
        return kept, seen

    def current(
        self, static: "StaticRange", indices: Indices, seen: SeenByRange, in_step: bool
    ) -> Range:
        """A range as it stands, given what the call has seen so far."""
        return functools.reduce(Range.union, self._sources(static, indices, seen, in_step))

    def float_floor(
        self, static: "StaticRange", x: Array, kept: Range, indices: Indices, seen: SeenByRange
    ) -> Array:
        """The value up to which a scale table leaves `x` float.

        It spares masks. It is infinite for a concatenation whose parts no one scale can hold.
        """
        floor = jnp.minimum(mask_threshold(x.dtype), MASK_RATIO * kept.lower)
        if len(static.sources) < 2:
            return floor
        return jnp.where(are_disparate(self._sources(static, indices, seen, False)), jnp.inf, floor)

    def finish(self, seen: SeenByRange) -> tuple[dict[str, Range], SeenByRange]:
        """The ranges after the call, and all that it saw."""
        observer = self.controls.observer
        seen = gather(seen, observer.axes(manual_axes()) if observer else manual_axes())
        ranges = dict(self.ranges)
        if observer:
            for static in self.plan.static.in_use():
                name = static.name
                ranges[name] = observer.update(ranges[name], seen[name], static.spec)
        return lax.stop_gradient(ranges), seen

    def _reads_input(self, static: "StaticRange") -> bool:
        return self.reads_inputs or self.plan.static.is_conditional(static)

    def _sources(
        self, static: "StaticRange", indices: Indices, seen: SeenByRange, in_step: bool
    ) -> list[Range]:
        ranges, found = self.ranges if self._reads_input(static) else self.borrowed, []
        for name in static.passed_on().sources:
            own = self.plan.static.kept[name]
            at = tuple(indices[key] for key, _ in own.layers)
            kept, now = jax.tree.map(lambda part, at=at: part[at], (ranges[name], seen.get(name)))
            if observer := self.controls.observer:
                axes = observer.axes(manual_axes()) if in_step else ()
                kept = observer.update(kept, now.across(axes), own.spec)
            found.append(kept)
        return found


def manual_axes() -> tuple[str, ...]:
    """The mesh axes of the enclosing `shard_map`s."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def spread(seen: SeenByRange) -> SeenByRange:
    """Lets each device of a `shard_map` record its own extremes."""

    def vary(x: Array) -> Array:
        shared = tuple(axis for axis in manual_axes() if axis not in varying_axes(x))
        return lax.pcast(x, shared, to="varying")

    return jax.tree.map(vary, seen)


def gather(seen: SeenByRange, axes: Iterable[Hashable]) -> SeenByRange:
    """Merges the extremes that the devices along these axes have recorded."""
    return {name: each.across(tuple(axes)) for name, each in seen.items()}


def weight_range(
    i: int, plans: Mapping[int, "Weight"], leaves: Sequence[Array], ranges: Ranges
) -> Range | None:
    """The learned or shared range that a weight is rounded in, or None if it takes its extremes."""
    weight = plans[i]
    assert weight.spec
    if weight.bounds:
        lower, upper = (jnp.asarray(leaves[j], jnp.float32) for j in weight.bounds)
        return Range(lower, upper, jnp.ones_like(upper))
    if weight.spec.learn:
        return range_of(weight.path, range_shape(weight.spec, weight.layout), ranges)
    if weight.partner is None:
        return None
    pair = ((jnp.asarray(leaves[j]), plans[j].layout) for j in (i, weight.partner))
    return joint_range(weight.spec, *pair)


def range_of(name: str, shape: tuple[int, ...], ranges: Ranges) -> Range:
    """Looks up one of the user's ranges, and checks its shape."""
    if not ranges:
        raise ValueError(
            f"This recipe keeps a range for {name!r}, but the call got no ranges. "
            "Pass ranges= from jq.calibrate or jq.observe."
        )
    if name not in ranges:
        hint = suggestion(name, ranges)
        raise ValueError(f"ranges has no {name!r}.{hint} Is it another model's?")
    kept = as_range(ranges[name])
    if jnp.shape(kept.upper) != shape:
        raise ValueError(
            f"The range of {name!r} has shape {jnp.shape(kept.upper)}, but this model needs "
            f"{shape}. Is it another model's?"
        )
    return jax.tree.map(lambda part: jnp.asarray(part, jnp.float32), kept)
