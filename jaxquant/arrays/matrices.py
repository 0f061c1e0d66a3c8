"""A stack of quantized matrices: what a `QArray` holds, without its float shape."""

import dataclasses
import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.arrays import packing
from jaxquant.arrays.packing import QUAD, TILE
from jaxquant.arrays.rounding import Grid, fit_grid, from_groups, to_groups
from jaxquant.arrays.spec import Spec


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Matrices:
    """Matrices of `depth` rows and `columns` columns, with scales shared down each column.

    Attributes:
        codes: uint8 `[matrix, tile, line, column * 4]`, as `packing` lays them out.
        scale: `[matrix, tile, group, column]`, with the last three of size 1 if per tensor.
            It is bfloat16 if the spec has groups, else float32, and may be negative.
        zero_point: Unsigned integers shaped like `scale`, or None for `spec.midpoint`.
    """

    codes: Array
    scale: Array
    zero_point: Array | None
    spec: Spec = field(metadata={"static": True})
    depth: int = field(metadata={"static": True})
    columns: int = field(metadata={"static": True})

    @classmethod
    def quantize(cls, w: Array, spec: Spec) -> "Matrices":
        """Rounds floats `[matrix, depth, column]`."""
        _, depth, columns = w.shape
        groups = to_groups(packing.to_tiles(w.astype(jnp.float32)), 2, spec.group_length(depth))
        short_scale = spec.group_size is not None
        grid = fit_grid(groups, (1, 2, 3, 4) if spec.per_tensor else (3,), spec, short_scale)
        codes = from_groups(grid.encode(groups, spec), 2, depth).astype(jnp.int32)
        scale = grid.scale.squeeze(3).astype(jnp.bfloat16 if short_scale else jnp.float32)
        zero_point = None
        if not spec.symmetric:
            zero_point = jnp.asarray(grid.zero_point, "u1" if spec.bits <= 8 else "u2").squeeze(3)
        return cls(packing.pack(codes, spec.bits), scale, zero_point, spec, depth, columns)

    def unpack(self) -> tuple[Array, Grid]:
        """Codes `[matrix, tile, group, member, column]`, and the grid that broadcasts to them."""
        codes = packing.unpack(self.codes, self.spec.bits, self.depth)
        zero_point: Array | int = self.spec.midpoint
        if self.zero_point is not None:
            zero_point = self.zero_point[:, :, :, None].astype(jnp.float32)
        grid = Grid(self.scale[:, :, :, None].astype(jnp.float32), zero_point)
        return to_groups(codes, 2, self.spec.group_length(self.depth)), grid

    def dequantize(self) -> Array:
        """The float32 values, `[matrix, depth, column]`."""
        codes, grid = self.unpack()
        return packing.from_tiles(from_groups(grid.decode(codes), 2, self.depth), self.columns)

    def take(self, index: Array) -> "Matrices":
        """The matrices at a vector of valid positions."""
        return jax.tree.map(lambda part: jnp.take(part, index, axis=0, mode="clip"), self)

    def take_columns(self, matrix: Array, column: Array) -> "Matrices":
        """A one-column matrix for each pair of valid positions in two vectors."""

        def pick(part: Array, per_column: int) -> Array:
            by_column = part.reshape(*part.shape[:3], -1, per_column)
            picked = by_column.at[matrix, column // TILE, :, column % TILE].get(mode="clip")
            return picked[:, None]

        scale, zero_point = jax.tree.map(lambda p: pick(p, 1), (self.scale, self.zero_point))
        return Matrices(pick(self.codes, QUAD), scale, zero_point, self.spec, self.depth, 1)

    def cover(self, rows: range, columns: range) -> tuple[range, range]:
        """The smallest block that holds the given one and that `block` can cut out."""
        quads, _ = packing.pack_shape(self.spec.bits)
        unit = math.lcm(quads * QUAD, self.spec.group_size or 1)
        return _widen(rows, unit, self.depth), _widen(columns, TILE, self.columns)

    def block(self, rows: range, columns: range) -> "Matrices":
        """Part of each matrix, with bounds from `cover`."""
        quads, lines = packing.pack_shape(self.spec.bits)
        tiles, packs = _units(columns, TILE), _units(rows, quads * QUAD)
        groups = _units(rows, self.spec.group_length(self.depth))
        scale, zero_point = jax.tree.map(
            lambda part: part if self.spec.per_tensor else part[:, tiles, groups],
            (self.scale, self.zero_point),
        )
        return dataclasses.replace(
            self,
            codes=self.codes[:, tiles, packs.start * lines : packs.stop * lines],
            scale=scale,
            zero_point=zero_point,
            depth=len(rows),
            columns=len(columns),
        )


def _units(span: range, unit: int) -> slice:
    return slice(span.start // unit, math.ceil(span.stop / unit))


def _widen(span: range, unit: int, limit: int) -> range:
    units = _units(span, unit)
    return range(units.start * unit, min(units.stop * unit, limit))
