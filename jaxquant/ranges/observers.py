"""What a site saw in a call, and how that moves its range."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxquant._errors import unknown
from jaxquant.arrays import Spec
from jaxquant.ranges.range import SETTLED, Range

METHODS = ("moving_average", "min_max", "window")

# Values this low are attention masks, and no range should try to hold them.
MASK_BELOW = -1e8
# But only if they are also this many times the largest value, or they may be ordinary ones.
MASK_RATIO = 16

# A histogram has a bin for each value of a float32's top 16 bits. Such bins fit any range, so the
# counts never need to be rebinned, and cannot depend on the order of the batches.
BINS = 2**16


def mask_threshold(dtype: jnp.dtype) -> float:
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize == 1:
        return -jnp.inf
    return max(MASK_BELOW, float(jnp.finfo(dtype).min) / 2)


class Seen(NamedTuple):
    """The extremes of some values and zero. `upper` is negative if there were none but NaN."""

    lower: Array
    upper: Array
    histogram: Array | None

    @classmethod
    def nothing(cls, shape: tuple[int, ...], with_histogram: bool) -> "Seen":
        histogram = jnp.zeros((*shape, BINS), jnp.int32) if with_histogram else None
        return cls(jnp.zeros(shape, jnp.float32), jnp.full(shape, -1, jnp.float32), histogram)

    @classmethod
    def of(cls, x: Array, with_histogram: bool = False) -> "Seen":
        if x.size == 0:
            return cls.nothing((), with_histogram)
        mask_below = mask_threshold(x.dtype)
        x = lax.stop_gradient(x).astype(jnp.float32)
        upper = jnp.where(x == x, jnp.where((x > 0) & (x < jnp.inf), x, 0), -1).max()
        x = jnp.where((x > jnp.minimum(mask_below, -MASK_RATIO * upper)) & (x <= upper), x, 0)
        histogram = None
        if with_histogram:
            bins = (lax.bitcast_convert_type(x, jnp.uint32) >> 16).astype(jnp.int32)
            histogram = jnp.zeros(BINS, jnp.int32).at[bins].add(1, mode="promise_in_bounds")
        return cls(jnp.minimum(x.min(), 0), upper, histogram)

    def as_range(self) -> Range:
        return Range(self.lower, jnp.maximum(self.upper, 0), jnp.ones_like(self.upper))

    def cleared(self) -> "Seen":
        return Seen.nothing(self.upper.shape, self.histogram is not None)

    def merge(self, other: "Seen", at: tuple[Array, ...] = ()) -> "Seen":
        def update(combine: Callable[..., Array], own: Array, new: Any) -> Array:
            # A scatter with no indices can crash XLA's compiler inside `shard_map`.
            return own.at[at].set(combine(own[at], new)) if at else combine(own, new)

        return Seen(
            update(jnp.minimum, self.lower, other.lower),
            update(jnp.maximum, self.upper, other.upper),
            None if self.histogram is None else update(jnp.add, self.histogram, other.histogram),
        )

    def across(self, axes: tuple[Hashable, ...]) -> "Seen":
        """Merged over the devices, or the `vmap`, of these named axes."""
        if not axes:
            return self
        histogram = None if self.histogram is None else lax.psum(self.histogram, axes)
        return Seen(lax.pmin(self.lower, axes), lax.pmax(self.upper, axes), histogram)


@dataclass(frozen=True)
class Observer:
    """A policy for tracking activation ranges during training.

    Attributes:
        method: `"moving_average"` of each batch's extremes, `"min_max"` of all batches, or
            `"window"` for the extremes of the latest ones.
        decay: The factor by which a batch's weight in the moving average falls at each step. The
            weights sum to one.
        window: How many batches the window holds.
        axis_name: A `vmap` axis to merge over. The axes of a `shard_map` or `pmap` always are.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> layer = jq.nnx.FakeQuant(observer=jq.Observer("min_max"))
        >>> outputs = [layer(jnp.array([peak])) for peak in (5.0, 2.0)]
        >>> float(layer.quant_ranges.get_value().upper)
        5.0
    """

    method: str = "moving_average"
    decay: float = 0.99
    window: int = 16
    axis_name: Hashable | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise unknown("observer", self.method, METHODS)
        if not 0 <= self.decay <= 1:
            raise ValueError(f"decay must be from 0 to 1, got {self.decay!r}.")
        if not isinstance(self.window, int) or self.window < 1:
            raise ValueError(f"window must be a positive int, got {self.window!r}.")

    def axes(self, mesh_axes: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
        """Lists the named axes over which a batch's extremes are merged.

        Args:
            mesh_axes: The axes of the enclosing `shard_map` or `pmap`.

        Returns:
            Those axes, and `axis_name` if there is one.

        Examples:
            >>> import jaxquant as jq
            >>> jq.Observer(axis_name="batch").axes(("data",))
            ('data', 'batch')
        """
        is_own = self.axis_name is not None and self.axis_name not in mesh_axes
        return (*mesh_axes, self.axis_name) if is_own else mesh_axes

    def empty_range(self) -> Range:
        """Makes a range that has seen no data.

        Returns:
            A `Range` with the pytree structure that `update` keeps.

        Examples:
            >>> import jaxquant as jq
            >>> jq.Observer("window", window=4).empty_range().history.shape
            (4, 2)
        """
        history = jnp.zeros((self.window, 2), jnp.float32) if self.method == "window" else None
        return Range.empty()._replace(history=history)

    def update(self, old: Range, seen: Seen, spec: Spec) -> Range:
        """Updates a range with one batch's extremes. A learned range is only initialized.

        Args:
            old: The range so far.
            seen: The batch's extremes.
            spec: The format that the range is for.

        Returns:
            The new range.
        """
        is_new = (old.weight == 0) | ((old.lower == old.upper) & (spec.learn is not None))
        batch = jnp.stack(Range(seen.lower, seen.upper, old.weight).bounds(spec), axis=-1)
        before = jnp.where(is_new[..., None], batch, jnp.stack([old.lower, old.upper], axis=-1))
        count = jnp.where(is_new, 0, old.weight)
        weight, history = jnp.minimum(count + 1, SETTLED), old.history
        moves = (seen.upper >= 0) & (is_new | (spec.learn is None))
        if self.method == "moving_average":
            weight = jnp.minimum(self.decay * count + 1, 1 / max(1 - self.decay, 1 / SETTLED))
            after = before + (batch - before) / weight[..., None]
        elif self.method == "min_max":
            after = _widest(jnp.stack([before, batch], axis=-2))
        else:
            filled = jnp.repeat(before[..., None, :], self.window, axis=-2)
            past = history if history is not None and history.shape == filled.shape else filled
            past = jnp.where(is_new[..., None, None], filled, past)
            shifted = jnp.concatenate([past[..., 1:, :], batch[..., None, :]], axis=-2)
            after, history = _widest(shifted), jnp.where(moves[..., None, None], shifted, past)
        new = zip((after[..., 0], after[..., 1], weight), old[:3])
        lower, upper, weight = (jnp.where(moves, value, kept) for value, kept in new)
        return Range(lower, upper, weight, history)


def _widest(bounds: Array) -> Array:
    return jnp.stack([bounds[..., 0].min(-1), bounds[..., 1].max(-1)], axis=-1)
