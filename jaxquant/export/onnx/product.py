"""The product primitive, in the patterns that runtimes fuse into integer kernels."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxquant.export.matrix import Matrix
from jaxquant.export.onnx import convolution, weights
from jaxquant.export.onnx.codes import StaticGrid
from jaxquant.export.onnx.graph import Node, Tensor, op, reshape, transpose
from jaxquant.export.onnx.rules.products import pads_itself
from jaxquant.export.onnx.translate import all_known, rule, trace
from jaxquant.kernels import plain
from jaxquant.kernels.operands import UNBOUNDED, After, Coded, Operands, Settings, as_floats
from jaxquant.kernels.product import PRODUCT
from jaxquant.kernels.window import Window

FLOAT = np.dtype(np.float32)


@rule(PRODUCT.primitive.name)
def _product(eqn: JaxprEqn, *leaves: Tensor) -> list[Any]:
    (operands,), settings = eqn.params["tree"].unflatten(leaves), eqn.params["settings"]

    def in_float(operands: Operands) -> list[Array]:
        return plain.around(_float_definition)(operands, settings)

    if not all_known((operands.weights, operands.matrix)):
        return weights.while_running(in_float, operands)
    if settings.window and not (pads_itself(settings.window) and operands.matrix.size == 1):
        return trace(in_float, operands)
    if settings.norm or operands.before.basis:
        x = trace(lambda operands: plain.prepare(operands, settings)[0].x, operands)
        operands = operands._replace(x=x)
    after, shape = operands.after, eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    output = StaticGrid.find(after.grid)
    is_folded = all_known((after.scale, after.shift)) and operands.matrix.size == 1
    if not is_folded:
        sums = Tensor(_batched(_scaled(*_multiply(operands, settings)), shape), shape, FLOAT)
        return trace(partial(plain.finish, settings=settings), sums, after)

    scale, shift = (
        np.full(shape[-1], default, FLOAT) if term is None else term.array()[0]
        for term, default in ((after.scale, 1), (after.shift, 0))
    )
    ends_in_codes = settings.dtype is None and not (after.residual or settings.program)
    if output and ends_in_codes and (y := _requantizable(operands, settings, scale, shift)):
        codes = transpose(
            output.encode(y, settings.output, settings.bounds), convolution.CHANNELS_LAST
        )
        return [_batched(codes, shape), *_by_row(after, shape)]
    y, factor = _multiply(operands, settings)
    y = _scaled(y, scale * factor)
    y = op("Add", y, shift) if shift.any() else y
    y = y if after.residual is None else op("Add", y, _floats(after.residual))
    if settings.bounds == (0, np.inf):
        y = op("Relu", y)
    elif settings.bounds != UNBOUNDED:
        y = op("Clip", y, *np.array(settings.bounds, FLOAT))
    rest = replace(settings.without_after(), output=settings.output)
    left = After(whole=after.whole, by_channel=after.by_channel)
    sums, left = Tensor(y, shape[1:], FLOAT), jax.tree.map(_unbatched, left)
    if settings.program:
        sums = trace(settings.program, sums, *left.whole, *left.by_channel)
    floats = Tensor(_batched(sums.node, shape), shape, FLOAT)
    if output:
        coded = [_batched(output.encode(sums, settings.output), shape), *_by_row(after, shape)]
    else:
        _, *coded = trace(partial(plain.finish, settings=rest), floats, After(grid=after.grid))
    return [floats.node] * (settings.dtype is not None) + coded


def _unbatched(x: Any) -> Tensor:
    """Without the axis of batches, which would part the nodes that a runtime fuses."""
    return Tensor(reshape(x, x.shape[1:]), x.shape[1:], x.dtype)


def _batched(y: Node, shape: tuple[int, ...]) -> Node:
    y.shape = shape[1:] if shape[0] == 1 else shape
    return reshape(y, shape)


def _float_definition(operands: Operands, settings: Settings) -> Array:
    multiply = plain.multiply if operands.weights is None else plain.dequantized_product
    return multiply(operands, settings)


def _by_row(after: After, shape: tuple[int, ...]) -> list[Tensor]:
    """The grid of a result's codes. ONNX Runtime's kernels turn a NaN into a number anyway."""
    return [
        trace(lambda x: jnp.broadcast_to(x[:, None], shape[:2]), part) for part in after.grid or ()
    ]


def _scaled(y: Node, factor: Any) -> Node:
    return y if np.all(factor == 1) else op("Mul", y, factor)


def _floats(x: Any) -> Tensor:
    if grid := isinstance(x, Coded) and StaticGrid.find(x.grid):
        return Tensor(grid.decode(_unbatched(x.codes)), x.shape[1:], FLOAT)
    return _unbatched(trace(as_floats, x))


def _static_codes(operands: Any, settings: Settings, matrix: Matrix | None) -> Any:
    """The inputs' codes and their one grid, if an integer kernel can multiply those."""
    x, spec = operands.x, settings.activations
    fits = matrix and matrix.fits_integer_product and spec and spec.levels.fits_int8
    grid = StaticGrid.find(operands.before.grid) if fits else None
    if grid is None or spec is None:
        return None
    codes = (
        x.codes if isinstance(x, Coded) else Tensor(grid.encode(x, spec), x.shape, np.dtype("u1"))
    )
    return codes, grid


def _rounded(operands: Operands, settings: Settings) -> Tensor:
    inputs = Operands(operands.x, None, operands.matrix, operands.before)
    return trace(partial(plain.rounded_inputs, settings=settings), inputs)


def _matrices(operands: Any) -> list[Matrix]:
    return (
        weights.matrices_at(operands.weights, operands.matrix.array()) if operands.weights else []
    )


def _requantizable(operands: Operands, settings: Settings, scale: Any, shift: Any) -> Node | None:
    """A convolution that ONNX Runtime runs from codes to codes."""
    matrix, window = next(iter(_matrices(operands)), None), settings.window
    static = _static_codes(operands, settings, matrix)
    if not (window and matrix and static):
        return None
    return convolution.requantizable(_unbatched(static[0]), static[1], window, matrix, scale, shift)


def _multiply(operands: Operands, settings: Settings) -> tuple[Node, Any]:
    """The products, but for a factor for each channel, which comes second."""
    matrices, window = _matrices(operands), settings.window
    if window:
        return _slide(operands, settings, window, *matrices)
    static = _static_codes(operands, settings, matrices[0])
    rows = static[0] if static else _rounded(operands, settings)

    def product(rows: Any, matrix: Matrix) -> Node:
        if static:
            return op("MatMul", static[1].decode(rows), weights.dequantize_linear(matrix))
        # ONNX Runtime's fused kernel rounds float activations to 8 bits.
        spec = settings.activations
        may_round = not settings.precise if spec is None else spec.bits <= 8
        is_packed = matrix.is_integer and matrix.spec.bits <= 8 and may_round
        w = weights.dequantize_linear(matrix) if is_packed else weights.values(matrix).node
        w.packed_dtype = weights.code_dtype(matrix) if is_packed else None
        return op("MatMul", rows, w)

    if len(matrices) == 1 and static:  # With two axes, it would become a float Gemm.
        return reshape(product(rows, matrices[0]), (rows.shape[1], matrices[0].columns)), 1
    if len(matrices) == 1:
        return product(_unbatched(rows), matrices[0]), 1
    ys = [product(op("Slice", rows, [i], [i + 1]), matrix) for i, matrix in enumerate(matrices)]
    return op("Concat", *ys, axis=0), 1


def _slide(
    operands: Operands, settings: Settings, window: Window, matrix: Matrix | None = None
) -> tuple[Node, Any]:
    if matrix is None:
        return convolution.in_float(_floats(operands.x), window, None), 1
    spec = settings.activations
    # ONNX Runtime's ConvInteger is slower than float for groups.
    if window.groups == 1 and (static := _static_codes(operands, settings, matrix)):
        codes, grid = _unbatched(static[0]), static[1]
        if window == Window():
            return op("MatMul", grid.decode(codes), weights.dequantize_linear(matrix)), 1
        sums = convolution.integer_sums(codes, grid.zero_point, window, matrix)
        return sums, matrix.scales()[0] * grid.scale
    is_integer = spec and spec.levels.fits_int8 and spec.symmetric and matrix.fits_integer_product
    if not (spec and is_integer and window.groups == 1):
        # After a DequantizeLinear, ONNX Runtime would round the float weights in its own way.
        return convolution.in_float(_unbatched(_rounded(operands, settings)), window, matrix), 1

    def encode(inputs: Operands) -> tuple[Array, Array]:
        codes, grid = plain.round_inputs(inputs, settings)
        scales = grid.scale[0, :, None]  # An infinite one makes its codes NaN, which no byte is.
        return codes.reshape(inputs.x.shape[1:]).astype(jnp.uint8), scales + 0 * scales

    codes, scales = trace(encode, operands._replace(weights=None, after=After()))
    sums = convolution.integer_sums(codes, spec.levels.zero, window, matrix)
    return op("Mul", sums, scales), matrix.scales()[0]
