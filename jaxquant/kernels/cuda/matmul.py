"""Chooses how a GPU multiplies: few rows are bound by memory, and many by the matrix units."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import QUAD
from jaxquant.arrays.rounding import Grid, fake_quantize_rows
from jaxquant.kernels import plain
from jaxquant.kernels.cuda.few_rows import FewRows

# With more, dequantizing the whole matrix for XLA's own product is faster.
MOST_FEW_ROWS = 64


def choose_matmul(
    x: Any, weights: Matrices, activations: Spec | None, precise: bool, dtype: Any, can_call: bool
) -> Callable[[Array, Matrices, Array, Grid | None], Array]:
    """A function of the activations, the stack of weights, the index and the static grid."""
    # A bfloat16 model keeps its precision and speed. Float16 lacks the range.
    operand_dtype = jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32
    kernel = None
    if can_call and x.shape[1] <= MOST_FEW_ROWS:
        kernel = FewRows.choose(weights, x.shape[1], operand_dtype, precise, dtype)
    # Rescaling the sums of every group would cost more than 8-bit products save.
    is_narrow = plain.has_narrow_dot(weights, activations) and not any(
        spec and spec.group_length(weights.depth) < weights.depth
        for spec in (weights.spec, activations)
    )
    precision = lax.Precision.HIGHEST if precise else None

    def multiply(x: Array, weights: Matrices, index: Array, grid: Grid | None) -> Array:
        if is_narrow and not kernel:
            return plain.matmul(x, _by_column(weights.take(index)), activations, precise, grid)
        x = (fake_quantize_rows(x, activations, grid) if activations else x).astype(operand_dtype)
        if kernel:
            return kernel(x, weights, index)
        values = _by_column(weights.take(index)).dequantize().astype(operand_dtype)
        return jnp.matmul(x, values, precision=precision, preferred_element_type=dtype)

    return multiply


def _by_column(weights: Matrices) -> Matrices:
    """The same matrices in tiles of one column, which is the order that matrix units read."""

    def split(part: Array) -> Array:
        by_column = jnp.broadcast_to(part, (*words.shape[:2], part.shape[2], words.shape[3]))
        return lax.collapse(by_column.swapaxes(2, 3), 1, 3)[:, : weights.columns, :, None]

    quads = weights.codes.reshape(*weights.codes.shape[:3], -1, QUAD)
    words = lax.bitcast_convert_type(quads, jnp.uint32)
    return replace(
        weights,
        codes=lax.bitcast_convert_type(split(words)[..., 0], jnp.uint8),
        scale=split(weights.scale),
        zero_point=None if weights.zero_point is None else split(weights.zero_point),
    )
