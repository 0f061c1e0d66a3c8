"""Convolutions with a stored matrix. Images come and go with their channels last."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant.kernels.window import Window
from jaxquant.onnx.codes import StaticGrid
from jaxquant.onnx.graph import Node, Value, cast, op, transpose
from jaxquant.onnx.rules.pooling import pool
from jaxquant.onnx.rules.products import slide
from jaxquant.onnx.translate import trace
from jaxquant.onnx.weights import Matrix

CHANNELS_FIRST, CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)

# Leaves half of int32 for the sums.
LARGEST_BIAS = 2**30

ZERO = np.uint8(128)


def in_float(x: Value, window: Window, matrix: Matrix | None) -> Node:
    """Without a matrix, it pools."""
    if matrix is None:
        return pool(x, window, axes=(1, 2))
    filters = trace(partial(_as_filters, window=window), matrix.values())
    y = slide(window, transpose(x, CHANNELS_FIRST), filters)
    y.has_rounded_weights = True
    return transpose(y, CHANNELS_LAST)


def integer_sums(codes: Any, zero_point: Any, window: Window, matrix: Matrix) -> Node:
    """The sums as floats, with neither side's scale."""
    operands = transpose(codes, CHANNELS_FIRST), _byte_filters(matrix, window)
    sums = slide(window, *operands, np.uint8(zero_point), ZERO, name="ConvInteger")
    return cast(transpose(sums, CHANNELS_LAST), np.float32)


def requantizable(
    codes: Value, grid: StaticGrid, window: Window, matrix: Matrix, scale: Any, shift: Any
) -> Node:
    """`conv * scale + shift`, channels first. With a QuantizeLinear it becomes a QLinearConv."""
    filters, scale = _byte_filters(matrix, window), scale * matrix.scale().array()[0]
    # The bias is an int32 in units of the scale. Where it dwarfs the weights, they take a coarser
    # scale, which moves the result by a tiny share of the bias.
    least = np.maximum(abs(shift) / LARGEST_BIAS, np.finfo(np.float32).tiny) / min(grid.scale, 1)
    coarse = np.where(abs(scale) < least, least, scale).astype(np.float32)
    if (coarse != scale).any():
        filters = trace(_rescaled, filters, Value.of(scale / coarse))
    w = op("DequantizeLinear", filters, coarse, np.full(matrix.columns, ZERO), axis=0)
    step = coarse * grid.scale
    bias = op("DequantizeLinear", np.round(shift / step).astype(np.int32), step, axis=0)
    return slide(window, grid.decode(transpose(codes, CHANNELS_FIRST)), w, bias)


def _byte_filters(matrix: Matrix, window: Window) -> Value:
    """Codes around `ZERO`. Narrower ones stay narrow in the file."""
    if matrix.spec.bits == 8:
        codes = Value.folded(matrix.array, jax.ShapeDtypeStruct(matrix.shape, np.uint8))
    else:
        move = int(ZERO) - matrix.zero
        codes = trace(lambda x: (x.astype(jnp.int32) + move).astype(jnp.uint8), matrix.parts()[0])
    return trace(partial(_as_filters, window=window), codes)


def _as_filters(w: Array, window: Window) -> Array:
    return w.reshape(*window.size, -1, w.shape[1]).transpose(3, 2, 0, 1)


def _rescaled(filters: Array, factors: Array) -> Array:
    levels = (filters.astype(jnp.float32) - ZERO) * factors[:, None, None, None]
    return (jnp.round(levels) + ZERO).astype(jnp.uint8)
