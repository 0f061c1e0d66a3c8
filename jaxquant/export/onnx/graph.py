"""ONNX nodes that point at their inputs. Only those that an output reaches are ever written."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike
from onnx import helper

# Nodes that are not ONNX operators. A RESULT is one of several that its input makes, and a
# SIZE is a symbolic one, as an int64 scalar.
INPUT, CONSTANT, RESULT, SIZE, UNSUPPORTED = "input", "constant", "result", "size", "unsupported"

# The dtypes that the graph does not compute in, but that a constant keeps in the file.
NARROW_IN_FILES = ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4")

next_number = itertools.count().__next__


@dataclass(eq=False, repr=False)
class Node:
    """An operator and its result.

    Attributes:
        op: The name of an ONNX operator, or one of our own kinds of node.
        inputs: Its operands.
        attributes: The operator's attributes. A subgraph is a `Body`.
        data: Depends on `op`: an INPUT's dtype, a function that makes a CONSTANT's array, a
            RESULT's position, a SIZE's expression, an UNSUPPORTED's message, or how many results an
            operator with several has.
        shape: The shape of its result, if that is known.
        picks_weights: Whether it chooses among stored weights while running.
        packed_dtype: The dtype of the codes, if it dequantizes a weight for MatMulNBits.
        has_rounded_weights: Whether it is a float product with quantized weights.
        follows_bfloat16: Whether JAX computes it from bfloat16 values.
        shortcut: A cheaper node among its sources, which differs only in the signs of zeros.
        quick_gate: For a sigmoid or `erfc`, its argument and a cheaper node that loses its tail.
        quick_activation: For a silu or gelu, a cheaper node that loses its tail.
        number: Its place in the graph's order. Later nodes have higher numbers.
    """

    op: str
    inputs: list["Node"] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    data: Any = None
    shape: tuple[int, ...] | None = None
    picks_weights: bool = False
    packed_dtype: Any = None
    has_rounded_weights: bool = False
    follows_bfloat16: bool = False
    shortcut: "Node | None" = None
    quick_gate: "tuple[Node, Node] | None" = None
    quick_activation: "Node | None" = None
    number: float = field(default_factory=next_number)

    def become(self, other: "Node") -> None:
        """Gives its readers the result of an earlier node."""
        self.op, self.inputs = other.op, other.inputs
        self.attributes, self.data = other.attributes, other.data

    def bodies(self) -> list["Body"]:
        return [body for body in self.attributes.values() if isinstance(body, Body)]

    def sources(self) -> Iterator["Node"]:
        yield from self.inputs
        for body in self.bodies():
            yield from body.inputs + body.outputs


@dataclass(eq=False, repr=False)
class Tensor:
    """A variable of a jaxpr, and the node that computes it.

    Attributes:
        node: Its result has the `carrier` of `dtype`.
        shape: The variable's shape, in which sizes may be symbolic.
        dtype: The variable's dtype in JAX.
        known: A function that computes its value, if that does not depend on the model's inputs.
        is_folded: Whether the file holds that value, and not the steps that make it.
    """

    node: Node
    shape: tuple[int, ...]
    dtype: np.dtype
    known: Callable[[], Any] | None = None
    is_folded: bool = False

    @classmethod
    def folded(cls, make: Callable[[], Any], like: Any) -> "Tensor":
        """A constant with the shape and dtype of `like`, which `make` computes when needed."""
        wide = carrier(like.dtype)
        stored = like.dtype if like.dtype.name in NARROW_IN_FILES else wide
        array = functools.cache(lambda: np.asarray(make(), like.dtype).astype(stored, copy=False))
        node = Node(CONSTANT, data=array, shape=like.shape)
        node = node if stored == wide else cast(node, wide)
        return cls(node, like.shape, like.dtype, make, True)

    @classmethod
    def of(cls, array: Any) -> "Tensor":
        return cls.folded(lambda: array, array)

    @classmethod
    def input(cls, shape: tuple[int, ...], dtype: np.dtype) -> "Tensor":
        return cls(Node(INPUT, data=carrier(dtype), shape=shape), shape, dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def array(self) -> np.ndarray:
        assert self.known
        return np.asarray(self.known())


@dataclass(eq=False, repr=False)
class Body:
    """A subgraph. It owns the nodes from the number `first` to the node that holds it."""

    first: int
    inputs: list[Node]
    outputs: list[Node]
    dtypes: list[np.dtype]

    @classmethod
    def of(cls, first: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> "Body":
        dtypes = [carrier(y.dtype) for y in outputs]
        return cls(first, [x.node for x in inputs], [y.node for y in outputs], dtypes)


def is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def carrier(dtype: np.dtype) -> np.dtype:
    """The dtype that the graph computes in.

    Few runtimes have kernels for floats narrower than float32, or integers narrower than a byte.
    """
    if is_float(dtype):
        return np.dtype(np.float32) if dtype.itemsize < 4 else dtype
    if jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize == 1:
        return np.dtype(np.int8 if jnp.issubdtype(dtype, jnp.signedinteger) else np.uint8)
    return dtype


def onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def is_symbolic(sizes: Any) -> bool:
    """Whether a size, or any in a pytree of them, depends on the shapes of the inputs."""
    return any(map(jax.export.is_symbolic_dim, jax.tree.leaves(sizes)))


def scalar(size: Any) -> Node:
    """A size as an int64."""
    return as_node(size if is_symbolic(size) else np.int64(size))


def as_node(x: Any) -> Node:
    """Makes any operand a node. A list or tuple is a vector of int64, as shapes and axes are."""
    if isinstance(x, Node | Tensor):
        return x if isinstance(x, Node) else x.node
    if is_symbolic(x) and isinstance(x, list | tuple):
        entries = (op("Unsqueeze", n, [0]) if is_symbolic(n) else [n] for n in x)
        return op("Concat", *entries, axis=0)
    if is_symbolic(x):
        return Node(SIZE, data=x, shape=())
    array = np.array(x, np.int64) if isinstance(x, list | tuple) else np.asarray(x)
    return Node(CONSTANT, data=lambda: array, shape=array.shape)


def op(name: str, *inputs: Any, **attributes: Any) -> Node:
    return Node(name, [as_node(x) for x in inputs], attributes)


def results(node: Node, count: int) -> list[Node]:
    """A node for each result of an operator that has several."""
    node.data = count
    return [Node(RESULT, [node], data=i) for i in range(count)]


def full(shape: Sequence[int], value: float, dtype: DTypeLike) -> Node:
    """An array of one value, which takes no room in the file."""
    return op("Expand", np.array(value, dtype), shape)


def constant_value(node: Node) -> float | None:
    """The number that all elements of a node equal, if it is a constant or a broadcast of one."""
    while node.op in ("Expand", "Reshape"):
        node = node.inputs[0]
    if node.op == "Cast" and node.inputs[0].op == CONSTANT:  # The file holds a narrow float.
        node = node.inputs[0]
    is_single = node.op == CONSTANT and node.shape is not None and math.prod(node.shape) == 1
    return float(node.data().item()) if is_single else None


def cast(x: Node | Tensor, dtype: DTypeLike) -> Node:
    return op("Cast", x, to=onnx_type(dtype))


def reshape(x: Node | Tensor, shape: Sequence[int]) -> Node:
    node = as_node(x)
    node = node.inputs[0] if node.op == "Reshape" else node
    if node.shape == tuple(shape):
        return node
    if sum(map(is_symbolic, shape)) == 1 and 0 not in shape:  # Optimizers see through a constant.
        shape = [-1 if is_symbolic(n) else n for n in shape]
    return op("Reshape", node, tuple(shape), **({"allowzero": 1} if 0 in shape else {}))


def transpose(x: Node | Tensor, order: Iterable[int]) -> Node:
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
