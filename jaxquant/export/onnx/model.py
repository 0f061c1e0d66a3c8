"""Writes nodes as an ONNX model."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxquant.export.call import TracedCall
from jaxquant.export.onnx.graph import (
    CONSTANT,
    INPUT,
    RESULT,
    UNSUPPORTED,
    Body,
    Node,
    cast,
    is_symbolic,
    next_number,
    onnx_type,
    op,
    reached,
)
from jaxquant.export.onnx.rules.activations import use_quick_activations
from jaxquant.export.onnx.rules.zeros import take_shortcuts

# This is the first version with int4 and with scales in blocks. A few operators need a later one.
OPSET = 21
LATER_OPERATORS = {"BitCast": 26}


def check_supported(body: Body) -> None:
    messages = [node.data for node in reached(body.outputs) if node.op == UNSUPPORTED]
    if messages:
        raise NotImplementedError("\n".join(dict.fromkeys(messages)))


def make_model(body: Body, call: TracedCall) -> onnx.ModelProto:
    use_quick_activations(body)
    take_shortcuts(body)
    _shield_outer_values(body)
    writer = _Writer(body, call)
    shapes = (
        [[str(n) if is_symbolic(n) else n for n in x.shape] for x in types.values()]
        for types in (call.inputs, call.outputs)
    )
    graph = writer.graph(body, list(call.outputs), *shapes)
    version = max([OPSET, *(LATER_OPERATORS.get(node.op, 0) for node in writer.names)])
    model = helper.make_model_gen_version(
        graph, opset_imports=[helper.make_opsetid("", version)], producer_name="jaxquant"
    )
    for name, array in writer.initializers.values():
        model.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
    return model


def _shield_outer_values(root: Body) -> None:
    """Makes subgraphs read each value that is computed outside them through an idle Reshape.

    When ONNX Runtime drops two casts of an input that cancel, it forgets to tell the subgraphs.
    """
    nodes, computed = reached(root.outputs), set[Node]()
    for node in nodes:
        if any(x.op == INPUT or x in computed for x in node.sources()):
            computed.add(node)

    def shielded(x: Node, body: Body) -> Node:
        if x not in computed or x.number >= body.first:
            return x
        shape = Node("Shape", [x], number=body.first - 0.5)
        computed.add(reshaped := Node("Reshape", [x, shape], {"allowzero": 1}))
        reshaped.number = body.first - 0.25
        return reshaped

    # Inner subgraphs come first.
    for body in (body for node in nodes for body in node.bodies()):
        for node in reached(body.outputs, body.first):
            node.inputs = [shielded(x, body) for x in node.inputs]
        body.outputs = [shielded(x, body) for x in body.outputs]


class _Writer:
    def __init__(self, root: Body, call: TracedCall) -> None:
        self.root, self.packed = root, set[str]()
        self.names = dict(zip(root.inputs, call.inputs))
        self.prefix = "t"  # Of our own names, which must differ from the user's.
        while any(name.startswith(self.prefix) for name in (*call.inputs, *call.outputs)):
            self.prefix += "_"
        # By content, so that a tied weight is stored once.
        self.initializers: dict[Any, tuple[str, np.ndarray]] = {}

    def graph(
        self, body: Body, names: Sequence[str], input_shapes: Sequence[Any], shapes: Sequence[Any]
    ) -> onnx.GraphProto:
        nodes = reached(body.outputs, body.first)
        inner = {
            node
            for holder in nodes
            for held in holder.bodies()
            for node in reached(held.outputs, held.first)
        }
        own = [n for n in nodes if n not in inner and n.op not in (CONSTANT, INPUT, RESULT)]
        protos, written = [], dict[Any, str]()
        for node in (each for last in own for each in self._with_copies(last, body)):
            # Sites that read one value each round it. Once is enough.
            key = node.op, *map(self._name, node.inputs), str(node.attributes)
            if key in written:
                self.names[node] = written[key]
            else:
                protos.append(self._node(node))
                written[key] = self._name(node)
        # An output needs a node of its own: it may be an input, a constant or another output.
        protos += [
            helper.make_node("Identity", [self._name(node)], [name])
            for node, name in zip(body.outputs, names)
        ]
        describe = helper.make_tensor_value_info
        inputs = [
            describe(self._name(node), onnx_type(node.data), shape)
            for node, shape in zip(body.inputs, input_shapes)
        ]
        outputs = list(map(describe, names, map(onnx_type, body.dtypes), shapes))
        return helper.make_graph(protos, "jaxquant", inputs, outputs)

    def _with_copies(self, node: Node, body: Body) -> list[Node]:
        """Lists `node`, after the nodes that give it its own copy of a weight if it needs one.

        ONNX Runtime does not fuse a weight that two matmuls share, and fails on one from outside a
        subgraph. So such a node reads a slice of the whole weight, which the runtime folds into a
        copy. Each slice has another end, or the runtime would merge them again.
        """
        if node.packed_dtype is None:
            return [node]
        weight = self._name(node.inputs[0])
        if body is self.root and weight not in self.packed:
            self.packed.add(weight)
            return [node]
        first, whole = next_number(), ([0], [2**40 + len(self.names)])
        for i, part in enumerate(node.inputs):
            # Slice takes no 4-bit values, so it needs casts for all but the second, the scale.
            copy = op("Slice", part if i == 1 else cast(part, np.int16), *whole)
            node.inputs[i] = copy if i == 1 else cast(copy, node.packed_dtype)
        return [*(new for new in reached(node.inputs, first) if new.op != CONSTANT), node]

    def _node(self, node: Node) -> onnx.NodeProto:
        name, attributes = self._name(node), dict(node.attributes)
        for key, body in node.attributes.items():
            if isinstance(body, Body):
                names = [f"{name}_{key}_{i}" for i in range(len(body.outputs))]
                # Loops need the rank of their counter and condition. The rest is inferred.
                ranks = [() if n.shape == () else None for n in body.inputs]
                attributes[key] = self.graph(body, names, ranks, [None] * len(names))
        outputs = [f"{name}_{i}" for i in range(node.data)] if node.data else [name]
        return helper.make_node(node.op, [*map(self._name, node.inputs)], outputs, **attributes)

    def _name(self, node: Node) -> str:
        if node not in self.names:
            name = f"{self.prefix}{len(self.names)}"
            if node.op == RESULT:
                name = f"{self._name(node.inputs[0])}_{node.data}"
            elif node.op == CONSTANT:
                array = node.data()
                key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
                name, _ = self.initializers.setdefault(key, (name, array))
            self.names[node] = name
        return self.names[node]
