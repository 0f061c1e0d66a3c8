"""How each platform wants codes and scales to lie in memory.

Every packed array has axes for the matrices, the columns and the depth, in that order, so that
sharding and slicing work alike on all. Other modules see `[matrix, depth, column]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxquant._compat import default_device
from jaxquant.arrays import tiles
from jaxquant.arrays.formats import Float8
from jaxquant.arrays.spec import Spec

PLATFORMS = ("cpu", "cuda", "tpu")


@dataclass(frozen=True)
class Packing:
    """A way to hold a stack of matrices.

    Attributes:
        rank: How many axes each array has.
        width: How many columns one position of the second axis holds.
    """

    rank: ClassVar[int]
    width: ClassVar[int]

    def depth_step(self, bits: int) -> int:
        """The depth at whose multiples the packed codes can be cut."""
        raise NotImplementedError

    def codes_shape(self, matrices_shape: Sequence[int], bits: int) -> tuple[int, ...]:
        raise NotImplementedError

    def codes_dtype(self, spec: Spec) -> jnp.dtype:
        raise NotImplementedError

    def pack(self, codes: Array, spec: Spec) -> Array:
        """Packs int32 codes `[matrix, depth, column]`."""
        raise NotImplementedError

    def unpack(self, packed: Array, spec: Spec, depth: int, columns: int) -> Array:
        raise NotImplementedError

    def levels(
        self, packed: Array, spec: Spec, depth: int, columns: int, dtype: DTypeLike
    ) -> Array:
        """What the codes stand for, before any scale or zero point of their own."""
        return spec.levels.as_levels(self.unpack(packed, spec, depth, columns), dtype)

    def pack_grid(self, values: Array, padding: float = 0) -> Array:
        """Packs scales or zero points `[matrix, group, column]`."""
        raise NotImplementedError

    def unpack_grid(self, packed: Array, columns: int) -> Array:
        raise NotImplementedError

    def take_columns(self, packed: Array, matrix: Array, column: Array, is_codes: bool) -> Array:
        """Takes a one-column matrix out of codes or a grid, for each pair of positions."""
        raise NotImplementedError


@dataclass(frozen=True)
class Tiled(Packing):
    """Bytes `[matrix, tile, line, column * 4]` and grids `[matrix, tile, group, column]`.

    This suits the integer dot products of CPUs; see `tiles`. It holds codes of any width.
    """

    rank, width = 4, tiles.TILE

    def depth_step(self, bits: int) -> int:
        return tiles.pack_depth(bits)

    def codes_shape(self, matrices_shape: Sequence[int], bits: int) -> tuple[int, ...]:
        return tiles.packed_shape(matrices_shape, bits)

    def codes_dtype(self, spec: Spec) -> jnp.dtype:
        return jnp.dtype(jnp.uint8)

    def pack(self, codes: Array, spec: Spec) -> Array:
        return tiles.pack(tiles.to_tiles(codes, spec.levels.zero * spec.symmetric), spec.bits)

    def unpack(self, packed: Array, spec: Spec, depth: int, columns: int) -> Array:
        return tiles.from_tiles(tiles.unpack(packed, spec.bits, depth), columns)

    def pack_grid(self, values: Array, padding: float = 0) -> Array:
        return tiles.to_tiles(values, padding)

    def unpack_grid(self, packed: Array, columns: int) -> Array:
        return tiles.from_tiles(packed, columns)

    def take_columns(self, packed: Array, matrix: Array, column: Array, is_codes: bool) -> Array:
        # It gathers integers, because XLA on a CPU would first widen all of a 16-bit float table.
        bits = lax.bitcast_convert_type(packed, f"uint{8 * packed.dtype.itemsize}")
        by_column = bits.reshape(*packed.shape[:3], -1, tiles.QUAD if is_codes else 1)
        picked = by_column.at[matrix, column // self.width, :, column % self.width].get(mode="clip")
        return lax.bitcast_convert_type(picked[:, None], packed.dtype)


@dataclass(frozen=True)
class Untiled(Packing):
    """Codes `[matrix, column, depth]` in a dtype of their own width, which XLA multiplies as it is.

    Integers are signed. Grids are `[matrix, column, group]`.
    """

    rank, width = 3, 1

    def depth_step(self, bits: int) -> int:
        return 1

    def codes_shape(self, matrices_shape: Sequence[int], bits: int) -> tuple[int, ...]:
        count, depth, columns = matrices_shape
        return count, columns, depth

    def codes_dtype(self, spec: Spec) -> jnp.dtype:
        is_float = isinstance(spec.levels, Float8)
        return jnp.dtype(spec.levels.dot_dtype if is_float else f"int{spec.bits}")

    def pack(self, codes: Array, spec: Spec) -> Array:
        if isinstance(spec.levels, Float8):
            return spec.levels.as_levels(codes.mT, self.codes_dtype(spec))
        return (codes.mT - 2 ** (spec.bits - 1)).astype(self.codes_dtype(spec))

    def unpack(self, packed: Array, spec: Spec, depth: int, columns: int) -> Array:
        if isinstance(spec.levels, Float8):
            return lax.bitcast_convert_type(packed.mT, jnp.uint8).astype(jnp.int32)
        return packed.astype(jnp.int32).mT + 2 ** (spec.bits - 1)

    def levels(
        self, packed: Array, spec: Spec, depth: int, columns: int, dtype: DTypeLike
    ) -> Array:
        if spec.levels.dot_dtype:
            return packed.astype(dtype).mT
        return super().levels(packed, spec, depth, columns, dtype)

    def pack_grid(self, values: Array, padding: float = 0) -> Array:
        return values.mT

    def unpack_grid(self, packed: Array, columns: int) -> Array:
        return packed.mT

    def take_columns(self, packed: Array, matrix: Array, column: Array, is_codes: bool) -> Array:
        return packed.at[matrix, column].get(mode="clip")[:, None]


TILED, UNTILED = Tiled(), Untiled()


def packing_for(platform: str, spec: Spec) -> Packing:
    """The packing in which a platform multiplies weights of this format fastest."""
    if platform == "cpu" or spec.bits not in (4, 8, 16):
        return TILED
    # XLA's GPU product cannot rescale groups as it goes. Our kernels can, and they read tiles.
    return TILED if platform == "cuda" and spec.group_size else UNTILED


def platform_of(x: object = None) -> str:
    """The platform that an array is on. If that is not known, the one that is being traced for."""
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    if sharding is None or isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        device = default_device()
    else:
        device = next(iter(sharding.device_set))
    name = getattr(device, "platform", device)
    # Any other accelerator runs XLA's own products, as a TPU does.
    return {"cpu": "cpu", "gpu": "cuda", "cuda": "cuda"}.get(name, "tpu")
