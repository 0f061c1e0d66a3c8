"""A stored matrix as ONNX initializers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxquant.arrays.formats import Float8
from jaxquant.arrays.matrices import DEQUANTIZE, Matrices
from jaxquant.arrays.rounding import from_groups, to_groups
from jaxquant.export.matrix import Matrix
from jaxquant.export.onnx.graph import Node, Tensor, as_node, cast, full, op, reshape
from jaxquant.export.onnx.translate import all_known, rule, trace
from jaxquant.native.primitive import in_plain_jax


def matrices_at(stack: Matrices, positions: Sequence[int]) -> list[Matrix]:
    """Unpacks some matrices of a stack whose fields are constant tensors."""
    arrays = jax.tree.map(Tensor.array, stack)
    return [Matrix.of(arrays, position) for position in positions]


def code_dtype(matrix: Matrix) -> np.dtype:
    if isinstance(matrix.spec.levels, Float8):
        return np.dtype(matrix.spec.levels.dot_dtype)
    width = next(bits for bits in (4, 8, 16) if bits >= matrix.spec.bits)
    return jnp.dtype(f"int{width}" if _offset(matrix) else f"uint{width}")


def dequantize_linear(matrix: Matrix) -> Node:
    """An integer matrix's values, by the operator that runtimes fuse into a matmul."""
    dtype, is_grouped = code_dtype(matrix), matrix.is_grouped
    shape = matrix.grid_shape if is_grouped else (matrix.columns,)
    scale, zero_point = _grid(matrix)
    parts = [reshape(scale, shape)]
    if zero_point:
        parts.append(cast(reshape(zero_point, shape), dtype))
    elif not _offset(matrix):
        parts.append(full(shape, matrix.spec.levels.zero, dtype))
    blocks = {"axis": 0, "block_size": matrix.group} if is_grouped else {"axis": 1}
    return op("DequantizeLinear", _codes(matrix), *parts, **blocks)


def parts(matrix: Matrix) -> tuple[Tensor, Tensor, Tensor | None]:
    """The operands of `decode`, with the codes in a dtype that any operator takes."""
    dtype = "int32" if matrix.spec.bits == 16 else "int16"
    dtype = "float32" if isinstance(matrix.spec.levels, Float8) else dtype
    return Tensor(cast(_codes(matrix), dtype), matrix.codes.shape, np.dtype(dtype)), *_grid(matrix)


def decode(matrix: Matrix, codes: Array, scale: Array, zero_point: Array | None) -> Array:
    """The values of codes `[..., depth, column]`, given a grid `[..., group, column]`."""
    steps, kind = to_groups(codes.astype(jnp.float32), -2, matrix.group), matrix.spec.levels
    if not isinstance(kind, Float8):
        zero = kind.zero - _offset(matrix) if zero_point is None else zero_point[..., None, :]
        steps = kind.decode(steps, zero)
    return from_groups(steps * scale[..., None, :], -2, matrix.depth)


def values(matrix: Matrix) -> Tensor:
    """A matrix's float values, from operators that a runtime folds into a constant."""
    return trace(partial(decode, matrix), *parts(matrix))


def levels(matrix: Matrix) -> Tensor:
    """Symmetric integers as int8. Narrower ones stay narrow in the file."""
    if matrix.spec.bits == 8:
        return Tensor.of(matrix.levels().astype(np.int8))
    return Tensor(cast(_codes(matrix), np.int8), matrix.codes.shape, np.dtype(np.int8))


def _offset(matrix: Matrix) -> int:
    """What is subtracted from each code in the file, to make symmetric ones signed."""
    is_signed = matrix.is_integer and matrix.spec.bits <= 8 and matrix.zero_point is None
    return matrix.spec.levels.zero if is_signed else 0


def _codes(matrix: Matrix) -> Node:
    dtype, bits, offset = code_dtype(matrix), matrix.spec.bits, _offset(matrix)
    if isinstance(matrix.spec.levels, Float8):
        return as_node(matrix.codes.view(dtype))
    if bits in (4, 8, 16):
        return as_node((matrix.codes.astype(np.int32) - offset).astype(dtype))

    # ONNX has no such width. A runtime joins these planes of bits once, when it folds constants.
    def join(planes: list[Array]) -> Array:
        places = np.arange(8, dtype=np.uint8)
        codes = sum((plane[:, None] >> places & 1) << i for i, plane in enumerate(planes))
        flat = jnp.ravel(codes)[: matrix.codes.size].astype(jnp.int32)
        return flat.reshape(matrix.codes.shape) - offset

    planes = [np.packbits(matrix.codes >> i & 1, bitorder="little") for i in range(bits)]
    return cast(trace(join, list(map(Tensor.of, planes))), dtype)


def _grid(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """Float32 scales and any zero points, `[group, column]`, from as few bytes as are stored."""

    def widen(scale: Array, zero_point: Array | None, unit: Array | None) -> Any:
        scale = scale.astype(jnp.float32) if unit is None else scale.astype(jnp.float32) * unit
        return jax.tree.map(lambda x: jnp.broadcast_to(x, matrix.grid_shape), (scale, zero_point))

    scale = matrix.scale
    scale = scale.astype(jnp.bfloat16) if scale.dtype == jnp.float8_e8m0fnu else scale
    return trace(widen, *jax.tree.map(Tensor.of, (scale, matrix.zero_point, matrix.unit)))


def while_running(fn: Callable[..., Sequence[Array]], *operands: Any) -> list[Tensor]:
    """Traces a kernel's plain definition, and marks that its weights are chosen while running."""
    made = trace(fn, *operands)
    return [replace(y, node=Node("Identity", [y.node], picks_weights=True)) for y in made]


@rule(DEQUANTIZE.primitive.name)
def _dequantized(eqn: JaxprEqn, *leaves: Tensor) -> list[Any]:
    stack, _ = eqn.params["tree"].unflatten(leaves)
    if not all_known(stack):
        return while_running(in_plain_jax(eqn), *leaves)
    return [trace(jnp.stack, list(map(values, matrices_at(stack, range(stack.count))))).node]
