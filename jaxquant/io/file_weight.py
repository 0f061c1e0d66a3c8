"""A quantized weight as files hold it: one row for each output column, with no tiles."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant.arrays import Layout, QArray, Spec, tiles
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.devices import repack
from jaxquant.arrays.qarray import Adapter
from jaxquant.arrays.tiles import QUAD, TILE
from jaxquant.io.tensors import LazyTensor

# The parts that have a row for each output column.
BY_COLUMN = ("codes", "scale", "zero_point")
# The padding of a last tile affects no value, but is saved under this suffix so that a loaded
# weight equals the saved one bit for bit.
SPARE = ".spare"


@dataclass(frozen=True, eq=False)
class FileWeight:
    """A `QArray`'s static fields, and its arrays in the shapes that `part_shapes` lists.

    Attributes:
        leading: The sizes of the axes that only stack matrices, as in `QArray.leading`.
        basis_block: The block size of its basis, or None if it has no basis.
    """

    spec: Spec
    item_layout: Layout
    dtype: np.dtype
    parts: Mapping[str, LazyTensor]
    leading: tuple[int, ...] = ()
    basis_block: int | None = None
    unsplit: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        rank = self.parts["adapter.down"].shape[-1] if "adapter.down" in self.parts else 0
        layout, shapes = self.layout, part_shapes(self.spec, self.layout, rank)
        if math.prod(layout.matrices_shape) != math.prod(layout.shape):
            raise ValueError(f"the shape {layout.shape} contradicts its layout.")
        needed = ["codes", "scale"] + ["zero_point"] * (not self.spec.symmetric)
        needed += ["unit"] * (self.spec.scale_dtype == jnp.float8_e4m3fn)
        for name in (*needed, *self.parts):
            if (shape := self.parts[name].shape) != shapes[name]:
                raise ValueError(f"{name} should have the shape {shapes[name]}, but has {shape}.")
        if self.parts["codes"].dtype != np.uint8:
            raise ValueError(f"codes should be uint8, but are {self.parts['codes'].dtype}.")

    @property
    def layout(self) -> Layout:
        return self.item_layout.stacked(self.leading)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def format(self) -> str:
        return str(self.spec)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def skeleton(self) -> QArray:
        """The `QArray`, with the name of a part in place of each array."""

        def if_present(name: str) -> Any:
            return name if name in self.parts else None

        down, up = map(if_present, ("adapter.down", "adapter.up"))
        adapter, basis = down and Adapter(down, up), None
        if self.basis_block is not None:
            factors, order, mean = map(if_present, ("basis.scale", "basis.order", "basis.mean"))
            basis = Basis(factors, order, self.basis_block).centred(mean)
        codes, scale, zero_point, unit = map(if_present, (*BY_COLUMN, "unit"))
        static = self.spec, self.item_layout, self.dtype
        return QArray(codes, scale, zero_point, unit, *static, adapter, self.unsplit, basis)

    def abstract(self) -> QArray:
        """The `QArray`, with a shape and dtype in place of each array."""
        return jax.tree.map(
            lambda name: jax.ShapeDtypeStruct(self.tiled_shape(name), self.parts[name].dtype),
            self.skeleton(),
        )

    def tiled_shape(self, name: str) -> tuple[int, ...]:
        """The shape of a part in the `QArray`."""
        count, tile_count, lines, width = tiles.packed_shape(
            self.item_layout.matrices_shape, self.spec.bits
        )
        _, *shape = self.parts[name].shape
        if name == "codes":
            shape = [tile_count, lines, width]
        elif name in BY_COLUMN and not self.spec.per_tensor:
            shape = [tile_count, shape[1], width // QUAD]
        elif name in (*BY_COLUMN, "unit"):
            shape = [1, 1, 1]
        return (*self.leading, count, *shape)

    def tiled(self, name: str, array: np.ndarray, index: tuple[slice, ...]) -> Array | np.ndarray:
        """Cuts the block at `index` out of one of the `QArray`'s arrays.

        `array` is that part as the file holds it. Only the pages of that block are read, so a
        device's share of a weight costs no more than its own size.
        """
        shape = self.tiled_shape(name)
        if name not in BY_COLUMN:
            return np.array(array.reshape(shape)[index])
        across, rows = (range(*at.indices(n)) for at, n in zip(index[-3:-1], shape[-3:-1]))
        # Codes are read in whole packs. A line holds as many bytes of a column as a quad has codes.
        lines, size = (tiles.pack_shape(self.spec.bits)[1], QUAD) if name == "codes" else (1, 1)
        skip, width = rows.start % lines, shape[-1] // size
        span = slice((rows.start - skip) * size, math.ceil(rows.stop / lines) * lines * size)

        def crop(x: np.ndarray, columns: slice) -> np.ndarray:
            return x.reshape(*shape[:-3], *x.shape[1:])[(*index[:-3], columns, span)]

        known = crop(array, slice(across.start * width, across.stop * width))
        *stack, columns, length = known.shape
        block = np.zeros((*stack, len(across) * width, span.stop - span.start), array.dtype)
        block[..., :columns, :length] = known
        if columns % width and name + SPARE in self.parts:
            block[..., columns:, :length] = crop(self.parts[name + SPARE].read(), slice(None))
        block = block.reshape(*stack, len(across), width, -1)
        if name == "codes":
            return _tile(block, self.spec.bits, skip, len(rows))[..., index[-1]]
        return block.mT[..., index[-1]]


# An array or a quantized weight in an opened checkpoint, whose values have not been read yet.
FileLeaf = LazyTensor | FileWeight


def part_shapes(spec: Spec, layout: Layout, rank: int = 0) -> dict[str, tuple[int, ...]]:
    """Every part that a weight may have. `rank` is its adapter's."""
    count, depth, columns = layout.matrices_shape
    groups = math.ceil(depth / spec.group_length(depth))
    grid = (count, 1, 1) if spec.per_tensor else (count, columns, groups)
    shapes = {
        "codes": (count, columns, math.ceil(depth * spec.bits / 8)),
        "scale": grid,
        "zero_point": grid,
        "unit": (count,),
        "adapter.down": (count, depth, rank),
        "adapter.up": (count, rank, columns),
        "basis.scale": (count, depth),
        "basis.order": (count, depth),
        "basis.mean": (count, depth),
    }
    spare = -columns % min(columns, TILE)
    return shapes | {name + SPARE: (count, spare, shapes[name][2]) for name in BY_COLUMN}


def to_file_weight(q: QArray) -> FileWeight:
    q = repack(q, "cpu")
    count, depth, columns = q.layout.matrices_shape
    parts = {}
    for keys, part in jax.tree.leaves_with_path(q):
        name = jax.tree_util.keystr(keys, simple=True, separator=".")
        x = np.asarray(part).reshape(count, *part.shape[q.codes.ndim - 3 :])
        if name in BY_COLUMN:
            x = np.asarray(_untile(x, q.spec.bits, depth)) if name == "codes" else x.mT
            x, spare = np.split(x.reshape(count, -1, x.shape[-1]), [columns], axis=1)
            if spare.size:
                parts[name + SPARE] = LazyTensor.of(spare)
        parts[name] = LazyTensor.of(x.ravel() if name == "unit" else x)
    block = q.basis.block if q.basis else None
    dtype = np.dtype(q.dtype)
    return FileWeight(q.spec, q.item_layout, dtype, parts, q.leading, block, q.unsplit)


def recut_rows(x: Any, old_width: int, new_width: int) -> Any:
    """Reads each row as one bit string, and cuts it into fields of another width.

    It takes NumPy and JAX arrays, and pads the rows with zeros to whole fields.
    """
    xp, count = x.__array_namespace__(), math.lcm(old_width, new_width) // old_width
    if spare := -x.shape[-1] % count:
        x = xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)])
    runs = x.reshape(*x.shape[:-1], -1, count)
    fields = tiles.recut([runs[..., i] for i in range(count)], old_width, new_width)
    return xp.stack(fields, axis=-1).reshape(*x.shape[:-1], -1)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _tile(rows: Array, bits: int, skip: int, lines: int) -> Array:
    codes = recut_rows(rows.astype(jnp.uint8 if bits <= 8 else jnp.uint16), 8, bits)
    return tiles.pack(codes.mT, bits)[..., skip : skip + lines, :]


@partial(jax.jit, static_argnums=(1, 2))
def _untile(packed: Array, bits: int, depth: int) -> Array:
    rows = recut_rows(tiles.unpack(packed, bits, depth).mT, bits, 8)
    return rows[..., : math.ceil(depth * bits / 8)].astype(jnp.uint8)
