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
    """A low-rank update `down @ up` to each matrix of a weight, as in LoRA.

    Attributes:
        down: `[*stack, inputs, rank]`. `stack` is the weight's `QArray.stack_shape`.
        up: `[*stack, rank, outputs]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> adapter = jq.lora.Adapter(down=jnp.ones((1, 64, 4)), up=jnp.zeros((1, 4, 32)))
        >>> (adapter.down @ adapter.up).shape
        (1, 64, 32)
    """

    down: Array
    up: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class QArray(Serializable):
    """A quantized weight: packed codes and their scales, `value = (code - zero_point) * scale`.

    Make one with `quantize`, `quantize_tree` or `convert`. It is a pytree whose arrays keep the
    weight's leading stack axes, so `vmap` and `scan` can map over layers. Inside a `shard_map` that
    splits the arrays, it stands for the device's block of the weight.

    Attributes:
        codes: The quantized values, arranged as `packing` says.
        scale: One for each group, output channel or matrix.
        zero_point: One for each scale, or None if the format is symmetric.
        unit: For `"nvfp4"`, a second scale for each whole matrix. Otherwise None.
        spec: The number format and granularity.
        item_layout: Which axes are inputs and which are outputs, apart from the leading stack axes.
        dtype: The float dtype that it stands for.
        adapter: A low-rank update that is added to the values; see `jaxquant.lora`.
        unsplit: The weight's explicit mesh axes, last axis first, if its codes could not be split
            over them.
        basis: A scaling, reordering and rotation of the inputs, in which the codes were rounded.
        packing: How the arrays lie in memory, which depends on the platform; see `repack`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> q = jq.quantize(jnp.ones((64, 32)), jq.Spec("int4", group_size=32))
        >>> q
        QArray(int4 g32, shape=(64, 32), dtype=float32)
        >>> q.size, q.nbytes
        (2048, 1152)
    """

    codes: Array
    scale: Array
    zero_point: Array | None
    unit: Array | None
    spec: Spec = field(metadata={"static": True})
    item_layout: Layout = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})
    adapter: Adapter | None = None
    unsplit: tuple[Any, ...] = field(default=(), metadata={"static": True})
    basis: Basis | None = None
    packing: Packing = field(default=TILED, metadata={"static": True})

    @classmethod
    def of(
        cls, matrices: Matrices, layout: Layout, dtype: jnp.dtype, basis: Basis | None = None
    ) -> "QArray":
        """Builds a weight from a flat stack of quantized matrices.

        Args:
            matrices: The codes and scales.
            layout: How the weight's axes map to those matrices.
            dtype: The float dtype that it stands for.
            basis: The change of basis in which the matrices were rounded, if any.

        Returns:
            A `QArray` of the shape `layout.shape`.
        """
        leading, item_layout = layout.unstacked()
        m, basis = jax.tree.map(
            lambda part: part.reshape(*leading, -1, *part.shape[1:]), (matrices, basis)
        )
        parts = m.codes, m.scale, m.zero_point, m.unit
        return cls(*parts, m.spec, item_layout, dtype, basis=basis, packing=m.packing)

    @property
    def leading(self) -> tuple[int, ...]:
        """The sizes of the axes that only stack matrices."""
        # After a tree map, `codes` may be a sharding, a boolean or anything else.
        return getattr(self.codes, "shape", ())[: -self.packing.rank]

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The sizes of the leading stack axes, then the number of matrices in each item."""
        return self.codes.shape[: 1 - self.packing.rank]

    @property
    def layout(self) -> Layout:
        """Which of the weight's axes are inputs, outputs and stacks."""
        is_per_device = jax.sharding.get_abstract_mesh().manual_axes
        item = self._held_layout() if is_per_device else self.item_layout
        return item.stacked(self.leading)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the float weight."""
        return self.layout.shape

    @property
    def ndim(self) -> int:
        """The number of axes of the float weight."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements of the float weight."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes really held: codes, scales, zero points and padding."""
        return sum(part.size * itemsize_bits(part.dtype) // 8 for part in jax.tree.leaves(self))

    def __repr__(self) -> str:
        shape = (*self.leading, *self.item_layout.shape)
        return f"QArray({self.spec}, shape={shape}, dtype={self.dtype})"

    def describe(self) -> str:
        """Describes the format and layout, which `flax.serialization` checks on restoring.

        Returns:
            One line of text, which is the same for every packing.
        """
        layout = self.item_layout
        runs = " ".join(f"{role.name.lower()}={size}" for role, size in layout.runs)
        rotation = self.basis.block if self.basis else 1
        return f"{self.spec} {list(layout.shape)} ({runs} taps={layout.taps} rotation={rotation})"

    def packed_like(self, other: "QArray | None" = None) -> "QArray":
        """Repacks the weight to match another.

        Args:
            other: The weight whose packing to take. None stands for the CPU's, which files use.

        Returns:
            The same values in that packing.
        """
        packing = other.packing if other else TILED
        if packing == self.packing:
            return self
        return self.with_matrices(self.matrices().repack(packing))

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(
            f"{self!r} is a stored weight, not an array. Pass it to a function from jq.quantized, "
            "or get its values with jq.dequantize."
        )

    def frozen(self) -> "QArray":
        """Stops gradients to everything but the adapter.

        Returns:
            A weight with the same values.
        """
        return replace(jax.lax.stop_gradient(self), adapter=self.adapter)

    def flat_adapter(self) -> Adapter | None:
        """Merges the adapter's stack axes into one, as `matrices` does for the codes.

        Returns:
            An adapter whose arrays have three axes, or None if the weight has none.
        """
        return jax.tree.map(lambda part: part.reshape(-1, *part.shape[-2:]), self.adapter)

    def flat_basis(self) -> Basis | None:
        """Merges the basis's stack axes into one, as `matrices` does for the codes.

        Returns:
            A basis whose arrays have two axes, or None if the weight has none.
        """
        return jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), self.basis)

    def unrounded(self, w: Array) -> Array:
        """Arranges a float weight as this one's matrices, in its basis.

        Args:
            w: Floats of this weight's shape.

        Returns:
            The float32 `[matrix, input, output]` values that the codes would approximate.
        """
        matrices, basis = self.layout.to_matrices(w.astype(jnp.float32)), self.flat_basis()
        return basis.to_stored(matrices) if basis else matrices

    def matrices(self) -> Matrices:
        """Views the weight as a flat stack of quantized matrices, as kernels take it.

        Returns:
            The same codes and scales, without the adapter and basis.
        """
        dtype = self.packing.codes_dtype(self.spec)
        if self.codes.dtype != dtype and not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"The codes of {self!r} have become {self.codes.dtype}, as a cast of a whole tree "
                "makes them. Cast the float weights before they are quantized."
            )
        # A cast of a tree's floats changes the grids too, and kernels read only some dtypes.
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
        """Replaces the codes and scales.

        Args:
            matrices: The new ones, in any packing.

        Returns:
            A weight with this one's layout, adapter and basis.
        """
        new = QArray.of(matrices, self.layout, self.dtype)
        return replace(new, adapter=self.adapter, basis=self.basis, unsplit=self.unsplit)

    def _held_layout(self) -> Layout:
        """The layout of the part that this device holds, which inside a `shard_map` is a shard."""
        whole = self.packing.codes_shape(self.item_layout.matrices_shape, self.spec.bits)
        held = self._item_shape(self.codes)
        rows = {part.shape[-1] for part in jax.tree.leaves(self.basis)}
        if held == whole and rows <= {self.item_layout.matrices_shape[1]}:
            return self.item_layout
        shards = [max(size // held_size, 1) for size, held_size in zip(whole, held)]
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
