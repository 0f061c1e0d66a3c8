"""Products of floats and a stored matrix, in the pattern that becomes ONNX Runtime's MatMulNBits.

That kernel keeps the weights packed, but by default it rounds its inputs to 8 bits in blocks.
"""

import numpy as np
from jax.extend.core import JaxprEqn

from jaxquant.arrays import Spec
from jaxquant.arrays.basis import HADAMARD
from jaxquant.arrays.rounding import SMALLEST_SCALE, from_groups, to_groups
from jaxquant.export.matrix import Matrix
from jaxquant.export.onnx import weights
from jaxquant.export.onnx.graph import Node, Tensor, as_node, op, reshape
from jaxquant.export.onnx.translate import rule, trace
from jaxquant.kernels.operands import Settings

# Inputs that must keep their precision are split into this many terms of 8 bits each.
PARTS = 3
# The kernel's block, where the weights have no groups to give it one.
USUAL_BLOCK = 32


def multiply(rows: Tensor, matrix: Matrix, settings: Settings) -> Node:
    """`rows[row, depth] @ matrix`, where the rows have been rounded as the settings say."""
    if settings.precise or not (matrix.is_integer and matrix.spec.bits <= 8):
        y = op("MatMul", rows, weights.values(matrix))
        y.has_rounded_weights = True
        return y
    w, block = weights.dequantize_linear(matrix), matrix.group if matrix.is_grouped else USUAL_BLOCK
    w.packed_dtype = weights.code_dtype(matrix)
    if settings.activations == Spec("int8", group_size=block):
        return op("MatMul", rows, w)
    groups = trace(lambda x: to_groups(x, 1, block)[None], rows)
    parts = Tensor(_parts(groups), (PARTS, *groups.shape[1:]), rows.dtype)
    y = op("MatMul", trace(lambda x: from_groups(x, 2, matrix.depth), parts), w)
    return op("ReduceSum", y, [0], keepdims=0)


def _parts(groups: Tensor) -> Node:
    """Terms that add up to the groups, and that the kernel's rounding leaves as they are."""
    parts, rest = [], groups.node
    for _ in range(PARTS - 1):
        peak = op("ReduceMax", op("Abs", rest), [3])
        step = op("Max", op("Div", peak, np.float32(127)), np.float32(SMALLEST_SCALE))
        parts.append(op("Mul", op("Round", op("Div", rest, step)), step))
        rest = op("Sub", rest, parts[-1])
    return op("Concat", *parts, rest, axis=0)


@rule(HADAMARD.primitive.name)
def _hadamard(eqn: JaxprEqn, x: Tensor) -> list[Node]:
    """Has the runtime build the matrix when it folds constants, as it could outweigh a weight."""
    block = eqn.params["block"]
    signs = as_node(np.full((1, 1), block**-0.5, np.float32))
    for _ in range(block.bit_length() - 1):
        halves = (op("Concat", signs, right, axis=1) for right in (signs, op("Neg", signs)))
        signs = op("Concat", *halves, axis=0)
    return [reshape(op("MatMul", reshape(x, (x.size // block, block)), signs), x.shape)]
