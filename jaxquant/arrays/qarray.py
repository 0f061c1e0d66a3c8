"""The stored form of a quantized weight."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxquant.arrays.basis import Basis
from jaxquant.arrays.layout import Axes, Layout
from jaxquant.arrays.matrices import SCALE_DTYPES, Matrices
from jaxquant.arrays.packing import TILE, packed_shape
from jaxquant.arrays.rounding import LARGEST_SCALE, saturate
from jaxquant.arrays.sharding import (
    auto_sharded,
    can_split_depth,
    explicit_spec,
    move,
    part_spec,
    shard_layout,
    weight_spec,
)
from jaxquant.arrays.spec import Spec
from jaxquant.ops.numerics import largest_magnitude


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
    Inside a `shard_map` that splits the arrays, it stands for the device's block of the weight.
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
        is_per_device = jax.sharding.get_abstract_mesh().manual_axes
        item = self._held_layout() if is_per_device else self.item_layout
        return item.stacked(self.codes.shape[:-4])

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
        shape = (*getattr(self.codes, "shape", ())[:-4], *self.item_layout.shape)
        return f"QArray({self.spec}, shape={shape}, dtype={self.dtype})"

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(
            f"{self!r} is a stored weight, not an array. Pass it to a function from jq.quantized, "
            "or get its values with jq.dequantize."
        )

    def frozen(self) -> "QArray":
        """The same array, through which gradients reach only its adapter."""
        return replace(jax.lax.stop_gradient(self), adapter=self.adapter)

    def flat_adapter(self) -> Adapter | None:
        """The adapter with one leading axis, like `matrices`."""
        return jax.tree.map(lambda part: part.reshape(-1, *part.shape[-2:]), self.adapter)

    def flat_basis(self) -> Basis | None:
        return jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), self.basis)

    def unrounded(self, w: Array) -> Array:
        """Floats of its shape as float32 matrices in its basis: what its codes would round."""
        matrices, basis = self.layout.to_matrices(w.astype(jnp.float32)), self.flat_basis()
        return basis.to_stored(matrices) if basis else matrices

    def matrices(self) -> Matrices:
        """The same codes, as kernels take them."""
        if self.codes.dtype != jnp.uint8:
            raise TypeError(
                f"The codes of {self!r} have become {self.codes.dtype}, as a cast of a whole tree "
                "makes them. Cast the float weights before they are quantized."
            )
        # A cast of a tree's floats reaches these too, but kernels read only some dtypes.
        scale = self.scale if self.scale.dtype in SCALE_DTYPES else self.scale.astype(jnp.float32)
        others = jax.tree.map(
            lambda part: part if part.dtype.kind == "u" else part.astype(jnp.float32),
            (self.zero_point, self.unit),
        )
        parts = (self.codes, scale, *others)
        flat = jax.tree.map(lambda part: part.reshape(-1, *part.shape[-3:]), parts)
        _, depth, columns = self._held_layout().matrices_shape
        return Matrices(flat[0], flat[1], flat[2], flat[3], self.spec, depth, columns)

    def _held_layout(self) -> Layout:
        """`item_layout`, less what `shard_map` has given to other devices."""
        whole, held = (
            packed_shape(self.item_layout.matrices_shape, self.spec.bits),
            self.codes.shape[-4:],
        )
        if held == whole:
            return self.item_layout
        shards = [max(all_of_it // own, 1) for all_of_it, own in zip(whole, held)]
        layout = shard_layout(self.item_layout, shards)
        if layout is None or not self._is_block(layout):
            raise ValueError(
                f"{self!r} has codes {list(held)} of {list(whole)} and scales "
                f"{list(self.scale.shape[-4:])}, which are no block of the weight. A shard needs "
                f"whole tiles of {TILE} columns and whole groups, each with its own scales and "
                "adapter. jit, or a shard_map inside the quantized function, takes any split."
            )
        return layout

    def _is_block(self, layout: Layout) -> bool:
        """Whether all the arrays describe `layout`, a shard of `item_layout`."""
        count, depth, columns = layout.matrices_shape
        _, all_depth, all_columns = self.item_layout.matrices_shape
        codes = packed_shape(layout.matrices_shape, self.spec.bits)
        groups = -(-depth // self.spec.group_length(depth))
        grid = (count, 1, 1) if self.spec.per_tensor else (*codes[:2], groups)
        fits = [
            self.codes.shape[-4:] == codes,
            columns == all_columns or columns % TILE == 0,
            depth == all_depth or can_split_depth(self.spec, all_depth, all_depth // depth),
            depth == all_depth or self.basis is None,
            *(part.shape[-4:-1] == grid for part in jax.tree.leaves((self.scale, self.zero_point))),
            *(part.shape[-2] == count for part in jax.tree.leaves(self.basis)),
            self.unit is None or self.unit.shape[-4] == count,
        ]
        if self.adapter:
            down, up = self.adapter
            fits += [down.shape[-3:-1] == (count, depth), up.shape[-3::2] == (count, columns)]
        return all(fits)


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
    check_has_values(w, name)
    w = jnp.asarray(w)
    if not jnp.issubdtype(w.dtype, jnp.floating) or w.size == 0:
        raise ValueError(f"{name} must be a non-empty float array, got {w.dtype}{list(w.shape)}.")
    q, largest = _store(w, spec, layout, seed, _known_sharding(w))
    # The scales tell of any trouble, which spares ordinary weights a second pass.
    if not isinstance(largest, jax.core.Tracer) and not float(largest) < 2.0**100:
        check_finite(w, name)
        if largest > LARGEST_SCALE or not jnp.isfinite(dequantize(q)).all():
            raise ValueError(f"{name} holds values too near float32's largest for {spec}.")
    return split_like(q, w)


def check_has_values(x: Any, name: str) -> None:
    if isinstance(x, jax.ShapeDtypeStruct):
        raise TypeError(f"{name} is abstract, with no values.")
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted():
        raise ValueError(f"{name} has been deleted. Was it donated to a jitted function?")


def check_finite(w: Array, name: str) -> None:
    finite = jnp.isfinite(w.astype(jnp.float32)).all()
    if not isinstance(finite, jax.core.Tracer) and not finite:
        cause = "NaN" if jnp.isnan(w).any() else "an infinity (or a value beyond float32)"
        raise ValueError(f"{name} holds {cause}, so it cannot be quantized.")


@partial(jax.jit, static_argnums=(1, 2, 4))
def _store(
    w: Array, spec: Spec, layout: Layout, seed: Array | None, sharding: NamedSharding | None
) -> tuple[QArray, Array]:
    def pack(w: Array, seed: Array | None) -> QArray:
        return QArray.of(Matrices.quantize(layout.to_matrices(w), spec, seed), layout, w.dtype)

    q = pack_sharded(pack, layout, w, seed)
    if sharding and not sharding.mesh.explicit_axes:  # Or XLA may make them whole on each device.
        q = jax.lax.with_sharding_constraint(q, part_shardings(q, sharding))
    scales = q.scale.astype(jnp.float32) * (1 if q.unit is None else q.unit)
    return q, largest_magnitude(scales, tuple(range(scales.ndim))).squeeze()


def stored_shapes(w: Any, spec: Spec, layout: Layout) -> QArray:
    """What `store` returns, with only a shape and dtype in each field."""
    return _store.eval_shape(jax.ShapeDtypeStruct(w.shape, w.dtype), spec, layout, None, None)[0]


def pack_sharded(pack: Callable[..., QArray], layout: Layout, w: Array, *others: Any) -> QArray:
    """`pack(w, *others)`, split over the explicit mesh axes of `w`."""
    sharding = jax.typeof(w).sharding

    def specs() -> QArray:
        whole = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (w, *others))
        parts = jax.eval_shape(pack, *whole)
        return jax.tree.map(lambda part: part_spec(sharding, layout, part.shape), parts)

    return _noting_split(auto_sharded(pack, specs, w, *others), sharding)


def part_shardings(q: QArray, weight: NamedSharding) -> QArray:
    """A sharding for each array of `q`, given the weight's. Adapters and bases are replicated."""
    if len(weight.spec) > q.ndim:
        raise ValueError(f"{weight.spec} has more axes than {q!r}.")

    def own(part: Any) -> NamedSharding:
        is_split = part.ndim == q.codes.ndim
        spec = part_spec(weight, q.layout, part.shape) if is_split else PartitionSpec()
        return weight.update(spec=spec)

    return jax.tree.map(own, q)


def place(q: QArray, weight: NamedSharding) -> QArray:
    """`jax.device_put` for a stored weight, given the sharding that it would have as floats."""
    return _noting_split(jax.tree.map(move, q, part_shardings(q, weight)), weight)


def split_like(q: QArray, w: Array) -> QArray:
    """`q` with the sharding of `w`, unless that is still for the compiler to choose."""
    return place(q, sharding) if (sharding := _known_sharding(w)) else q


def _known_sharding(w: Array) -> NamedSharding | None:
    sharding = None if isinstance(w, jax.core.Tracer) else w.sharding
    return (
        sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.manual_axes else None
    )


def _noting_split(q: QArray, weight: NamedSharding) -> QArray:
    """Sets `unsplit`, so that `dequantize` gives back the weight's type."""
    wanted = explicit_spec(weight.mesh, (*weight.spec, *[None] * q.ndim)[: q.ndim])
    is_implied = not any(wanted) or weight_spec(jax.typeof(q.codes).sharding, q.layout) == wanted
    return replace(q, unsplit=() if is_implied else tuple(wanted)[::-1])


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
        return q.layout.from_matrices(saturate(values, jax.dtypes.canonicalize_dtype(q.dtype)))

    def spec() -> PartitionSpec:
        codes = jax.typeof(q.codes).sharding
        if q.unsplit:
            return explicit_spec(codes.mesh, (*q.unsplit, *[None] * q.ndim)[: q.ndim][::-1])
        return weight_spec(codes, q.layout)

    return auto_sharded(unpack, spec, q)
