"""ONNX nodes that point at their inputs. Only those that an output reaches are ever written."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from onnx import helper

# Nodes that are not ONNX operators. A RESULT is one of several that its input makes.
INPUT, CONSTANT, RESULT, UNSUPPORTED = "input", "constant", "result", "unsupported"

next_number = itertools.count().__next__


@dataclass(eq=False, repr=False)
class Node:
    """An operator and its result.

    Attributes:
        data: What the operator is not told: an INPUT's dtype, a CONSTANT's function that makes its
            array, a RESULT's position, an UNSUPPORTED's message, or another node's result count.
        picks_weights: Whether it chooses among stored weights while running.
        packed_dtype: Its codes', if it dequantizes a weight for a kernel that repacks them.
        number: Later nodes have higher ones.
    """

    op: str
    inputs: list["Node"] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    data: Any = None
    shape: tuple[int, ...] | None = None
    picks_weights: bool = False
    packed_dtype: Any = None
    number: float = field(default_factory=next_number)

    def bodies(self) -> list["Body"]:
        return [body for body in self.attributes.values() if isinstance(body, Body)]

    def sources(self) -> Iterator["Node"]:
        yield from self.inputs
        for body in self.bodies():
            yield from body.inputs + body.outputs


@dataclass(eq=False, repr=False)
class Value:
    """A variable of a jaxpr. Floats narrower than float32 are float32 in its node.

    Attributes:
        known: Computes it, if it does not depend on the model's inputs.
        is_folded: Whether the file holds it as it is, and not the steps that make it.
    """

    node: Node
    shape: tuple[int, ...]
    dtype: Any
    known: Callable[[], Any] | None = None
    is_folded: bool = False

    @classmethod
    def folded(cls, make: Callable[[], Any], like: Any) -> "Value":
        array = functools.cache(lambda: np.asarray(make(), like.dtype))
        node = Node(CONSTANT, data=array, shape=like.shape)
        node = node if carrier(like.dtype) == like.dtype else cast(node, np.float32)
        return cls(node, like.shape, like.dtype, make, True)

    @classmethod
    def of(cls, array: Any) -> "Value":
        return cls.folded(lambda: array, array)

    @classmethod
    def input(cls, shape: tuple[int, ...], dtype: Any) -> "Value":
        return cls(Node(INPUT, data=carrier(dtype), shape=shape), shape, dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def array(self) -> np.ndarray:
        assert self.known
        return np.asarray(self.known())


@dataclass(eq=False, repr=False)
class Body:
    """A subgraph. It owns the nodes from the number `first` to the node that holds it."""

    first: int
    inputs: list[Node]
    outputs: list[Node]
    dtypes: list[Any]

    @classmethod
    def of(cls, first: int, inputs: Sequence[Value], outputs: Sequence[Value]) -> "Body":
        dtypes = [carrier(y.dtype) for y in outputs]
        return cls(first, [x.node for x in inputs], [y.node for y in outputs], dtypes)


def carrier(dtype: Any) -> Any:
    """The dtype that the graph computes in. Few runtimes have kernels for narrow floats."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def as_node(x: Any) -> Node:
    """A list or tuple stands for a vector of int64, as shapes and axes are."""
    if isinstance(x, Node | Value):
        return x if isinstance(x, Node) else x.node
    array = np.array(x, np.int64) if isinstance(x, list | tuple) else np.asarray(x)
    return Node(CONSTANT, data=lambda: array, shape=array.shape)


def op(name: str, *inputs: Any, **attributes: Any) -> Node:
    return Node(name, [as_node(x) for x in inputs], attributes)


def results(node: Node, count: int) -> list[Node]:
    node.data = count
    return [Node(RESULT, [node], data=i) for i in range(count)]


def cast(x: Any, dtype: Any) -> Node:
    return op("Cast", x, to=onnx_type(dtype))


def reshape(x: Any, shape: Sequence[int]) -> Node:
    node = as_node(x)
    node = node.inputs[0] if node.op == "Reshape" else node
    if node.shape == tuple(shape):
        return node
    return op("Reshape", node, tuple(shape), **({"allowzero": 1} if 0 in shape else {}))


def transpose(x: Any, order: Iterable[int]) -> Node:
    node, order = as_node(x), [int(axis) for axis in order]
    if node.op == "Transpose":
        node, order = node.inputs[0], [node.attributes["perm"][axis] for axis in order]
    return node if order == sorted(order) else op("Transpose", node, perm=order)


def reached(outputs: Iterable[Node], first: float = 0) -> list[Node]:
    """The nodes that `outputs` need, in order, leaving out those before the number `first`."""
    found: set[Node] = set()
    waiting = list(outputs)
    while waiting:
        node = waiting.pop()
        if node not in found and node.number >= first:
            found.add(node)
            waiting.extend(node.sources())
    return sorted(found, key=lambda node: node.number)
