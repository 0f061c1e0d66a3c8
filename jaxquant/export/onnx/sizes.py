"""Computes symbolic sizes, such as `2*batch`, from the shapes of the model's inputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxquant._compat import evaluate_size, size_variables
from jaxquant.export.onnx.graph import SIZE, Body, Node, Tensor, cast, op, reached
from jaxquant.export.onnx.translate import trace

SIZES = np.dtype(np.int32)


def compute_sizes(body: Body, inputs: Sequence[Tensor]) -> None:
    """Turns each SIZE node into operators, which come first and so lie outside every loop."""
    nodes = reached(body.outputs)
    wanted = [node for node in nodes if node.op == SIZE]
    if not wanted:
        return
    axes = {n: _axis(x, i) for x in inputs[::-1] for i, n in enumerate(x.shape)}
    variables = _solve(axes)
    for size in dict.fromkeys(node.data for node in wanted):
        if missing := size not in axes and size_variables(size) - variables.keys():
            raise ValueError(
                f"The size {min(missing)!r} cannot be read from an input. It needs an axis that is "
                "just that size, or a multiple of it plus a number."
            )
        if size not in axes:
            axes[size] = cast(trace(partial(evaluate_size, size), variables), np.int64)
    added = reached([axes[node.data] for node in wanted], nodes[-1].number + 1)
    for i, node in enumerate(added):
        node.number = body.first + (i + 1) / (len(added) + 1)
    for node in wanted:
        node.become(op("Identity", axes[node.data]))


def _axis(x: Tensor, axis: int) -> Node:
    return op("Gather", op("Shape", x), np.int64(axis))


def _solve(axes: dict[Any, Node]) -> dict[str, Tensor]:
    """The variables that an axis depends on alone, and linearly."""
    variables: dict[str, Tensor] = {}
    for size, node in axes.items():
        if len(names := size_variables(size)) == 1:
            (name,) = names
            first, second, far = (evaluate_size(size, {name: n}) for n in (1, 2, 1001))
            slope = int(second - first)
            if slope and far == first + 1000 * slope:
                steps = op("Div", op("Sub", node, np.int64(first - slope)), np.int64(slope))
                variables[name] = Tensor(cast(steps, SIZES), (), SIZES)
    return variables
