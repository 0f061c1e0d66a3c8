"""The stored form of a quantized weight."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.dtypes import itemsize_bits

from jaxquant.arrays.basis import Basis
from jaxquant.arrays.layout import Layout
from jaxquant.arrays.matrices import SCALE_DTYPES, Matrices
from jaxquant.arrays.packing import TILED, Packing
from jaxquant.arrays.serialization import Serializable
from jaxquant.arrays.sharding import can_split_depth, shard_layout
from jaxquant.arrays.spec import Spec


class Adapter(NamedTuple):
    """A low-rank change `down @ up` to each matrix of a weight."""

    down: Array
    up: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class QArray(Serializable):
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
    packing: Packing = field(default=TILED, metadata={"static": True})

    @classmethod
    def of(
        cls, matrices: Matrices, layout: Layout, dtype: jnp.dtype, basis: Basis | None = None
    ) -> "QArray":
        leading, item_layout = layout.unstacked()
        m, basis = jax.tree.map(
            lambda part: part.reshape(*leading, -1, *part.shape[1:]), (matrices, basis)
        )
        parts = m.codes, m.scale, m.zero_point, m.unit
        return cls(*parts, m.spec, item_layout, dtype, basis=basis, packing=m.packing)

    @property
    def leading(self) -> tuple[int, ...]:
        """The sizes of the axes that only stack matrices."""
        # Tree maps put shardings, booleans and the like in the fields.
        return getattr(self.codes, "shape", ())[: -self.packing.rank]

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """Those, and how many matrices lie behind them."""
        return self.codes.shape[: 1 - self.packing.rank]

    @property
    def layout(self) -> Layout:
        is_per_device = jax.sharding.get_abstract_mesh().manual_axes
        item = self._held_layout() if is_per_device else self.item_layout
        return item.stacked(self.leading)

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
        return sum(part.size * itemsize_bits(part.dtype) // 8 for part in jax.tree.leaves(self))

    def __repr__(self) -> str:
        shape = (*self.leading, *self.item_layout.shape)
        return f"QArray({self.spec}, shape={shape}, dtype={self.dtype})"

    def describe(self) -> str:
        layout = self.item_layout
        runs = " ".join(f"{role.name.lower()}={size}" for role, size in layout.runs)
        rotation = self.basis.block if self.basis else 1
        return f"{self.spec} {list(layout.shape)} ({runs} taps={layout.taps} rotation={rotation})"

    def packed_like(self, other: "QArray | None" = None) -> "QArray":
        packing = other.packing if other else TILED
        return (
            self if packing == self.packing else self.with_matrices(self.matrices().repack(packing))
        )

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
        dtype = self.packing.codes_dtype(self.spec)
        if self.codes.dtype != dtype and not jnp.issubdtype(dtype, jnp.floating):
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
        codes, scale, zero_point, unit = jax.tree.map(
            lambda part: part.reshape(-1, *part.shape[1 - self.packing.rank :]),
            (self.codes.astype(dtype), scale, *others),
        )
        _, depth, columns = self._held_layout().matrices_shape
        return Matrices(codes, scale, zero_point, unit, self.spec, depth, columns, self.packing)

    def with_matrices(self, matrices: Matrices) -> "QArray":
        """The same weight with other codes and scales, or with the same in another packing."""
        new = QArray.of(matrices, self.layout, self.dtype)
        return replace(new, adapter=self.adapter, basis=self.basis, unsplit=self.unsplit)

    def _held_layout(self) -> Layout:
        """`item_layout`, less what `shard_map` has given to other devices."""
        whole = self.packing.codes_shape(self.item_layout.matrices_shape, self.spec.bits)
        held = self._item_shape(self.codes)
        rows = {part.shape[-1] for part in jax.tree.leaves(self.basis)}
        if held == whole and rows <= {self.item_layout.matrices_shape[1]}:
            return self.item_layout
        shards = [max(all_of_it // own, 1) for all_of_it, own in zip(whole, held)]
        layout = shard_layout(self.item_layout, shards)
        if layout is None or not self._is_block(layout):
            raise ValueError(
                f"{self!r} has codes {list(held)} of {list(whole)} and scales "
                f"{list(self._item_shape(self.scale))}, which are no block of the weight. A shard "
                f"needs whole tiles of {self.packing.width} columns and whole groups and blocks, "
                "each with its own scales, basis and adapter. jit, or a shard_map inside the "
                "quantized function, takes any split."
            )
        return layout

    def _item_shape(self, part: Array) -> tuple[int, ...]:
        return part.shape[-self.packing.rank :]

    def _is_block(self, layout: Layout) -> bool:
        """Whether all the arrays describe `layout`, a shard of `item_layout`."""
        count, depth, columns = layout.matrices_shape
        _, all_depth, all_columns = self.item_layout.matrices_shape
        codes = self.packing.codes_shape(layout.matrices_shape, self.spec.bits)
        groups = -(-depth // self.spec.group_length(depth))
        grid = (count, 1, 1) if self.spec.per_tensor else (*codes[:2], groups)
        grids, basis = jax.tree.leaves((self.scale, self.zero_point)), self.basis
        fits = [
            self._item_shape(self.codes) == codes,
            columns == all_columns or columns % self.packing.width == 0,
            depth == all_depth
            or can_split_depth(self.spec, self.packing, all_depth, all_depth // depth),
            depth == all_depth or not basis or (basis.order is None and depth % basis.block == 0),
            *(self._item_shape(part)[:3] == grid for part in grids),
            *(part.shape[-2:] == (count, depth) for part in jax.tree.leaves(basis)),
            self.unit is None or self._item_shape(self.unit)[0] == count,
        ]
        if self.adapter:
            down, up = self.adapter
            fits += [down.shape[-3:-1] == (count, depth), up.shape[-3::2] == (count, columns)]
        return all(fits)
