"""Chooses a basis from a weight alone, with no data.

Training keeps a layer's outputs in bounds, so its largest inputs tend to meet its smallest weights.
Scaling each row of the weight to one typical size therefore shrinks those inputs, and gives their
weights finer steps. A rotation then spreads the outliers that are left on either side.

Like `rounding`, this module sums integers, so that training and `convert` get the same basis.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays.basis import Basis
from jaxquant.arrays.rounding import SMALLEST_SCALE, noise_bits, to_groups
from jaxquant.arrays.spec import Spec
from jaxquant.ops.numerics import largest_magnitude

# Groups already confine an outlier, so a wide rotation only spreads it to more of them.
LARGEST_BLOCK, LARGEST_GROUPED_BLOCK = 256, 64
# Logarithms keep four bits of a float's fraction, so sums of a million fit 32 bits.
DROPPED_BITS, OCTAVE = 19, 16
# No row is scaled by more than two to this power.
MOST_OCTAVES = 5
# A row's typical size is at least its mean magnitude divided by two to this power.
FLOOR_OCTAVES = 2
# A matrix with this many columns, and this many for each row, is taken for a vocabulary's table.
TABLE_COLUMNS, TABLE_RATIO = 2048, 12
# A table's rows are compared on a sample of this many columns for each row. The sample is summed
# in chunks that are short enough for float32 to be exact.
SAMPLES_PER_ROW, CHUNK = 8, 1024


def block_for(spec: Spec, depth: int) -> int:
    """How many neighbouring inputs each rotation mixes."""
    return math.gcd(depth, LARGEST_GROUPED_BLOCK if spec.group_size else LARGEST_BLOCK)


def _random_signs(depth: int) -> Array:
    bits = noise_bits(jnp.arange(depth, dtype=jnp.uint32), jnp.uint32(0x9E3779B9))
    return jnp.where(bits & 0x100, -1.0, 1.0)


def choose_basis(w: Array, spec: Spec) -> Basis:
    """The basis in which to round float32 weights `[matrix, depth, column]`."""
    return basis_of(measure_rows(w, w.shape[1]), spec)


class RowStatistics(NamedTuple):
    """What a basis needs to know of each row, `[matrix, row, ...]`.

    Attributes:
        size: The logarithm of its typical magnitude, or zero if it holds only zeros.
        mean: For a vocabulary, what its columns have in common. A softmax ignores that, but
            rounding would spend its steps on it.
        sample: For a vocabulary, some of its columns as int8, in eighths of that size.
    """

    size: Array
    mean: Array | None
    sample: Array | None


def measure_rows(w: Array, depth: int) -> RowStatistics:
    """Measures some or all of the `depth` rows of each matrix, so that a file can go in chunks."""
    columns = w.shape[2]
    if columns < max(TABLE_COLUMNS, TABLE_RATIO * depth):
        return RowStatistics(_typical_size(w), None, None)
    mean = _row_means(w)
    w = w - mean[..., None].astype(jnp.float32)
    size, count = _typical_size(w), max(SAMPLES_PER_ROW * depth, TABLE_COLUMNS)
    inverse_step = 8 / jnp.maximum(_exponential(size), SMALLEST_SCALE * 8)
    steps = w[..., :: columns // count] * inverse_step[..., None]
    return RowStatistics(size, mean, jnp.clip(jnp.round(steps), -127, 127).astype(jnp.int8))


def basis_of(rows: RowStatistics, spec: Spec) -> Basis:
    """The basis that brings all rows to one size, and then rotates them."""
    size, depth = rows.size, rows.size.shape[1]
    if rows.sample is not None:
        size = jnp.where(size > 0, jnp.maximum(size + _unpredictable_share(rows.sample), 1), 0)
    typical, limit = _typical_size(_exponential(size))[:, None], MOST_OCTAVES * OCTAVE
    factors = _exponential(_logarithm(jnp.float32(1)) + jnp.clip(size - typical, -limit, limit))
    scale = (factors * _random_signs(depth)).astype(jnp.bfloat16)
    return Basis(scale, None, block_for(spec, depth)).centred(rows.mean)


def _unpredictable_share(sample: Array) -> Array:
    """The logarithm of the share of each row that the other rows cannot predict.

    An output head can cancel a large input with rows that offset each other, so a row may meet such
    an input although its own weights are not small.
    """

    def add(total: Array, chunk: Array) -> tuple[Array, None]:
        values = chunk.astype(jnp.float32)
        return total + jnp.matmul(values, values.mT, precision="highest"), None

    chunks = jnp.moveaxis(to_groups(sample, 2, CHUNK), 2, 0)
    moments, _ = lax.scan(add, add(jnp.float32(0), chunks[0])[0], chunks[1:])
    # One more step of noise in each sample keeps the moments invertible.
    identity = jnp.broadcast_to(jnp.eye(sample.shape[1], dtype=jnp.float32), moments.shape)
    root = jnp.linalg.cholesky(moments + sample.shape[2] * identity)
    inverse = lax.linalg.triangular_solve(root, identity, left_side=True, lower=True)
    shares = lax.rsqrt((inverse * inverse).sum(1) * sample.shape[2])
    return _logarithm(shares) - _logarithm(jnp.float32(16))


def _logarithm(x: Array) -> Array:
    """A float's leading bits are about the logarithm of its magnitude, in `OCTAVE`ths."""
    return (lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF) >> DROPPED_BITS


def _exponential(logarithm: Array) -> Array:
    return lax.bitcast_convert_type(logarithm << DROPPED_BITS, jnp.float32)


def _typical_size(x: Array) -> Array:
    """The logarithm of the geometric mean along the last axis, in which zeros do not count.

    A few outliers hardly move it. But if most values are negligible, the arithmetic mean sets a
    floor. Only five bits of that float sum are kept, so its order all but never matters.
    """
    sizes, starts = _logarithm(x).astype(jnp.uint32), (jnp.uint32(0), jnp.uint32(0), jnp.float32(0))
    terms = sizes, (sizes > 0).astype(jnp.uint32), abs(x) * 2.0 ** -x.shape[-1].bit_length()
    # As three reductions, XLA on a CPU would write their terms out.
    total, count, share = lax.reduce(terms, starts, partial(jax.tree.map, lax.add), (x.ndim - 1,))
    mean = (total // jnp.maximum(count, 1)).astype(jnp.int32)
    floor = share * (2.0 ** (x.shape[-1].bit_length() - FLOOR_OCTAVES) / x.shape[-1])
    return jnp.maximum(mean, _logarithm(floor))


def _row_means(w: Array) -> Array:
    """Each row's mean in bfloat16, from a sum of integers."""
    steps = 2**30 // w.shape[2]
    step = jnp.maximum(largest_magnitude(w, (2,)) * (1 / steps), SMALLEST_SCALE)
    total = jnp.round(w * (1 / step)).astype(jnp.int32).sum(2)
    # This truncates the bits, because XLA may drop a cast to bfloat16.
    mean = lax.bitcast_convert_type(total * (step[..., 0] * (1 / w.shape[2])), jnp.uint32)
    return lax.bitcast_convert_type((mean >> 16).astype(jnp.uint16), jnp.bfloat16)
