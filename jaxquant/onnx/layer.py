"""The layer primitive: a convolution or pooling with all that follows it."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxquant.arrays import Spec
from jaxquant.arrays.rounding import Grid
from jaxquant.kernels.layer import Coded, Operands, Window
from jaxquant.native.primitive import in_plain_jax
from jaxquant.onnx import convolution
from jaxquant.onnx.codes import StaticGrid
from jaxquant.onnx.graph import Node, Value, op, transpose
from jaxquant.onnx.matmul import integer_product
from jaxquant.onnx.rules.products import pads_itself
from jaxquant.onnx.translate import all_known, result_type, rule, trace
from jaxquant.onnx.weights import Matrix, while_running

FLOAT = np.dtype(np.float32)


@dataclass(eq=False, repr=False)
class _SymmetricGrids(Value):
    """Grids whose scales are found while running, but whose zero point is known."""

    zero_point: int = 0


@rule("quantized_layer")
def _layer(eqn: JaxprEqn, *leaves: Value) -> list[Any]:
    o: Operands = eqn.params["tree"].unflatten(leaves)
    window, spec, as_float = (eqn.params[name] for name in ("window", "spec", "as_float"))
    if not all_known((o.affine, o.bounds, o.index, o.weights)):
        return while_running(in_plain_jax(eqn), *leaves)
    if not pads_itself(window):
        return trace(in_plain_jax(eqn), *leaves)

    (scale, shift), bounds = o.affine.array(), o.bounds.array()
    matrix = o.weights and Matrix(o.weights, int(o.index.array()))
    grid, output = _static_grid(o.x), spec and StaticGrid.find(o.output_grids)
    is_integer = matrix and matrix.fits_integer_product
    # A dense layer stays a matmul, which can share its initializer with a lookup.
    is_dense = window == Window() and result_type(eqn).shape[1:3] == (1, 1)
    if is_integer and grid and output and not (as_float or o.residual or is_dense):
        y = convolution.requantizable(o.x.codes, grid, window, matrix, scale, shift)
        codes = output.encode(y, spec, bounds)
        return [transpose(codes, convolution.CHANNELS_LAST), o.output_grids]

    y, factor = _product(o.x, window, matrix)
    y = y if (scale * factor == 1).all() else op("Mul", y, scale * factor)
    y = op("Add", y, shift) if shift.any() else y
    y = y if o.residual is None else op("Add", y, _floats(o.residual))
    y = y if np.isinf(bounds).all() else op("Clip", y, *bounds)
    results: list[Any] = [y] if as_float else []
    if output:
        results += [output.encode(y, spec), o.output_grids]
    elif spec:
        results += _encode_examples(Value(y, result_type(eqn).shape, FLOAT), o.output_grids, spec)
    return results


def _product(x: Any, window: Window, matrix: Matrix | None) -> tuple[Node, Any]:
    """The windows' results, but for a factor for each channel, which comes second."""
    if matrix is None:
        is_copy = window == Window(window.operation)
        return _floats(x).node if is_copy else convolution.in_float(_floats(x), window, None), 1
    # ONNX Runtime's ConvInteger is slower than float for groups.
    if isinstance(x, Coded) and matrix.fits_integer_product and window.groups == 1:
        grid = _static_grid(x)
        if grid and window == Window():
            return integer_product(x.codes, grid, matrix), 1
        if grid:
            sums = convolution.integer_sums(x.codes, grid.zero_point, window, matrix)
            return sums, matrix.scale().array()[0] * grid.scale
        if isinstance(x.grids, _SymmetricGrids):
            sums = convolution.integer_sums(x.codes, x.grids.zero_point, window, matrix)
            scales = trace(lambda grids: grids[:, :1, None, None], x.grids)
            return op("Mul", sums, scales), matrix.scale().array()[0]
    # After a DequantizeLinear, ONNX Runtime would round the float weights in its own way.
    x = trace(Coded.decode, x) if isinstance(x, Coded) else x
    return convolution.in_float(x, window, matrix), 1


def _static_grid(x: Any) -> StaticGrid | None:
    return StaticGrid.find(x.grids) if isinstance(x, Coded) else None


def _floats(x: Any) -> Value:
    if grid := _static_grid(x):
        return Value(grid.decode(x.codes), x.codes.shape, FLOAT)
    return trace(Coded.decode, x) if isinstance(x, Coded) else x


def _encode_examples(y: Value, grids: Value, spec: Spec) -> list[Value]:
    def encode(y: Array, grids: Array) -> Array:
        return Grid(*grids.T.reshape(2, -1, 1, 1, 1)).encode(y, spec).astype(jnp.uint8)

    if spec.symmetric:
        grids = _SymmetricGrids(grids.node, grids.shape, grids.dtype, zero_point=spec.levels.zero)
    return [trace(encode, y, grids), grids]
