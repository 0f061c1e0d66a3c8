"""Chooses scales and rounds to codes, for weights and activations, in training and inference.

Nothing here adds to an inexact product or sums floats, so the result does not depend on how XLA
fuses it: a weight gets the same codes in a training step as in `convert`.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxquant.arrays.blocks import Units, block_units, on_units, round_up_to_float16
from jaxquant.arrays.formats import E4M3, Blocked, Table
from jaxquant.arrays.spec import Spec
from jaxquant.arrays.tiles import pad_to_multiple
from jaxquant.ops.numerics import largest_magnitude

# An all-zero group gets this scale, whose reciprocal is still finite.
SMALLEST_SCALE = 2.0**-125
# Past this the reciprocal is subnormal, and XLA takes it for zero.
LARGEST_SCALE = 2.0**126

NOISE_BITS = 16
# A search measures errors in whole fractions of a step, of which there are this many.
ERROR_RESOLUTION = 32

# A search tries scales that put the extreme value this many steps past the last level. Clipping
# harder lowers the weights' error but raises a model's: its largest weights matter most.
OVERSHOOTS = (-1.0, -0.8, -0.6, -0.4, -0.2, 0.0, 0.2)
# After a rotation no weight matters more than the others, so the search may clip harder.
ROTATED_OVERSHOOTS = (-0.6, -0.3, 0.0, 0.2, 0.4, 0.7, 1.0)


class Grid(NamedTuple):
    """The levels `(code - zero_point) * scale`."""

    scale: Array
    zero_point: Array | int

    def encode(self, x: Array, spec: Spec, noise: Array | None = None) -> Array:
        """The code of the level nearest to each value, as a float."""
        return spec.levels.encode(x * (1 / self.scale), self.zero_point, spec.lowest_code, noise)

    def decode(self, codes: Array, spec: Spec) -> Array:
        return spec.levels.decode(codes, self.zero_point) * self.scale

    def round(self, x: Array, spec: Spec, noise: Array | None = None) -> Array:
        """The level nearest to each value, in float32. NaN stays NaN."""
        x = x.astype(jnp.float32)
        y = self.decode(self.encode(x, spec, noise), spec)
        # The other formats' codes, as floats, carry NaN themselves.
        return jnp.where(x == x, y, x) if isinstance(spec.levels, Table) else y


def noise_bits(positions: Any, seed: Any) -> Any:
    """Hashes uint32 positions to `NOISE_BITS` random bits each.

    It takes JAX arrays or a kernel's vectors. JAX's own generators would cost more than a matmul.
    """
    bits = (positions ^ seed) * 0x2C1B3C6D
    bits = (bits ^ (bits >> 15) ^ (seed >> 7)) * 0x297A2D39
    return (bits ^ (bits >> 14)) * 0x7FEB352D >> 32 - NOISE_BITS


def uniform_noise(shape: tuple[int, ...], seed: Array) -> Array:
    positions = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return noise_bits(positions, seed).astype(jnp.float32) * 2.0**-NOISE_BITS


def to_groups(x: Array, axis: int, length: int) -> Array:
    """Splits `axis` into groups and their members, padding the last group with zeros."""
    axis %= x.ndim
    x = pad_to_multiple(x, axis, length)
    return x.reshape(*x.shape[:axis], x.shape[axis] // length, length, *x.shape[axis + 1 :])


def from_groups(groups: Array, axis: int, size: int) -> Array:
    """The inverse of `to_groups`, for an axis of this `size`."""
    axis %= groups.ndim - 1
    return lax.slice_in_dim(lax.collapse(groups, axis, axis + 2), 0, size, axis=axis)


def fit_grid(x: Array, axes: tuple[int, ...], spec: Spec, is_stored: bool = False) -> Grid:
    """Chooses a grid for the values that `axes` run over, with those axes kept.

    If it `is_stored` with a weight, its scale is one that the spec's `scale_dtype` holds exactly.
    """
    if spec.per_tensor and not is_stored:  # A NaN in one row must not reach the other rows.
        x = jnp.where(x == x, x, 0)
    peak = largest_magnitude(x, axes)
    if spec.symmetric and not spec.search:
        return grid_for_range(-peak, peak, spec, is_stored)
    lower, upper = (jnp.where(peak == peak, extreme, peak) for extreme in extremes(x, axes))
    if not spec.search:
        return grid_for_range(lower, upper, spec, is_stored)

    units = block_units(lower, upper, spec) if is_stored else None
    best = jnp.ones_like(upper)
    least = jnp.full_like(upper, jnp.inf)
    for factor in search_factors(spec):
        grid = scaled_grid(lower, upper, factor, spec, is_stored, units)
        error = _error(x, axes, spec, grid) * (grid.scale / units.scale if units else factor) ** 2
        best, least = jnp.where(error < least, factor, best), jnp.minimum(error, least)
    return scaled_grid(lower, upper, best, spec, is_stored, units)


def extremes(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The bounds of the smallest range that holds the values and zero, with `axes` kept."""
    return x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)


def search_factors(spec: Spec) -> list[float]:
    """The values of `scaled_grid`'s `factor` that a search tries."""
    overshoots = ROTATED_OVERSHOOTS if spec.rotate else OVERSHOOTS
    return [spec.levels.zero / (spec.levels.zero + steps) for steps in overshoots]


def scaled_grid(
    lower: Array,
    upper: Array,
    factor: ArrayLike,
    spec: Spec,
    is_stored: bool,
    units: Units | None = None,
) -> Grid:
    """One candidate grid of a search, whose scale is `factor` times a base.

    At a factor of one, the extreme value is half the codes away from zero. A weight in a `Blocked`
    format needs the `units` that `block_units` gives.
    """
    if not spec.symmetric:
        span = (upper * 0.5 - lower * 0.5) * (1 / spec.levels.zero)
        if is_stored and isinstance(spec.levels, Blocked):
            assert units
            return Grid(*on_units(span * factor, lower, upper, units, spec.levels))
        return _with_zero_point(_storable(span * factor, spec, is_stored), lower, spec)
    # There is one more negative level than positive: a signed scale gives it to the extreme.
    scale = _storable(jnp.maximum(upper, -lower) * (1 / spec.levels.zero) * factor, spec, is_stored)
    return Grid(jnp.where(upper > -lower, -scale, scale), spec.levels.zero)


def grid_for_range(lower: Array, upper: Array, spec: Spec, is_stored: bool = False) -> Grid:
    """The finest grid that spans a range which includes zero."""
    if spec.symmetric:
        scale = _symmetric_scale(jnp.maximum(upper, -lower), spec)
        return Grid(_storable(scale, spec, is_stored), spec.levels.zero)
    # Halving first keeps the widest float32 range finite.
    scale = _storable((upper * 0.5 - lower * 0.5) * (2 / (2**spec.bits - 1)), spec, is_stored)
    return _with_zero_point(scale, lower, spec)


def round_rows(
    x: Array, spec: Spec, grid: Grid | None = None, group: int = 0
) -> tuple[Array, Grid]:
    """Rounds activations `[..., row, depth]` to codes `[..., row, group, member]`.

    A static `grid` of shape `[...]` is used as it is; otherwise each group gets its own. A nonzero
    `group` takes the place of the spec's group size. It returns the codes and their grid.
    """
    groups = to_groups(x.astype(jnp.float32), -1, group or spec.group_length(x.shape[-1]))
    if grid is None and not spec.per_tensor:
        grid = fit_grid(groups, (-1,), spec)
    else:
        grid = grid and Grid(*(jnp.asarray(part)[..., None, None, None] for part in grid))
        scale, zero_point = grid or fit_grid(groups, (-3, -2, -1), spec)
        # A code cannot be NaN, so the scale says that its group is.
        grid = Grid(jnp.where(jnp.isnan(groups).any(-1, keepdims=True), jnp.nan, scale), zero_point)
    return grid.encode(groups, spec), grid


def fake_quantize_rows(x: Array, spec: Spec, grid: Grid | None = None) -> Array:
    """The float32 values that `round_rows` stands for."""
    codes, grid = round_rows(x, spec, grid)
    return from_groups(grid.decode(codes, spec), -1, x.shape[-1])


def saturate(x: Array, dtype: jnp.dtype) -> Array:
    """Casts dequantized values, of which the outermost may lie just past float16's range."""
    largest = float(jnp.finfo(dtype).max)
    return (jnp.clip(x, -largest, largest) if dtype.itemsize < 4 else x).astype(dtype)


def matrix_scale(scales: Array) -> Array:
    """The unit of each matrix's E4M3 scales, such that its largest scale is E4M3's largest."""
    unit = largest_magnitude(scales, tuple(range(1, scales.ndim))) * (1 / E4M3.largest)
    return jnp.where(unit < SMALLEST_SCALE * 2**9, SMALLEST_SCALE * 2**9, unit)


def _symmetric_scale(peak: Array, spec: Spec) -> Array:
    largest = spec.levels.largest
    if spec.scale_dtype == jnp.float8_e8m0fnu:
        # As the microscaling specification has it, though this may clip the peak by a quarter.
        power = lax.bitcast_convert_type(
            lax.bitcast_convert_type(peak, jnp.uint32) >> 23 << 23, jnp.float32
        )
        return jnp.where(peak == peak, power, peak) * 2.0 ** -math.floor(math.log2(largest))
    scale = peak * (1 / largest)
    if spec.scale_dtype != jnp.float8_e4m3fn:
        return scale
    unit = matrix_scale(scale)
    return jnp.maximum(E4M3.decode(E4M3.encode(scale / unit, 0, 0, None), 0), 2.0**-9) * unit


def _with_zero_point(scale: Array, lower: Array, spec: Spec) -> Grid:
    return Grid(scale, jnp.minimum(jnp.round(-lower * (1 / scale)), 2**spec.bits - 1))


def _storable(scale: Array, spec: Spec, is_stored: bool) -> Array:
    """Raises a scale to at least the smallest, and to one that a weight can store exactly."""
    scale = jnp.where(scale < SMALLEST_SCALE, SMALLEST_SCALE, scale)
    if is_stored and spec.scale_dtype == jnp.float16:
        return round_up_to_float16(scale)
    if not is_stored or spec.scale_dtype != jnp.bfloat16:
        return scale
    # Rounding up clips nothing. It works on the bits, because XLA may drop a cast to bfloat16.
    bits = (lax.bitcast_convert_type(scale, jnp.uint32) + 0xFFFF) >> 16 << 16
    return jnp.where(scale == scale, lax.bitcast_convert_type(bits, jnp.float32), scale)


def _error(x: Array, axes: tuple[int, ...], spec: Spec, grid: Grid) -> Array:
    """The squared error in units of the scale, summed as integers so that order cannot matter."""
    steps = jnp.round(x * (ERROR_RESOLUTION / grid.scale))
    miss = jnp.abs(steps - (grid.encode(x, spec) - grid.zero_point) * ERROR_RESOLUTION)
    count = x.size // grid.scale.size
    squares = jnp.minimum(miss * miss, 2**30 // count).astype(jnp.int32)
    return squares.sum(axes, keepdims=True).astype(jnp.float32)
