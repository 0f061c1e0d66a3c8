"""Chooses how a GPU multiplies: few rows are bound by memory, and many by the matrix units."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import from_tiles, pad_to_multiple
from jaxquant.arrays.rounding import Grid, fake_quantize_rows, round_rows
from jaxquant.kernels import plain
from jaxquant.kernels.cuda.few_rows import FewRows
from jaxquant.kernels.cuda.tiles import STEP, TileReader
from jaxquant.kernels.cuda.unpack import Unpack

# With more, unpacking the whole matrix for XLA's own product is faster.
MOST_FEW_ROWS = 96


def matmul(
    x: Array,
    weights: Matrices,
    index: Array,
    grid: Grid | None,
    activations: Spec | None,
    precise: bool,
    dtype: Any,
    reader: TileReader | None,
) -> Array:
    """What `kernels.matmul` means, for float32 or bfloat16 `x`. With no `reader`, in XLA alone."""
    is_few = reader and x.shape[1] <= MOST_FEW_ROWS
    # Rescaling the sums of every group would cost more than 8-bit products save.
    if activations and not is_few and _is_one_narrow_product(weights, activations):
        if reader and weights.spec.bits == 8 and weights.spec.symmetric:
            return _narrow(x, weights, index, grid, activations, reader, dtype)
        return plain.matmul(x, weights.take(index), activations, precise, grid)
    if activations:
        x = fake_quantize_rows(x, activations, grid).astype(x.dtype)
    if reader and is_few:
        return FewRows.of(reader, x, weights.columns, precise, dtype)(x, weights, index)
    if reader:
        x, values = pad_to_multiple(x, 2, STEP), Unpack(reader, x.dtype.name)(weights, index).mT
    else:
        values = weights.take(index).dequantize().astype(x.dtype)
    precision = lax.Precision.HIGHEST if precise else None
    y = jnp.matmul(x, values, precision=precision, preferred_element_type=jnp.result_type(x, dtype))
    return y[..., : weights.columns]


def _is_one_narrow_product(weights: Matrices, activations: Spec) -> bool:
    groups = [spec.group_length(weights.depth) for spec in (weights.spec, activations)]
    is_whole = min(groups) == weights.depth <= plain.LONGEST_SPAN
    return is_whole and plain.has_narrow_dot(weights, activations)


def _narrow(
    x: Array,
    weights: Matrices,
    index: Array,
    grid: Grid | None,
    spec: Spec,
    reader: TileReader,
    dtype: Any,
) -> Array:
    codes, grid = round_rows(x, spec, grid)
    levels = spec.levels.decode(codes[:, :, 0], spec.levels.zero).astype(spec.levels.dot_dtype)
    w = Unpack(reader, np.dtype(weights.spec.levels.dot_dtype).name)(weights, index)
    # Left alone, XLA rounds inside a slower product of its own.
    levels = lax.optimization_barrier(pad_to_multiple(levels, 2, STEP))
    wide = jnp.int32 if spec.levels.fits_int8 else dtype
    sums = jnp.einsum("bmk,bnk->bmn", levels, w, preferred_element_type=wide)
    if not spec.symmetric:
        offset = (jnp.asarray(grid.zero_point) - spec.levels.zero).astype(wide)[..., 0]
        sums -= offset * w[..., : weights.depth].sum(2, dtype=wide)[:, None]
    scale = weights.whole_tiles()[1][index].astype(jnp.float32)
    return sums[..., : weights.columns] * from_tiles(scale, weights.columns) * grid.scale[..., 0]
