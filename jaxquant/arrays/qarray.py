"""The stored form of a quantized weight."""

import math
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxquant.arrays.layout import Axes, Layout
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import saturate
from jaxquant.arrays.sharding import auto_sharded, part_spec, weight_spec
from jaxquant.arrays.spec import Spec


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class QArray:
    """A float array held as packed codes: `value = (code - zero_point) * scale`.

    The arrays are those of `Matrices`, behind any leading axes of the weight that only stack
    matrices, so that `vmap` and `scan` can map over them. `item_layout` describes the other axes.
    """

    codes: Array
    scale: Array
    zero_point: Array | None
    spec: Spec = field(metadata={"static": True})
    item_layout: Layout = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})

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

    def matrices(self) -> Matrices:
        """The same codes, as kernels take them."""
        parts = (self.codes, self.scale, self.zero_point)
        flat = jax.tree.map(lambda part: part.reshape(-1, *part.shape[-3:]), parts)
        _, depth, columns = self.item_layout.matrices_shape
        return Matrices(flat[0], flat[1], flat[2], self.spec, depth, columns)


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


def store(w: ArrayLike, spec: Spec, layout: Layout, name: str) -> QArray:
    """`quantize` for any layout. Errors call the weight `name`."""
    if not isinstance(spec, Spec):
        raise TypeError(f"Expected a Spec such as Spec('int8'), got {spec!r}.")
    w = jnp.asarray(w)
    if not jnp.issubdtype(w.dtype, jnp.floating) or w.size == 0:
        raise ValueError(f"{name} must be a non-empty float array, got {w.dtype}{list(w.shape)}.")
    q, finite = _store(w, spec, layout)
    if not isinstance(finite, jax.core.Tracer) and not finite:
        cause = "NaN" if jnp.isnan(w).any() else "an infinity (or a value beyond float32)"
        raise ValueError(f"{name} holds {cause}, so it cannot be quantized.")
    return q


@partial(jax.jit, static_argnums=(1, 2))
def _store(w: Array, spec: Spec, layout: Layout) -> tuple[QArray, Array]:
    leading, item_layout = layout.unstacked()

    def pack(w: Array) -> QArray:
        m = Matrices.quantize(layout.to_matrices(jax.lax.stop_gradient(w)), spec)
        q = QArray(m.codes, m.scale, m.zero_point, spec, item_layout, w.dtype)
        return jax.tree.map(lambda part: part.reshape(*leading, -1, *part.shape[1:]), q)

    def specs() -> QArray:
        parts = jax.eval_shape(pack, jax.ShapeDtypeStruct(w.shape, w.dtype))
        return jax.tree.map(lambda p: part_spec(jax.typeof(w).sharding, layout, p.shape), parts)

    q = auto_sharded(pack, specs, w)
    return q, jnp.isfinite(q.scale).all()


def dequantize(q: QArray) -> Array:
    """The float array that `q` stands for, in its original shape and dtype."""
    if not isinstance(q, QArray):
        raise TypeError(f"Expected a QArray, got {type(q).__name__}. Trees take dequantize_tree.")
    return _dequantize(q)


@jax.jit
def _dequantize(q: QArray) -> Array:
    def unpack(q: QArray) -> Array:
        return q.layout.from_matrices(saturate(q.matrices().dequantize(), q.dtype))

    return auto_sharded(unpack, lambda: weight_spec(jax.typeof(q.codes).sharding, q.layout), q)
