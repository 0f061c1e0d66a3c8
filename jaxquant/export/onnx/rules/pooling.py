"""Sums, maxima and minima over sliding windows."""

import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant.export.onnx.graph import CONSTANT, Node, Tensor, is_float, op, reshape, transpose
from jaxquant.export.onnx.rules.casts import in_carrier
from jaxquant.export.onnx.rules.control import either
from jaxquant.export.onnx.rules.products import padded, pads_itself, slide, taps
from jaxquant.export.onnx.rules.reductions import identity
from jaxquant.export.onnx.rules.zeros import signs, with_signs
from jaxquant.export.onnx.translate import result_type, rule, trace
from jaxquant.kernels.window import Window


@rule("reduce_window_max", "reduce_window_sum")
@in_carrier
def _pooling(eqn: JaxprEqn, x: Tensor) -> Node | Tensor:
    p = eqn.params
    names = ("window_dimensions", "window_strides", "window_dilation", "padding", "base_dilation")
    usual = (1, 1, 1, (0, 0), 1)
    axes = [i for i in range(x.ndim) if tuple(p[name][i] for name in names) != usual]
    size, strides, dilation, padding, spacing = (tuple(p[name][i] for i in axes) for name in names)
    operation = eqn.primitive.name.removeprefix("reduce_window_")
    window = Window(operation, size, strides, dilation, padding)
    if x.dtype == np.float32 and x.size and 1 <= len(axes) <= 3 and max(spacing) == 1:
        return pool(x, window, axes)
    return _gathered(x, window, axes, spacing, result_type(eqn).dtype)


@rule("reduce_window_min")
def _min_pooling(eqn: JaxprEqn, x: Tensor) -> Tensor:
    reverse = lax.neg if is_float(x.dtype) else lax.bitwise_not
    return trace(lambda x: reverse(lax.reduce_window_max_p.bind(reverse(x), **eqn.params)), x)


def pool(x: Tensor, window: Window, axes: Sequence[int]) -> Node:
    """Pools floats along one to three `axes`, by ONNX's operators where those are right."""
    exactly = partial(_gathered, window=window, spacing=[1] * len(axes), dtype=x.dtype)
    # A dilated window may step over the whole array, and MaxPool then gives a finite number.
    may_miss = max(window.dilation) > 1 and any(sides != (0, 0) for sides in window.padding)
    if may_miss or not pads_itself(window):
        return exactly(x, axes=axes).node

    # ONNX's pooling takes exactly two other axes, for examples and channels.
    still = [i for i in range(x.ndim) if i not in axes]
    order, sizes = [*still, *axes], tuple(x.shape[i] for i in axes)
    outer = tuple(x.shape[i] for i in still)
    leading = outer if len(outer) == 2 else (math.prod(outer), 1)
    image = Tensor(transpose(x, order), leading + sizes, x.dtype)
    # ONNX Runtime 1.30 merges a Pad into the pooling that reads it, even a Pad that is too wide.
    if len(outer) != 2 or _may_be_pad(x.node):
        image.node = op("Reshape", image, image.shape)
    pooled_sizes = window.output_size(sizes)

    def by_operator() -> list[Tensor]:
        return [Tensor(slide(window, image), leading + pooled_sizes, x.dtype)]

    if window.operation == "sum" or x.node.op == "DequantizeLinear":
        y = slide(window, image)
    else:
        # MaxPool skips NaN, and raises minus infinity to the least finite float.
        is_finite = trace(lambda x: jnp.isfinite(x.sum()), image)
        (largest,) = either(
            is_finite, by_operator, lambda: [exactly(image, axes=range(2, image.ndim))]
        )
        y = with_signs(largest.node, slide(window, signs(image)))
    return transpose(y if len(outer) == 2 else reshape(y, outer + pooled_sizes), np.argsort(order))


def _gathered(
    x: Tensor, window: Window, axes: Sequence[int], spacing: Sequence[int], dtype: np.dtype
) -> Tensor:
    """Gathers and reduces the windows, one axis at a time. `dtype` decides the padding."""
    reduce = lax.reduce_sum if window.operation == "sum" else lax.reduce_max

    def pooled(x: Array) -> Array:
        x = padded(x, identity(f"reduce_{window.operation}", dtype), window, axes, spacing)
        for i, axis in enumerate(axes):
            x = reduce(taps(x, window, i, axis), [axis + 1])
        return x

    return trace(pooled, x)


def _may_be_pad(node: Node) -> bool:
    """Looks through the operators that a runtime may find to do nothing."""
    while node.op in ("Add", "Cast", "Div", "Mul", "Reshape", "Slice", "Sub", "Transpose"):
        node = node.inputs[-1] if node.inputs[0].op == CONSTANT else node.inputs[0]
    return node.op == "Pad"
