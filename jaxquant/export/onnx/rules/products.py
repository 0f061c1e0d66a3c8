"""Matmuls and convolutions of arrays that are not quantized."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from jaxquant.export.onnx.graph import (
    Node,
    Tensor,
    carrier,
    constant_value,
    full,
    is_symbolic,
    op,
    reshape,
    transpose,
)
from jaxquant.export.onnx.rules.casts import converted, in_carrier, widened
from jaxquant.export.onnx.translate import Unsupported, result_type, rule, trace
from jaxquant.kernels.window import Window


@rule("dot_general")
@in_carrier
def _dot(eqn: JaxprEqn, x: Tensor, y: Tensor) -> Node:
    (x_sum, y_sum), (x_stack, y_stack) = eqn.params["dimension_numbers"]
    result = result_type(eqn)

    def matrices(
        a: Tensor, stack: Sequence[int], rows: Sequence[int], columns: Sequence[int]
    ) -> Node:
        sizes = [math.prod(a.shape[i] for i in axes) for axes in (rows, columns)]
        moved = transpose(a, [*stack, *rows, *columns])
        shape = [*(a.shape[i] for i in stack), *sizes]
        # Unless something is in the way, ONNX Runtime scales after summing, which may overflow.
        return op("Reshape", moved, shape) if _is_scaled(a.node) else reshape(moved, shape)

    def multiply(x: Tensor, y: Tensor) -> Node:
        operands = matrices(x, x_stack, x_free, x_sum), matrices(y, y_stack, y_sum, y_free)
        return reshape(op("MatMul", *operands), result.shape)

    x_free = [i for i in range(x.ndim) if i not in (*x_sum, *x_stack)]
    y_free = [i for i in range(y.ndim) if i not in (*y_sum, *y_stack)]
    dtype = carrier(result.dtype)
    if not x.size:
        return full(result.shape, 0, dtype)
    return widened(multiply, dtype, converted(x, dtype), converted(y, dtype))


def _is_scaled(node: Node) -> bool:
    while node.op in ("Reshape", "Transpose"):
        node = node.inputs[0]
    return node.op in ("Div", "Mul") and any(constant_value(x) is not None for x in node.inputs)


@rule("ragged_dot_general")
def _ragged_dot(eqn: JaxprEqn, x: Tensor, w: Tensor, sizes: Tensor) -> Tensor:
    """Every row meets every group's matrix, and keeps its own group's product."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (x_sum, w_sum), (stack, _) = numbers.dot_dimension_numbers
    is_usual = (x.ndim, w.ndim, sizes.ndim) == (2, 3, 1) and list(x_sum) == [1] and not stack
    if not is_usual or list(numbers.lhs_ragged_dimensions) != [0]:
        raise Unsupported("batch axes, or groups of anything but rows")

    def product(x: Array, w: Array, sizes: Array) -> Array:
        w = jnp.moveaxis(w, (*numbers.rhs_group_dimensions, *w_sum), (0, 1))
        ys = jnp.einsum("mk,gkn->gmn", x, w, preferred_element_type=result_type(eqn).dtype)
        ends, rows = sizes.cumsum()[:, None, None], jnp.arange(x.shape[0])[:, None]
        return jnp.where((rows >= ends - sizes[:, None, None]) & (rows < ends), ys, 0).sum(0)

    return trace(product, x, w, sizes)


@rule("conv_general_dilated")
@in_carrier
def _convolution(eqn: JaxprEqn, x: Tensor, w: Tensor) -> Node:
    p = eqn.params
    x_order, w_order, y_order = p["dimension_numbers"]
    if p["batch_group_count"] > 1:
        raise Unsupported("batch groups")
    size, groups = tuple(w.shape[i] for i in w_order[2:]), p["feature_group_count"]
    window = Window("conv", size, p["window_strides"], p["rhs_dilation"], p["padding"], groups)
    dtype = carrier(result_type(eqn).dtype)
    if not (x.size and w.size):
        return full(result_type(eqn).shape, 0, dtype)
    x, w = converted(x, dtype), converted(w, dtype)
    if not pads_itself(window) or any(step > 1 for step in p["lhs_dilation"]):
        x = trace(lambda x: padded(x, 0, window, x_order[2:], p["lhs_dilation"]), x)
        window = replace(window, padding=((0, 0),) * len(size))

    def as_matmul(x: Array, w: Array) -> Array:
        x, w = x.transpose(x_order), w.transpose(w_order)
        x = padded(x, 0, window, range(2, x.ndim), [1] * len(size))
        for i in range(len(size)):
            x = jnp.moveaxis(taps(x, window, i, axis=2 + 2 * i), 3 + 2 * i, 2 + i)
        places = x.shape[2 + len(size) :]
        patches = x.reshape(x.shape[0], groups, -1, math.prod(places))
        y = jnp.einsum("ngkp,gok->ngop", patches, w.reshape(groups, len(w) // groups, -1))
        return y.reshape(x.shape[0], -1, *places)

    if dtype == np.float32 and size:
        y = slide(window, transpose(x, x_order), transpose(w, w_order))
    else:
        y = trace(as_matmul, x, w).node
    return transpose(y, np.argsort(y_order))


def slide(window: Window, *inputs: Any, name: str | None = None) -> Node:
    """Applies a window's operator to an image with its channels first, if it `pads_itself`."""
    attributes: dict[str, Any] = {
        "kernel_shape": list(window.size),
        "strides": list(window.strides),
        "dilations": list(window.dilation),
        "pads": np.transpose(window.padding).ravel().tolist(),
    }
    if window.operation == "conv":
        return op(name or "Conv", *inputs, group=window.groups, **attributes)
    if window.operation == "max":
        return op("MaxPool", *inputs, **attributes)
    mean = op("AveragePool", *inputs, count_include_pad=1, **attributes)
    return op("Mul", mean, np.float32(math.prod(window.size)))


def pads_itself(window: Window) -> bool:
    """Whether an operator can apply the window's padding.

    None takes negative padding, and ONNX Runtime's pooling takes less than the window's size.
    """
    if is_symbolic((window.padding, window.size)):
        return False
    widths = np.transpose(window.padding)
    return bool(
        (widths >= 0).all() and (window.operation == "conv" or (widths < window.size).all())
    )


def padded(
    x: Array, fill: ArrayLike, window: Window, axes: Sequence[int], spacing: Sequence[int]
) -> Array:
    """`x` with the window's padding along `axes`, where its elements lie `spacing` apart."""
    own = {axis: (*pair, step - 1) for axis, pair, step in zip(axes, window.padding, spacing)}
    return lax.pad(x, np.array(fill, x.dtype), [own.get(i, (0, 0, 0)) for i in range(x.ndim)])


def taps(x: Array, window: Window, i: int, axis: int) -> Array:
    """Replaces a padded `axis`, the window's `i`th, by two: the windows, and their elements."""
    offsets = jnp.arange(window.size[i]) * window.dilation[i]
    last_start = x.shape[axis] - 1 - (window.size[i] - 1) * window.dilation[i]
    starts = jnp.arange(last_start // window.strides[i] + 1) * window.strides[i]
    return x.take(starts[:, None] + offsets, axis, mode="clip")
