"""A stored matrix as ONNX initializers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxquant.arrays import tiles
from jaxquant.arrays.formats import Float8, Integer
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import from_groups, to_groups
from jaxquant.kernels.plain import LONGEST_SPAN
from jaxquant.native.primitive import in_plain_jax
from jaxquant.onnx.graph import CONSTANT, Node, Value, cast, op, reshape
from jaxquant.onnx.translate import all_known, rule, trace


class Matrix:
    """One of a stack whose fields are known values. Nothing is unpacked until it is written.

    Eight-bit codes stay unsigned: without VNNI, ONNX Runtime's products with signed ones saturate.
    """

    def __init__(self, stack: Matrices, index: int) -> None:
        self.stack, self.index, self.spec = stack, index, stack.spec
        self.shape = self.depth, self.columns = stack.depth, stack.columns
        self.group = self.spec.group_length(self.depth)
        self.groups = -(-self.depth // self.group)
        levels = self.spec.levels
        self.is_integer = isinstance(levels, Integer) and not stack.has_float_zero_point
        self.is_signed = self.is_integer and self.spec.bits <= 4 and stack.zero_point is None
        width = next(bits for bits in (4, 8, 16) if bits >= self.spec.bits)
        self.dtype = jnp.dtype(f"int{width}" if self.is_signed else f"uint{width}")
        if isinstance(levels, Float8):
            self.dtype = jnp.dtype(levels.dot_dtype)
        # What is taken from each code before it is stored, and the stored code of zero.
        self.offset = levels.zero if self.is_signed else 0
        self.zero = levels.zero - self.offset

    @property
    def fits_integer_product(self) -> bool:
        """Whether bytes times its codes, summed in int32, give the product up to a scale."""
        is_plain = self.is_integer and self.spec.bits <= 8 and self.stack.zero_point is None
        return is_plain and self.groups == 1 and self.depth <= LONGEST_SPAN

    def array(self) -> np.ndarray:
        """The stored codes, `[depth, column]`."""
        packed = self._part(self.stack.codes)
        codes = np.asarray(_unpack(packed, self.spec.bits, *self.shape))
        if isinstance(self.spec.levels, Float8):
            return codes.astype(np.uint8).view(self.dtype)
        return (codes - self.offset).astype(self.dtype)

    def codes(self) -> Node:
        if self.spec.bits in (4, 8, 16):
            return Node(CONSTANT, data=functools.cache(self.array), shape=self.shape)
        # ONNX has no such width. A runtime unpacks these once, when it folds constants.
        packed = Value.of(self._part(self.stack.codes))
        codes = trace(lambda x: _unpack(x, self.spec.bits, *self.shape) - self.offset, packed)
        return cast(codes, self.dtype)

    def scale(self) -> Value:
        """Float32 `[group, column]`, from as few bytes as it is stored in."""
        part = self.stack.scale
        dtype = jnp.dtype(jnp.bfloat16 if part.dtype == jnp.float8_e8m0fnu else part.dtype)
        scale = trace(lambda x: x.astype(jnp.float32), self._by_group(part, dtype))
        if self.stack.unit is None:
            return scale
        return trace(jnp.multiply, scale, Value.of(self._part(self.stack.unit).reshape(())))

    def zero_point(self) -> Value | None:
        part = self.stack.zero_point
        return None if part is None else self._by_group(part, part.dtype)

    def dequantize_linear(self) -> Node:
        """Its values, by the operator that runtimes fuse into a matmul. For `is_integer`."""
        shape = (self.groups, self.columns) if self.groups > 1 else (self.columns,)
        parts = [reshape(self.scale(), shape)]
        if zero_point := self.zero_point():
            parts.append(cast(reshape(zero_point, shape), self.dtype))
        elif self.zero:
            parts.append(op("Expand", np.array(self.zero, self.dtype), shape))
        blocks = {"axis": 0, "block_size": self.group} if self.groups > 1 else {"axis": 1}
        return op("DequantizeLinear", self.codes(), *parts, **blocks)

    def parts(self) -> tuple[Value, Value, Value | None]:
        """The operands of `decode`, with the codes in a dtype that any operator takes."""
        dtype = {4: "int8", 8: "uint8", 16: "int32"}.get(self.spec.bits, "int16")
        dtype = "float32" if isinstance(self.spec.levels, Float8) else dtype
        codes = Value(cast(self.codes(), dtype), self.shape, np.dtype(dtype))
        return codes, self.scale(), self.zero_point()

    def decode(self, codes: Array, scale: Array, zero_point: Array | None) -> Array:
        """The values of codes `[..., depth, column]`, given a grid `[..., group, column]`."""
        levels = to_groups(codes.astype(jnp.float32), -2, self.group)
        if not isinstance(self.spec.levels, Float8):
            zero = self.zero if zero_point is None else zero_point[..., None, :]
            levels = self.spec.levels.decode(levels, zero)
        return from_groups(levels * scale[..., None, :], -2, self.depth)

    def values(self) -> Value:
        """Its values, by operators that a runtime folds into a float constant."""
        return trace(self.decode, *self.parts())

    def _part(self, part: Any) -> Any:
        return part.array()[self.index, None]

    def _by_group(self, part: Any, dtype: Any) -> Value:
        def make() -> Array:
            return tiles.from_tiles(self._part(part).astype(dtype), self.columns)[0]

        shape = (self.groups, self.columns)
        held = Value.folded(
            make, jax.ShapeDtypeStruct((1, 1) if self.spec.per_tensor else shape, dtype)
        )
        return trace(lambda x: jnp.broadcast_to(x, shape), held)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _unpack(packed: Array, bits: int, depth: int, columns: int) -> Array:
    return tiles.from_tiles(tiles.unpack(packed, bits, depth), columns)[0]


def each_matrix(stack: Matrices) -> list[Matrix]:
    return [Matrix(stack, i) for i in range(stack.codes.shape[0])]


def while_running(fn: Callable[..., Sequence[Array]], *operands: Any) -> list[Value]:
    """`trace`, for the plain definition of a kernel whose weights are chosen by the graph."""
    made = trace(fn, *operands)
    return [replace(y, node=Node("Identity", [y.node], picks_weights=True)) for y in made]


@rule("dequantize")
def _dequantized(eqn: JaxprEqn, *leaves: Value) -> list[Any]:
    stack, _ = eqn.params["tree"].unflatten(leaves)
    if not all_known(stack):
        return while_running(in_plain_jax(eqn), *leaves)
    matrices = each_matrix(stack)
    return [trace(jnp.stack, [matrix.values() for matrix in matrices]).node]
