"""The signs of zeros, which ONNX Runtime loses in `Where`, `Sign` and every maximum.

Putting them back takes several passes over an array. So a rule offers both forms, and the quick one
is written wherever no output can tell them apart, as when a relu is read by a matmul.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxquant.export.onnx.graph import CONSTANT, Body, Node, Tensor, carrier, is_float, op, reached

# Operators that may turn the sign of a zero into a real difference, as a divisor's does.
REVEALING = {"BitCast", "Loop", "Pow", "Reciprocal"}
# Those whose results do not depend on it. XLA leaves the sign of a long sum of zeros open.
HIDING = {
    *("Abs", "Cos", "Cosh", "Exp", "Log", "QuantizeLinear", "Shape"),
    *("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("AveragePool", "Conv", "ConvInteger", "MatMul", "ReduceSum"),
}


def signs(x: Tensor) -> Tensor:
    """Plus or minus one, for zeros too."""
    one = np.ones((), carrier(x.dtype))
    return Tensor(op("Clip", op("Add", x, op("Reciprocal", x)), -one, one), x.shape, x.dtype)


def with_signs(y: Node, wanted: Node | Tensor | None = None) -> Node:
    """`y`, whose zeros take the `wanted` signs, which its other elements have. None is plus."""
    exact = op("Abs", y) if wanted is None else op("Mul", op("Abs", y), wanted)
    exact.shortcut = y
    return exact


def keeping_signs(pick: Callable[..., Node], *operands: Tensor) -> Node:
    """`pick(*operands)`, for an operation that gives its result's signs if given theirs."""
    if not is_float(operands[0].dtype):
        return pick(*operands)
    return with_signs(pick(*operands), pick(*map(signs, operands)))


def constant(node: Node) -> float | None:
    """The number that all elements of a node are, if it is plain that there is one."""
    while node.op in ("Expand", "Reshape"):
        node = node.inputs[0]
    if node.op == "Cast" and node.inputs[0].op == CONSTANT:  # From a narrow float.
        node = node.inputs[0]
    is_single = node.op == CONSTANT and node.shape is not None and math.prod(node.shape) == 1
    return float(node.data().item()) if is_single else None


def take_shortcuts(body: Body) -> None:
    """Turns each node whose zeros' signs reach no output into its shortcut."""
    needed, seen = set(body.outputs), set(body.outputs)
    for node in reversed(reached(body.outputs)):
        if node not in needed:
            continue
        while node.shortcut and node not in seen:
            quick = node.shortcut
            node.become(quick)
            node.shortcut = quick.shortcut
        needed.update(node.sources())
        if node.op in REVEALING or (node in seen and not _hides_signs(node)):
            seen.update(node.sources())
        elif node.op == "Div":
            seen.add(node.inputs[1])


def _hides_signs(node: Node) -> bool:
    return node.op in HIDING or (node.op == "Add" and any(map(constant, node.inputs)))
