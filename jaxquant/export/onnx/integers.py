"""Products of uint8 codes and a stored matrix, in the patterns that become integer kernels.

Images come and go with their channels last.
"""

import math
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant.export.grid import StaticGrid, scales_for_bias
from jaxquant.export.matrix import Matrix
from jaxquant.export.onnx import weights
from jaxquant.export.onnx.codes import decode
from jaxquant.export.onnx.graph import Node, Tensor, cast, op, reshape, transpose
from jaxquant.export.onnx.rules.control import either
from jaxquant.export.onnx.rules.products import slide, taps
from jaxquant.export.onnx.translate import trace
from jaxquant.kernels.window import Window

CHANNELS_FIRST, CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
FLOAT = np.dtype(np.float32)
# One number for each output channel, or one for all.
ChannelValues = np.ndarray | int

# With fewer channels, gathering a window's pixels takes longer than the slower ConvInteger.
LEAST_GATHERED_CHANNELS = 8


def multiply(codes: Node | Tensor, grid: StaticGrid, matrix: Matrix, scale: ChannelValues) -> Node:
    """Computes `codes[1, row, depth] @ matrix * scale` as floats.

    The codes need three axes and the result a Reshape, or ONNX Runtime makes a float Gemm of it.
    """
    w = _dequantized(weights.levels(matrix), matrix.scales()[0] * scale, axis=1)
    return op("MatMul", decode(codes, grid), w)


def convolve(
    codes: Tensor, grid: StaticGrid, window: Window, matrix: Matrix, scale: ChannelValues
) -> Node:
    """`conv * scale` as floats, for a window with one group."""
    examples, *size, channels = codes.shape
    if channels < LEAST_GATHERED_CHANNELS and not window.is_pointwise:
        filters = trace(partial(as_filters, window=window), weights.levels(matrix))
        operands = transpose(codes, CHANNELS_FIRST), trace(_unsigned, filters)
        sums = slide(window, *operands, grid.zero_point, np.uint8(128), name="ConvInteger")
        steps = matrix.scales()[0] * scale * grid.scale
        return op("Mul", cast(transpose(sums, CHANNELS_LAST), FLOAT), steps.astype(FLOAT))
    shape = (examples, *window.output_size(tuple(size)), matrix.columns)
    patches = _patches(codes, window, grid.zero_point)
    return reshape(multiply(patches, grid, matrix, scale), shape)


def requantizable(
    codes: Tensor,
    grid: StaticGrid,
    window: Window,
    matrix: Matrix,
    scale: ChannelValues,
    shift: np.ndarray,
) -> Node:
    """`conv * scale + shift`, channels first. With a QuantizeLinear it becomes a QLinearConv."""
    filters = trace(partial(as_filters, window=window), weights.levels(matrix))
    scale = scale * matrix.scales()[0]
    coarse = scales_for_bias(scale, shift, grid)
    if (coarse != scale).any():
        filters = trace(_rescaled, filters, Tensor.of(scale / coarse))
    step = coarse * grid.scale
    bias = op("DequantizeLinear", np.round(shift / step).astype(np.int32), step, axis=0)
    w = _dequantized(filters, coarse, axis=0)
    return slide(window, decode(transpose(codes, CHANNELS_FIRST), grid), w, bias)


def as_filters(w: Array, window: Window) -> Array:
    return w.reshape(*window.size, -1, w.shape[1]).transpose(3, 2, 0, 1)


def _dequantized(levels: Tensor, scales: np.ndarray, axis: int) -> Node:
    """Dequantizes int8 weights from the kind of byte that is right on the runtime's processor.

    Signed bytes make the quickest kernels, but saturate on x86 processors without VNNI. So the
    graph tries one such product, and takes unsigned bytes if it comes out wrong. ONNX Runtime
    settles that once, when it folds constants.
    """

    def branch(codes: Tensor, zero: np.generic) -> list[Tensor]:
        zeros = op("Expand", zero, scales.shape)
        w = op("DequantizeLinear", codes, scales.astype(FLOAT), zeros, axis=axis)
        return [Tensor(w, levels.shape, FLOAT)]

    x, w = np.full((4, 16), 255, np.uint8), np.full((16, 4), 127, np.int8)
    least = op("ReduceMin", op("MatMulInteger", x, w), keepdims=0)
    is_exact = Tensor(op("Equal", least, np.int32(16 * 255 * 127)), (), np.dtype(bool))
    return either(
        is_exact,
        lambda: branch(levels, np.int8(0)),
        lambda: branch(trace(_unsigned, replace(levels, known=None)), np.uint8(128)),
    )[0].node


def _unsigned(levels: Array) -> Array:
    return (levels.astype(jnp.int32) + 128).astype(jnp.uint8)


def _rescaled(filters: Array, factors: Array) -> Array:
    return jnp.round(filters * factors[:, None, None, None]).astype(jnp.int8)


def _patches(codes: Tensor, window: Window, zero: np.uint8) -> Node:
    """The pixels under each window, `[example, pixel, depth]`, from one gather."""
    examples, *size, channels = codes.shape
    height, width = (n + sum(sides) for n, sides in zip(size, window.padding))

    def places() -> Array:
        pixels = jnp.arange(height * width).reshape(height, width)
        return taps(taps(pixels, window, 1, axis=1), window, 0, axis=0).swapaxes(1, 2).ravel()

    widths = np.transpose([(0, 0), *window.padding, (0, 0)]).ravel().tolist()
    images = op("Pad", codes, widths, zero) if any(widths) else codes
    pixels = reshape(images, (examples, height * width, channels))
    if not window.size == window.strides == (1, 1):
        pixels = op("Gather", pixels, trace(places), axis=1)
    count = math.prod(window.output_size(tuple(size)))
    return reshape(pixels, (examples, count, math.prod(window.size) * channels))
