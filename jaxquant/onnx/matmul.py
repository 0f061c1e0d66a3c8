"""The matmul primitive, in the patterns that runtimes fuse into integer kernels."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxquant.arrays.rounding import fake_quantize_rows
from jaxquant.kernels.settings import Settings
from jaxquant.onnx.codes import StaticGrid
from jaxquant.onnx.graph import Node, Value, op
from jaxquant.onnx.translate import all_known, rule, trace
from jaxquant.onnx.weights import Matrix, while_running


@rule("quantized_matmul")
def _matmul(eqn: JaxprEqn, x: Value, index: Value, table: Value, *parts: Value) -> list[Any]:
    how: Settings = eqn.params["how"]
    spec, stack = how.activations, how.tree.unflatten(parts)

    def rounded(x: Array, table: Array) -> Array:
        return fake_quantize_rows(x, spec, how.grid(table)) if spec else x.astype(jnp.float32)

    def plain(x: Array, index: Array, table: Array, stack: Any) -> list[Array]:
        return [(rounded(x, table) @ stack.take(index).dequantize()).astype(how.dtype)]

    if not all_known((index, parts)):
        return while_running(plain, x, index, table, stack)

    matrices = [Matrix(stack, i) for i in index.array().tolist()]
    is_coded = spec and spec.levels.fits_int8 and matrices[0].fits_integer_product
    grid = StaticGrid.find(table) if how.is_static and is_coded else None
    rows = grid.encode(x, spec) if grid and spec else trace(rounded, x, table)

    def product(rows: Any, matrix: Matrix) -> Node:
        if grid:
            return integer_product(rows, grid, matrix)
        # ONNX Runtime's fused kernel rounds float activations to 8 bits.
        may_round = not how.precise if spec is None else spec.bits <= 8
        if not (matrix.is_integer and matrix.spec.bits <= 8 and may_round):
            return op("MatMul", rows, matrix.values())
        weights = matrix.dequantize_linear()
        weights.packed_dtype = matrix.dtype
        return op("MatMul", rows, weights)

    if len(matrices) == 1:
        return [product(rows, matrices[0])]
    ys = [product(op("Slice", rows, [i], [i + 1]), matrix) for i, matrix in enumerate(matrices)]
    return [op("Concat", *ys, axis=0)]


def integer_product(codes: Any, grid: StaticGrid, matrix: Matrix) -> Node:
    return op("MatMul", grid.decode(codes), matrix.dequantize_linear())
