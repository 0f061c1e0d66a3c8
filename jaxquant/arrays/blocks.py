"""The scales of GGUF's formats: float16 numbers, or small multiples of one for each block."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays.formats import Blocked
from jaxquant.arrays.spec import Spec
from jaxquant.arrays.tiles import pad_to_multiple

_HALF = jnp.finfo(jnp.float16)


class Units(NamedTuple):
    """For each group, the float16 numbers of which its scale and its minimum are multiples."""

    scale: Array
    minimum: Array


def block_units(lower: Array, upper: Array, spec: Spec) -> Units | None:
    """The units of each group's block, or None unless the format is `Blocked`.

    `lower` and `upper` are the groups' extremes, `[matrix, group, 1, column]`.
    """
    levels = spec.levels
    if not isinstance(levels, Blocked):
        return None

    def unit(wanted: Array) -> Array:
        count, groups, _, columns = wanted.shape
        padded = pad_to_multiple(wanted, 1, levels.groups)
        blocks = padded.reshape(count, -1, levels.groups, 1, columns)
        units = round_up_to_float16(blocks.max(2) * (1 / levels.largest_multiple))
        return units.repeat(levels.groups, 1)[:, :groups]

    scale, minimum = unit((upper - lower) * (1 / (2**spec.bits - 1))), unit(-lower)
    # `store` looks for overflow only in the scales, so an infinite minimum must show there.
    return Units(jnp.where(jnp.isinf(minimum), minimum, scale), minimum)


def on_units(
    scale: Array, lower: Array, upper: Array, units: Units, levels: Blocked
) -> tuple[Array, Array]:
    """The nearest scale that the units allow, and a zero point that centres it on the range."""

    def multiple(x: Array, unit: Array, least: int) -> Array:
        return jnp.clip(jnp.round(x * (1 / unit)), least, levels.largest_multiple) * unit

    scale = multiple(scale, units.scale, 1)
    # These products are exact, so it does not matter whether XLA fuses them with the sums.
    centred = scale * (levels.zero - 0.5) - (lower * 0.5 + upper * 0.5)
    # With no minimum, a group of zeros is exact.
    return scale, multiple(jnp.where(lower < 0, centred, 0), units.minimum, 0) * (1 / scale)


def round_up_to_float16(x: Array) -> Array:
    """The least positive float16 that is at least `x`, as a float32.

    It works on the bits, because XLA may drop a cast to float16 that is later undone.
    """
    tiny, spare = float(_HALF.smallest_subnormal), 23 - _HALF.nmant
    bits = (lax.bitcast_convert_type(x, jnp.uint32) + (2**spare - 1)) >> spare << spare
    normal = lax.bitcast_convert_type(bits, jnp.float32)
    subnormal = jnp.maximum(jnp.ceil(x * (1 / tiny)), 1) * tiny
    is_normal = x >= float(_HALF.smallest_normal)
    return jnp.where(x > float(_HALF.max), jnp.inf, jnp.where(is_normal, normal, subnormal))
