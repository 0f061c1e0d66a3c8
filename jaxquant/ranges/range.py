"""A kept range, the grid that it stands for, and the gradients that train it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays import Spec
from jaxquant.arrays.formats import Integer
from jaxquant.arrays.rounding import Grid, grid_for_range, saturate
from jaxquant.native.primitive import Operation
from jaxquant.ops.derivatives import straight_through
from jaxquant.ops.fake_quant import clip_to_range

# The largest `Range.weight`. Beyond it, float32 could not count one more batch.
SETTLED = 2.0**24


class Range(NamedTuple):
    """The interval that a tensor is quantized to, as calibrated, observed or learned.

    The fields are scalars, or have an axis for each stack of layers.

    Attributes:
        lower: The lower bound.
        upper: The upper bound.
        weight: How many batches the bounds stand for. At zero, the next batch replaces them. None
            leaves the range open: calibration found no bounds that serve, so a product's input
            takes each call's extremes, and a value between layers stays float.
        history: A sliding window's bounds, `[..., window, 2]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> kept = jq.Range(lower=jnp.array(-1.0), upper=jnp.array(6.0), weight=jnp.array(1.0))
        >>> [float(bound) for bound in kept.bounds(jq.Spec("int8"))]
        [-6.0, 6.0]
    """

    lower: Array
    upper: Array
    weight: Any
    history: Array | None = None

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> "Range":
        """Makes a range that has seen no data.

        Args:
            shape: The sizes of any stacks of layers.

        Returns:
            A range whose bounds and weight are zero.

        Examples:
            >>> import jaxquant as jq
            >>> jq.Range.empty((2,)).upper.tolist()
            [0.0, 0.0]
        """
        return cls(*(jnp.zeros(shape, jnp.float32) for _ in range(3)))

    def union(self, other: "Range") -> "Range":
        """Finds the smallest range that holds this one and another.

        Args:
            other: The other range.

        Returns:
            A range with the outer bounds, the smaller weight and no history.

        Examples:
            >>> import jaxquant as jq
            >>> float(jq.Range(-1.0, 2.0, 1).union(jq.Range(0.0, 5.0, 1)).upper)
            5.0
        """
        lower, upper = jnp.minimum(self.lower, other.lower), jnp.maximum(self.upper, other.upper)
        return Range(lower, upper, jnp.minimum(self.weight, other.weight))

    def is_set(self, spec: Spec) -> Array:
        """Tells whether data has set the bounds, or for a learned range, an optimizer.

        Args:
            spec: The format that the range is for.

        Returns:
            A boolean array of the bounds' shape.

        Examples:
            >>> import jaxquant as jq
            >>> bool(jq.Range.empty().is_set(jq.Spec("int8")))
            False
        """
        return (self.lower < self.upper) & ((self.weight > 0) | (spec.learn is not None))

    def bounds(self, spec: Spec) -> tuple[Array, Array]:
        """Widens the bounds to include zero and, for a symmetric format, to be symmetric.

        Args:
            spec: The format that the range is for.

        Returns:
            The lower and upper bounds, in float32.

        Examples:
            >>> import jaxquant as jq
            >>> [float(x) for x in jq.Range(2.0, 5.0, 1).bounds(jq.Spec("int8", symmetric=False))]
            [0.0, 5.0]
        """
        lower, upper = (jnp.asarray(bound, jnp.float32) for bound in (self.lower, self.upper))
        if spec.symmetric:
            largest = jnp.maximum(abs(lower), abs(upper))
            return -largest, largest
        return jnp.where(lower > 0, 0, lower), jnp.where(upper < 0, 0, upper)

    def grid(self, spec: Spec, is_stored: bool = False) -> Grid:
        """Computes the scale and zero point that cover the range.

        Args:
            spec: The number format.
            is_stored: Whether to round the scale to the dtype that a stored weight keeps it in.

        Returns:
            The scale and zero point. If the range has never seen a value, the scale is NaN, since
            any number would be a guess.

        Examples:
            >>> import jaxquant as jq
            >>> float(jq.Range(-254.0, 254.0, 1).grid(jq.Spec("int8")).scale)
            2.0
        """
        lower, upper = lax.stop_gradient(self.bounds(spec))
        grid = grid_for_range(lower, upper, spec, is_stored)
        is_known = (self.weight > 0) | (lower < upper)
        return grid._replace(scale=jnp.where(is_known, grid.scale, jnp.nan))

    def with_gradients(self, x: Array, spec: Spec) -> Array:
        """Gives values the gradients of fake quantization, without rounding them.

        Args:
            x: A float array. Vector bounds go along its last axis.
            spec: The number format, whose `learn` chooses the gradients.

        Returns:
            An array equal to `x`.

        Examples:
            >>> import jax
            >>> import jaxquant as jq
            >>> jax.grad(jq.Range(-1.0, 1.0, 1).with_gradients)(9.0, jq.Spec("int8")).item()
            0.0
        """
        lower, upper = self.bounds(spec)
        if spec.learn == "step":
            surrogate = _learned_step(x.astype(jnp.float32), lower, upper, spec)
        elif isinstance(spec.levels, Integer):
            surrogate = clip_to_range(
                x.astype(jnp.float32), lower, upper, spec.bits, spec.symmetric
            )
        else:
            surrogate = jnp.clip(x.astype(jnp.float32), lower, upper)
        return straight_through(x, surrogate.astype(x.dtype))

    def fake_quantize(self, x: Array, spec: Spec) -> Array:
        """Rounds values to the range's levels, with straight-through gradients.

        Args:
            x: A float array.
            spec: The number format.

        Returns:
            The rounded values, in the shape and dtype of `x`.

        Examples:
            >>> import jax.numpy as jnp
            >>> import jaxquant as jq
            >>> x = jnp.array([2.4, 9.0])
            >>> jq.Range(-7.0, 7.0, 1).fake_quantize(x, jq.Spec("int4")).tolist()
            [2.0, 7.0]
        """
        return round_above(self, x, spec, None)


Ranges = Mapping[str, Range]


def round_above(kept: Range, x: Array, spec: Spec, floor: Array | None) -> Array:
    """`kept.fake_quantize`, except that values up to a `floor` stay as they are."""
    (rounded,) = ROUND_TO_GRID(*lax.stop_gradient((x, kept.grid(spec), floor)), spec=spec)
    surrogate = kept.with_gradients(x, spec)
    return straight_through(rounded, _above(floor, x, surrogate))


def _round_to_grid(x: Array, grid: Grid, floor: Array | None, spec: Spec) -> list[Array]:
    return [_above(floor, x, saturate(grid.round(x, spec), x.dtype))]


def _above(floor: Array | None, x: Array, rounded: Array) -> Array:
    return rounded if floor is None else jnp.where(x <= floor, x, rounded)


# A primitive, so that exporters can write it as their own quantizer.
ROUND_TO_GRID = Operation("round_to_grid", _round_to_grid)


def as_range(kept: Any) -> Range:
    """A checkpoint that is restored without a template has a dictionary in each range's place."""
    return Range(**kept) if isinstance(kept, Mapping) else Range(*kept)


def _learned_step(x: Array, lower: Array, upper: Array, spec: Spec) -> Array:
    """LSQ (Esser et al., 2020): each element, clipped or not, pulls on the step size."""
    top = 2**spec.bits - 1
    step = upper / spec.levels.largest if spec.symmetric else (upper - lower) / top
    step = jnp.where(step > 0, step, 1)
    # The paper's factor, which keeps these gradients in proportion to the weights'.
    damping = 1 / math.sqrt(max(x.size // step.size, 1) * spec.levels.largest)
    step, lower = (straight_through(value, value * damping) for value in (step, lower))
    zero_point = spec.levels.zero if spec.symmetric else _round_through(-lower / step)
    steps = jnp.clip(x / step, spec.lowest_code - zero_point, top - zero_point)
    return _round_through(steps) * step


def _round_through(x: Array) -> Array:
    return straight_through(jnp.round(x), x)
