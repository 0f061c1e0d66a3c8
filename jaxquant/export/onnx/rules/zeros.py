"""The signs of zeros, which ONNX Runtime loses in `Where`, `Sign` and every maximum.

Putting them back takes several passes over an array. So a rule offers both forms, and the quick one
is written wherever no output can tell them apart, as when a relu is read by a matmul.
"""

from collections.abc import Callable

import numpy as np

from jaxquant.export.onnx.graph import (
    Body,
    Node,
    Tensor,
    carrier,
    constant_value,
    is_float,
    op,
    reached,
)

# Operators that may turn the sign of a zero into a real difference, as a divisor's does.
REVEALING = {"BitCast", "Loop", "Pow", "Reciprocal"}
# Those whose results do not depend on it. XLA leaves the sign of a long sum of zeros open.
HIDING = {
    *("Abs", "Cos", "Cosh", "Exp", "Log", "QuantizeLinear", "Shape"),
    *("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("AveragePool", "Conv", "ConvInteger", "MatMul", "ReduceSum"),
}


def signs(x: Tensor) -> Tensor:
    """The sign of each element as plus or minus one, also for zeros."""
    one = np.ones((), carrier(x.dtype))
    return Tensor(op("Clip", op("Add", x, op("Reciprocal", x)), -one, one), x.shape, x.dtype)


def with_signs(y: Node, wanted: Node | Tensor | None = None) -> Node:
    """Gives the zeros of `y` the `wanted` signs, or by default plus.

    Its other elements must have those signs already. `y` itself becomes the result's shortcut.
    """
    exact = op("Abs", y) if wanted is None else op("Mul", op("Abs", y), wanted)
    exact.shortcut = y
    return exact


def keeping_signs(pick: Callable[..., Node], *operands: Tensor) -> Node:
    """`pick(*operands)` with the right zeros, if `pick` maps signs to its result's signs."""
    if not is_float(operands[0].dtype):
        return pick(*operands)
    return with_signs(pick(*operands), pick(*map(signs, operands)))


def take_shortcuts(body: Body) -> None:
    """Turns each node whose zeros' signs reach no output into its shortcut."""
    needed, signs_matter = set(body.outputs), set(body.outputs)
    for node in reversed(reached(body.outputs)):
        if node not in needed:
            continue
        while node.shortcut and node not in signs_matter:
            quick = node.shortcut
            node.become(quick)
            node.shortcut = quick.shortcut
        needed.update(node.sources())
        if node.op in REVEALING or (node in signs_matter and not _hides_signs(node)):
            signs_matter.update(node.sources())
        elif node.op == "Div":
            signs_matter.add(node.inputs[1])


def _hides_signs(node: Node) -> bool:
    return node.op in HIDING or (node.op == "Add" and any(map(constant_value, node.inputs)))
