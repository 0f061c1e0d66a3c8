"""The stored form of a quantized weight."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxquant.arrays.basis import Basis
from jaxquant.arrays.layout import Axes, Layout
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import saturate
from jaxquant.arrays.sharding import auto_sharded, part_spec, weight_spec
from jaxquant.arrays.spec import Spec


class Adapter(NamedTuple):
    """A low-rank change `down @ up` to each matrix of a weight."""

    down: Array
    up: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class QArray:
    """A float array held as packed codes: `value = (code - zero_point) * scale`.

    The arrays are those of `Matrices`, behind any leading axes of the weight that only stack
    matrices, so that `vmap` and `scan` can map over them. `item_layout` describes the other axes.
    With a `basis`, the codes stand for the matrices in that basis.
    An `adapter` is added to the values; see `jaxquant.lora`.
    """

    codes: Array
    scale: Array
    zero_point: Array | None
    unit: Array | None
    spec: Spec = field(metadata={"static": True})
    item_layout: Layout = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})
    adapter: Adapter | None = None
    # The weight's explicit mesh axes, from its last axis back, if its codes could not be split so.
    unsplit: tuple[Any, ...] = field(default=(), metadata={"static": True})
    basis: Basis | None = None

    @classmethod
    def of(
        cls, matrices: Matrices, layout: Layout, dtype: jnp.dtype, basis: Basis | None = None
    ) -> "QArray":
        leading, item_layout = layout.unstacked()
        m, basis = jax.tree.map(
            lambda part: part.reshape(*leading, -1, *part.shape[1:]), (matrices, basis)
        )
        return cls(m.codes, m.scale, m.zero_point, m.unit, m.spec, item_layout, dtype, basis=basis)

    @property
    def layout(self) -> Layout:
        return self.item_layout.stacked(self.codes.shape[:-4])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes really held: codes, scales, zero points and padding."""
        return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(self))

    def __repr__(self) -> str:
        # Tree maps put shardings, booleans and the like in the fields.
        shape = self.shape if hasattr(self.codes, "shape") else self.item_layout.shape
        return f"QArray({self.spec}, shape={shape}, dtype={self.dtype})"

    def frozen(self) -> "QArray":
        """The same array, through which gradients reach only its adapter."""
        return replace(jax.lax.stop_gradient(self), adapter=self.adapter)

    def flat_adapter(self) -> Adapter | None:
        """The adapter with one leading axis, like `matrices`."""
        return jax.tree.map(lambda part: part.reshape(-1, *part.shape[-2:]), self.adapter)

    def flat_basis(self) -> Basis | None:
        return jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), self.basis)

    def matrices(self) -> Matrices:
        """The same codes, as kernels take them."""
        parts = (self.codes, self.scale, self.zero_point, self.unit)
        flat = jax.tree.map(lambda part: part.reshape(-1, *part.shape[-3:]), parts)
        _, depth, columns = self.item_layout.matrices_shape
        return Matrices(flat[0], flat[1], flat[2], flat[3], self.spec, depth, columns)


def quantize(w: ArrayLike, spec: Spec, contract_axes: Axes = 0, *, stack_axes: Axes = ()) -> QArray:
    """Quantizes a weight.

    Args:
        w: A float array with only finite values. One that is traced cannot be checked; its
            non-finite values make their whole group NaN.
        spec: The format and granularity.
        contract_axes: The axes that a product sums over. Scales are shared along them.
        stack_axes: The axes that hold separate matrices, such as layers for `scan`.

    >>> quantize(jnp.ones((64, 32)), Spec("int4", group_size=32)).nbytes
    1152
    """
    return store(w, spec, Layout.from_axes(jnp.shape(w), contract_axes, stack_axes), "The array")


def store(w: ArrayLike, spec: Spec, layout: Layout, name: str, seed: Array | None = None) -> QArray:
    """`quantize` for any layout. Errors call the weight `name`. A `seed` rounds stochastically."""
    if not isinstance(spec, Spec):
        raise TypeError(f"Expected a Spec such as Spec('int8'), got {spec!r}.")
    w = jnp.asarray(w)
    if not jnp.issubdtype(w.dtype, jnp.floating) or w.size == 0:
        raise ValueError(f"{name} must be a non-empty float array, got {w.dtype}{list(w.shape)}.")
    q, finite = _store(w, spec, layout, seed)
    if not isinstance(finite, jax.core.Tracer) and not finite:
        check_finite(w, name)
    return q


def check_finite(w: Array, name: str) -> None:
    finite = jnp.isfinite(w.astype(jnp.float32)).all()
    if not isinstance(finite, jax.core.Tracer) and not finite:
        cause = "NaN" if jnp.isnan(w).any() else "an infinity (or a value beyond float32)"
        raise ValueError(f"{name} holds {cause}, so it cannot be quantized.")


@partial(jax.jit, static_argnums=(1, 2))
def _store(w: Array, spec: Spec, layout: Layout, seed: Array | None) -> tuple[QArray, Array]:
    def pack(w: Array, seed: Array | None) -> QArray:
        return QArray.of(Matrices.quantize(layout.to_matrices(w), spec, seed), layout, w.dtype)

    q = auto_sharded(pack, lambda: _specs_like(w, spec, layout), w, seed)
    wanted = jax.typeof(w).sharding.spec
    if any(wanted) and weight_spec(jax.typeof(q.codes).sharding, layout) != wanted:
        q = replace(q, unsplit=tuple(wanted)[::-1])
    return q, jnp.isfinite(q.scale.astype(jnp.float32)).all()


def stored_shapes(w: Any, spec: Spec, layout: Layout) -> QArray:
    """What `store` returns, with only a shape and dtype in each field."""
    return _store.eval_shape(jax.ShapeDtypeStruct(w.shape, w.dtype), spec, layout, None)[0]


def _specs_like(w: Array, spec: Spec, layout: Layout) -> QArray:
    sharding = jax.typeof(w).sharding
    return jax.tree.map(
        lambda p: part_spec(sharding, layout, p.shape), stored_shapes(w, spec, layout)
    )


def dequantize(q: QArray) -> Array:
    """The float array that `q` stands for, in its original shape and dtype."""
    if not isinstance(q, QArray):
        raise TypeError(f"Expected a QArray, got {type(q).__name__}. Trees take dequantize_tree.")
    return _dequantize(q)


@jax.jit
def _dequantize(q: QArray) -> Array:
    def unpack(q: QArray) -> Array:
        values = q.matrices().dequantize()
        if basis := q.flat_basis():
            values = basis.from_stored(values)
        if adapter := q.flat_adapter():
            values += adapter.down @ adapter.up
        return q.layout.from_matrices(saturate(values, q.dtype))

    def spec() -> PartitionSpec:
        if q.unsplit:
            return PartitionSpec(*(*q.unsplit, *[None] * q.ndim)[: q.ndim][::-1])
        return weight_spec(jax.typeof(q.codes).sharding, q.layout)

    return auto_sharded(unpack, spec, q)
