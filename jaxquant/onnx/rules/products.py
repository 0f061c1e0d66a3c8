"""Float matmuls, convolutions and pooling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant.kernels.layer import Window
from jaxquant.onnx.graph import Node, Value, carrier, cast, op, reshape, transpose
from jaxquant.onnx.translate import Unsupported, result_type, rule, trace


@rule("dot_general")
def _dot(eqn: JaxprEqn, x: Value, y: Value) -> Node:
    (x_sum, y_sum), (x_stack, y_stack) = eqn.params["dimension_numbers"]
    result = result_type(eqn)

    def matrices(a: Value, stack: Any, rows: Any, columns: Any) -> Node:
        sizes = [math.prod(a.shape[i] for i in axes) for axes in (rows, columns)]
        moved = transpose(a, [*stack, *rows, *columns])
        moved = reshape(moved, [*(a.shape[i] for i in stack), *sizes])
        dtype = carrier(result.dtype)
        return moved if carrier(a.dtype) == dtype else cast(moved, dtype)

    x_free = [i for i in range(x.ndim) if i not in (*x_sum, *x_stack)]
    y_free = [i for i in range(y.ndim) if i not in (*y_sum, *y_stack)]
    operands = matrices(x, x_stack, x_free, x_sum), matrices(y, y_stack, y_sum, y_free)
    return reshape(op("MatMul", *operands), result.shape)


@rule("ragged_dot_general")
def _ragged_dot(eqn: JaxprEqn, x: Value, w: Value, sizes: Value) -> Value:
    """Every row meets every group's matrix, and keeps its own group's product."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (x_sum, w_sum), (stack, _) = numbers.dot_dimension_numbers
    is_usual = (x.ndim, w.ndim, sizes.ndim) == (2, 3, 1) and list(x_sum) == [1] and not stack
    if not is_usual or list(numbers.lhs_ragged_dimensions) != [0]:
        raise Unsupported("batch axes, or groups of anything but rows")

    def product(x: Array, w: Array, sizes: Array) -> Array:
        w = jnp.moveaxis(w, (*numbers.rhs_group_dimensions, *w_sum), (0, 1))
        ys = jnp.einsum("mk,gkn->gmn", x, w, preferred_element_type=result_type(eqn).dtype)
        ends, rows = sizes.cumsum()[:, None, None], jnp.arange(len(x))[:, None]
        return jnp.where((rows >= ends - sizes[:, None, None]) & (rows < ends), ys, 0).sum(0)

    return trace(product, x, w, sizes)


@rule("conv_general_dilated")
def _convolution(eqn: JaxprEqn, x: Value, w: Value) -> Node:
    p = eqn.params
    x_order, w_order, y_order = p["dimension_numbers"]
    if p["batch_group_count"] > 1 or not jnp.issubdtype(x.dtype, jnp.floating) or x.ndim < 3:
        raise Unsupported("batch groups, integers or no spatial axis")
    size, groups = tuple(w.shape[i] for i in w_order[2:]), p["feature_group_count"]
    window = Window("conv", size, p["window_strides"], p["rhs_dilation"], p["padding"], groups)
    x, window = _prepare(x, window, x_order[2:], p["lhs_dilation"])
    y = slide(window, transpose(x, x_order), transpose(w, w_order))
    return transpose(y, np.argsort(y_order))


@rule("reduce_window_max", "reduce_window_sum")
def _pooling(eqn: JaxprEqn, x: Value) -> Node:
    p, shape = eqn.params, result_type(eqn).shape
    names = ("window_dimensions", "window_strides", "window_dilation", "padding", "base_dilation")
    usual = (1, 1, 1, (0, 0), 1)
    moving = [i for i in range(x.ndim) if tuple(p[name][i] for name in names) != usual]
    if len(moving) > 3 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise Unsupported("integers, or a window of more than three axes")
    if not moving:
        return x.node
    size, strides, dilation, padding, gaps = (tuple(p[name][i] for i in moving) for name in names)
    operation = eqn.primitive.name.removeprefix("reduce_window_")
    x, window = _prepare(x, Window(operation, size, strides, dilation, padding), moving, gaps)

    # ONNX wants two other axes, of examples and channels.
    still = [i for i in range(x.ndim) if i not in moving]
    image, order = transpose(x, still + moving), still + moving
    if len(still) == 2:
        return transpose(slide(window, image), np.argsort(order))
    flat = reshape(image, [math.prod(x.shape[i] for i in still), 1, *(x.shape[i] for i in moving)])
    return transpose(reshape(slide(window, flat), [shape[i] for i in order]), np.argsort(order))


@rule("reduce_window_min")
def _min_pooling(eqn: JaxprEqn, x: Value) -> Value:
    return trace(lambda x: -lax.reduce_window_max_p.bind(-x, **eqn.params), x)


def slide(window: Window, *inputs: Any, name: str | None = None) -> Node:
    """A window's operator on an image with its channels first. The window `pads_itself`."""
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
    """No operator takes negative padding, nor ONNX Runtime's pooling a window's worth."""
    widths = np.transpose(window.padding)
    return bool(
        (widths >= 0).all() and (window.operation == "conv" or (widths < window.size).all())
    )


def _prepare(
    x: Value, window: Window, axes: Sequence[int], input_dilation: Sequence[int]
) -> tuple[Value, Window]:
    """Pads and dilates `x` beforehand, if the operator cannot."""
    if pads_itself(window) and max(input_dilation) == 1:
        return x, window
    own = {i: (*pair, step - 1) for i, pair, step in zip(axes, window.padding, input_dilation)}
    config = [own.get(axis, (0, 0, 0)) for axis in range(x.ndim)]
    fill = np.array(-np.inf if window.operation == "max" else 0, x.dtype)
    x = trace(lambda x: lax.pad(x, fill, config), x)
    return x, replace(window, padding=((0, 0),) * len(axes))
