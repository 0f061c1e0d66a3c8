"""The product primitive: which operators multiply, and what follows them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxquant.export.grid import StaticGrid
from jaxquant.export.matrix import Matrix
from jaxquant.export.onnx import integers, matmul, weights
from jaxquant.export.onnx.codes import decode, encode, static_grid
from jaxquant.export.onnx.graph import Node, Tensor, op, reshape, transpose
from jaxquant.export.onnx.integers import CHANNELS_FIRST, CHANNELS_LAST, FLOAT, ChannelValues
from jaxquant.export.onnx.rules.pooling import pool
from jaxquant.export.onnx.rules.products import pads_itself, slide
from jaxquant.export.onnx.translate import all_known, result_type, rule, trace
from jaxquant.kernels import plain
from jaxquant.kernels.operands import UNBOUNDED, After, Coded, Operands, Settings, as_floats
from jaxquant.kernels.product import PRODUCT

BYTES = np.dtype(np.uint8)
# An `Operands` with a `Tensor` in the place of each array, which no annotation can express.
TensorOperands = Any


@rule(PRODUCT.primitive.name)
def _product(eqn: JaxprEqn, *leaves: Tensor) -> list[Any]:
    (operands,), settings = eqn.params["tree"].unflatten(leaves), eqn.params["settings"]
    after, shape = operands.after, result_type(eqn).shape

    def in_float(operands: Operands) -> list[Array]:
        return plain.around(_float_definition)(operands, settings)

    if not all_known((operands.weights, operands.matrix)):
        return weights.while_running(in_float, operands)
    if settings.window and not (pads_itself(settings.window) and shape[0] == 1):
        return trace(in_float, operands)
    if settings.norm or operands.before.basis:
        x = trace(lambda operands: plain.prepare(operands, settings)[0].x, operands)
        operands = operands._replace(x=x)
    positions = operands.matrix.array()
    matrices = weights.matrices_at(operands.weights, positions) if operands.weights else [None]

    if shape[0] == 1 and all_known((after.scale, after.shift)):
        return _layer(operands, settings, matrices[0], shape)
    ys = [_multiply(_batch(operands, i), settings, each, 1) for i, each in enumerate(matrices)]
    sums = op("Concat", *(reshape(y, (1, *shape[1:])) for y in ys), axis=0)
    return trace(partial(plain.finish, settings=settings), Tensor(sums, shape, FLOAT), after)


def _float_definition(operands: Operands, settings: Settings) -> Array:
    multiply = plain.multiply if operands.weights is None else plain.dequantized_product
    return multiply(operands, settings)


def _batch(operands: Operands, i: int) -> Operands:
    """The inputs of one batch."""
    cut = partial(jax.tree.map, lambda part: part[i : i + 1])
    x, matrix, grid = trace(cut, (operands.x, operands.matrix, operands.before.grid))
    return Operands(x, None, matrix, operands.before._replace(grid=grid))


def _layer(
    operands: TensorOperands, settings: Settings, matrix: Matrix | None, shape: tuple[int, ...]
) -> list[Any]:
    """A product whose batch axis is one. It drops that axis, which would keep nodes from fusing."""
    after, spec = operands.after, settings.output
    output = static_grid(after.grid)
    scale, shift = (
        np.full(shape[-1], default, FLOAT) if term is None else term.array()[0]
        for term, default in ((after.scale, 1), (after.shift, 0))
    )

    def batched(y: Node) -> Node:
        y.shape = shape[1:]
        return reshape(y, shape)

    def coded(codes: Node) -> list[Any]:
        by_row = (trace(lambda x: jnp.broadcast_to(x, shape[:2]), part) for part in after.grid)
        return [batched(codes), *by_row]

    ends_in_codes = settings.dtype is None and not settings.program
    if ends_in_codes and (codes := _between_codes(operands, settings, matrix, scale, shift)):
        return coded(codes)

    y = _multiply(operands, settings, matrix, scale)
    y = op("Add", y, shift) if shift.any() else y
    y = y if after.residual is None else op("Add", y, _floats(after.residual))
    if settings.bounds == (0, np.inf):
        y = op("Relu", y)
    elif settings.bounds != UNBOUNDED:
        y = op("Clip", y, *np.array(settings.bounds, FLOAT))
    if settings.program:
        others = map(_unbatched, (*after.whole, *after.by_channel))
        y = trace(settings.program, Tensor(y, shape[1:], FLOAT), *others).node
    floats = [] if settings.dtype is None else [batched(y)]
    if output or not spec:
        return floats + (coded(encode(y, output, spec)) if output and spec else [])
    rest = partial(plain.finish, settings=Settings(dtype=None, output=spec))
    return floats + trace(rest, Tensor(batched(y), shape, FLOAT), After(grid=after.grid))


def _between_codes(
    operands: TensorOperands,
    settings: Settings,
    matrix: Matrix | None,
    scale: ChannelValues,
    shift: np.ndarray,
) -> Node | None:
    """A pooling, or a convolution and its residual, from codes to codes, or else None."""
    window, spec, residual = settings.window, settings.output, operands.after.residual
    static, output = _static_codes(operands, settings, matrix), static_grid(operands.after.grid)
    added = static_grid(residual.grid) if isinstance(residual, Coded) else None
    is_maximum = window and window.operation == "max" and isinstance(operands.x, Coded)
    if window and is_maximum and output and static_grid(operands.x.grid) == output:
        planes = transpose(_unbatched(operands.x.codes), CHANNELS_FIRST)
        return transpose(slide(window, planes), CHANNELS_LAST)
    if not (window and matrix and static and output and spec) or (residual and not added):
        return None
    y = integers.requantizable(_unbatched(static[0]), static[1], window, matrix, scale, shift)
    if added is None:
        return transpose(encode(y, output, spec, settings.bounds), CHANNELS_LAST)
    own = output.for_addend(added, output.code_bounds(spec, settings.bounds))
    codes = transpose(op("QuantizeLinear", y, *own), CHANNELS_LAST)
    return encode(op("Add", decode(codes, own), _floats(residual)), output, spec, settings.bounds)


def _multiply(
    operands: TensorOperands, settings: Settings, matrix: Matrix | None, scale: ChannelValues
) -> Node:
    """One batch's products, times a scale for each channel, without the axis of batches."""
    window, spec = settings.window, settings.activations
    if matrix is None:
        assert window
        if settings.output:  # Codes keep no NaN or infinity, so the operator needs no guards.
            planes = transpose(_floats(operands.x), CHANNELS_FIRST)
            return transpose(slide(window, planes), CHANNELS_LAST)
        return pool(_floats(operands.x), window, axes=(1, 2))

    def on_codes(codes: Tensor, grid: StaticGrid) -> Node:
        if window:
            return integers.convolve(_unbatched(codes), grid, window, matrix, scale)
        y = integers.multiply(codes, grid, matrix, scale)
        return reshape(y, (codes.shape[1], matrix.columns))

    inputs = Operands(operands.x, None, operands.matrix, operands.before)
    # No integer kernel with a float result takes groups.
    if spec and _fits_integers(settings, matrix) and (not window or window.groups == 1):
        if static := _static_codes(operands, settings, matrix):
            return on_codes(*static)
        if spec.symmetric and (window or not spec.is_grouped(matrix.depth)):
            codes, steps = trace(partial(_dynamic_codes, settings=settings), inputs)
            unit_grid = StaticGrid(FLOAT.type(1), BYTES.type(spec.levels.zero))
            return op("Mul", on_codes(codes, unit_grid), steps)
    x = _unbatched(trace(partial(plain.rounded_inputs, settings=settings), inputs))
    if window:  # After a DequantizeLinear, ONNX Runtime would round these weights in its own way.
        filters = trace(partial(integers.as_filters, window=window), weights.values(matrix))
        planes = slide(window, transpose(x, CHANNELS_FIRST), filters)
        planes.has_rounded_weights = True
    y = transpose(planes, CHANNELS_LAST) if window else matmul.multiply(x, matrix, settings)
    return y if np.all(scale == 1) else op("Mul", y, scale)


def _fits_integers(settings: Settings, matrix: Matrix | None) -> bool:
    spec = settings.activations
    return bool(matrix and matrix.fits_integer_product and spec and spec.levels.fits_int8)


def _static_codes(
    operands: TensorOperands, settings: Settings, matrix: Matrix | None
) -> tuple[Any, StaticGrid] | None:
    """The inputs' codes and their one grid, if an integer kernel can multiply those."""
    x, spec = operands.x, settings.activations
    if not (spec and _fits_integers(settings, matrix)):
        return None
    if not (grid := static_grid(operands.before.grid)):
        return None
    return x.codes if isinstance(x, Coded) else Tensor(encode(x, grid, spec), x.shape, BYTES), grid


def _dynamic_codes(inputs: Operands, settings: Settings) -> tuple[Array, Array]:
    """Rounds each row to bytes, and returns those and the rows' scales.

    A row with an infinite scale has NaN for its codes. No byte can hold that, so its scale does.
    """
    (codes, grid), shape = plain.round_inputs(inputs, settings), inputs.x.shape
    scales = grid.scale.reshape(-1, *[1] * (len(shape) - 2))
    return codes.reshape(shape).astype(jnp.uint8), scales + 0 * scales


def _unbatched(x: Any) -> Tensor:
    return Tensor(reshape(x, x.shape[1:]), x.shape[1:], x.dtype)


def _floats(x: Any) -> Tensor:
    if grid := isinstance(x, Coded) and static_grid(x.grid):
        return Tensor(decode(_unbatched(x.codes), grid), x.shape[1:], FLOAT)
    return _unbatched(trace(as_floats, x))
