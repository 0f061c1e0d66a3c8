"""Makes the batch size dynamic, by comparing the graphs for several sizes.

Tracing with a symbolic size would fail wherever a model or a kernel calls `len`. The graphs must
be the same but for constants that are linear in the size, as shapes are.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxquant.onnx.graph import CONSTANT, Body, Node, as_node, onnx_type, op, reached, reshape
from jaxquant.onnx.model import Shape

NAME = "batch"


def probe_sizes(example: int) -> list[int]:
    """All are above 1, at which JAX drops broadcasts. Two fix a line, and the third checks it."""
    return [max(example, 2) + step for step in (0, 1009, 2003)]


def join_shapes(shapes: Sequence[Sequence[int]], sizes: list[int]) -> Shape:
    return [
        dims[0] if len(set(dims)) == 1 else NAME if list(dims) == sizes else None
        for dims in zip(*shapes)
    ]


def generalize(bodies: Sequence[Body], sizes: list[int], batched: Node) -> None:
    """Changes the first body to fit any size, which it reads from its input `batched`."""
    graphs = [reached(body.outputs + body.inputs) for body in bodies]
    outlines = [_outline(nodes, body) for nodes, body in zip(graphs, bodies)]
    if any(outline != outlines[0] for outline in outlines):
        raise _refusal("runs different operations", sizes)

    lines = {}
    for nodes in zip(*graphs):
        if nodes[0].op == CONSTANT and (line := _fit([node.data() for node in nodes], sizes)):
            lines[nodes[0]] = line

    size = reshape(op("Shape", batched, end=1), ())
    made = [size]
    for node in graphs[0]:
        # Optimizers see through a constant shape more easily.
        line = lines.get(node.inputs[1]) if node.op == "Reshape" and not node.attributes else None
        if line and np.count_nonzero(line[0]) == 1:
            node.inputs[1] = as_node(np.where(line[0], -1, line[1]))
    for node, (slope, offset) in lines.items():
        made.append(op("Add", op("Mul", size, slope), offset))
        node.attributes = {"to": onnx_type(node.data().dtype)}
        node.op, node.inputs, node.data = "Cast", [made[-1]], None
    # The new nodes come before all but the inputs, and so lie outside every loop.
    added = reached(made, graphs[0][-1].number + 1)
    for i, node in enumerate(added):
        node.number = bodies[0].first + (i + 1) / (len(added) + 1)


def _outline(nodes: list[Node], body: Body) -> list[Any]:
    position = {node: i for i, node in enumerate(nodes)}
    outline: list[Any] = [position[node] for node in body.outputs]
    for node in nodes:
        settings = {key: x for key, x in node.attributes.items() if not isinstance(x, Body)}
        data = None if node.op == CONSTANT else node.data
        outline.append((node.op, [position[source] for source in node.sources()], settings, data))
    return outline


def _fit(arrays: list[np.ndarray], sizes: list[int]) -> tuple[np.ndarray, np.ndarray] | None:
    """The whole numbers that make each array `slope * size + offset`, or None if all are equal."""
    if any(array.shape != arrays[0].shape for array in arrays):
        raise _refusal("holds constants of different shapes", sizes)
    if all(array.tobytes() == arrays[0].tobytes() for array in arrays[1:]):
        return None
    first, second = (array.astype(np.int64) for array in arrays[:2])
    slope = (second - first) // (sizes[1] - sizes[0])
    offset = first - slope * sizes[0]
    if not all(np.array_equal(slope * size + offset, x) for size, x in zip(sizes, arrays)):
        raise _refusal("holds numbers that are not linear in the size", sizes)
    return slope, offset


def _refusal(cause: str, sizes: list[int]) -> ValueError:
    return ValueError(
        f"The batch size cannot be dynamic: at sizes {sizes} the function {cause}. "
        "Export it with dynamic_batch=False."
    )
