"""A stack of quantized matrices: what a `QArray` holds, without its float shape."""

import dataclasses
import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays import packing
from jaxquant.arrays.packing import QUAD, TILE
from jaxquant.arrays.rounding import (
    Grid,
    fit_grid,
    from_groups,
    matrix_scale,
    to_groups,
    uniform_noise,
)
from jaxquant.arrays.spec import Spec
from jaxquant.native import primitive
from jaxquant.ops.numerics import vary_together

SCALE_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e8m0fnu)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Matrices:
    """Matrices of `depth` rows and `columns` columns, with scales shared down each column.

    Attributes:
        codes: uint8 `[matrix, tile, line, column * 4]`, as `packing` lays them out.
        scale: `[matrix, tile, group, column]`, with the last three of size 1 if per tensor.
            It may be negative. Its dtype is the spec's, or a checkpoint's among `SCALE_DTYPES`.
        zero_point: Shaped like `scale`, or None for `spec.levels.zero`. Unsigned integers, or
            float32 for a checkpoint whose offsets lie between the levels.
        unit: float32 `[matrix, 1, 1, 1]` that multiplies E4M3 scales, else None.
    """

    codes: Array
    scale: Array
    zero_point: Array | None
    unit: Array | None
    spec: Spec = field(metadata={"static": True})
    depth: int = field(metadata={"static": True})
    columns: int = field(metadata={"static": True})

    @classmethod
    def quantize(cls, w: Array, spec: Spec, seed: Array | None = None) -> "Matrices":
        """Rounds floats `[matrix, depth, column]`: stochastically, given a uint32 `seed`."""
        operands = lax.stop_gradient(w).astype(jnp.float32), jnp.uint32(0) if seed is None else seed
        parts = _quantize_p.bind(*vary_together(*operands), spec=spec, stochastic=seed is not None)
        codes, scale, extra = parts[0], parts[1], parts[2] if len(parts) > 2 else None
        zero_point, unit = (None, extra) if spec.symmetric else (extra, None)
        return cls(codes, scale, zero_point, unit, spec, *w.shape[1:])

    @classmethod
    def on_grid(cls, w: Array, spec: Spec, grid: Grid, noise: Array | None = None) -> "Matrices":
        """Rounds to a grid that broadcasts to `group(w, spec)`."""
        _, depth, columns = w.shape
        codes = grid.encode(group(w, spec), spec, None if noise is None else group(noise, spec))
        packed = packing.pack(from_groups(codes, 2, depth).astype(jnp.int32), spec.bits)
        scale, zero_point = grid.scale.squeeze(3), None
        unit = matrix_scale(scale) if spec.scale_dtype == jnp.float8_e4m3fn else None
        scale = (scale if unit is None else scale / unit).astype(spec.scale_dtype)
        if not spec.symmetric:
            zero_point = jnp.asarray(grid.zero_point, "u1" if spec.bits <= 8 else "u2").squeeze(3)
        return cls(packed, scale, zero_point, unit, spec, depth, columns)

    @property
    def has_float_zero_point(self) -> bool:
        return self.zero_point is not None and self.zero_point.dtype == jnp.float32

    def unpack(self) -> tuple[Array, Grid]:
        """Codes `[matrix, tile, group, member, column]`, and the grid that broadcasts to them."""
        codes = packing.unpack(self.codes, self.spec.bits, self.depth)
        zero_point: Array | int = self.spec.levels.zero
        if self.zero_point is not None:
            zero_point = self.zero_point[:, :, :, None].astype(jnp.float32)
        scale = self.scale.astype(jnp.float32) * (1 if self.unit is None else self.unit)
        grid = Grid(scale[:, :, :, None], zero_point)
        return to_groups(codes, 2, self.spec.group_length(self.depth)), grid

    def dequantize(self, after: Array | None = None) -> Array:
        """The float32 values, `[matrix, depth, column]`, made no sooner than the array `after`.

        Left alone, XLA dequantizes every layer before a backward pass begins.
        """
        parts, tree = jax.tree.flatten(self)
        wait = jnp.zeros((), bool) if after is None else (after.ravel()[:1] > 0).any()
        return _dequantize_p.bind(*vary_together(wait, *parts), tree=tree)[0]

    def take(self, index: Array) -> "Matrices":
        """The matrices at a vector of valid positions."""
        return jax.tree.map(lambda part: jnp.take(part, index, axis=0, mode="clip"), self)

    def take_columns(self, matrix: Array, column: Array) -> "Matrices":
        """A one-column matrix for each pair of valid positions in two vectors."""

        def pick(part: Array, per_column: int) -> Array:
            # As integers, or XLA on a CPU widens all of a 16-bit table to gather from it.
            bits = lax.bitcast_convert_type(part, f"uint{8 * part.dtype.itemsize}")
            by_column = bits.reshape(*part.shape[:3], -1, per_column)
            picked = by_column.at[matrix, column // TILE, :, column % TILE].get(mode="clip")
            return lax.bitcast_convert_type(picked[:, None], part.dtype)

        grid = jax.tree.map(lambda part: pick(part, 1), (self.scale, self.zero_point, self.unit))
        return Matrices(pick(self.codes, QUAD), grid[0], grid[1], grid[2], self.spec, self.depth, 1)

    def whole_tiles(self) -> list[Array]:
        """What kernels read: all but `unit`, with scales for each column and a lone tile padded."""
        count, tiles, _, line_bytes = self.codes.shape
        width = line_bytes // QUAD
        parts = [self.codes] + [
            jnp.broadcast_to(part, (count, tiles, part.shape[2], width))
            for part in jax.tree.leaves((self.scale, self.zero_point))
        ]
        return [packing.pad_to_multiple(p, 3, p.shape[3] // width * TILE) for p in parts]

    def cover(self, rows: range, columns: range) -> tuple[range, range]:
        """The smallest block that holds the given one and that `block` can cut out."""
        unit = math.lcm(packing.pack_depth(self.spec.bits), self.spec.group_size or 1)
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


def group(w: Array, spec: Spec) -> Array:
    """`[matrix, depth, column]` as float32 `[matrix, tile, group, member, column]`."""
    return to_groups(packing.to_tiles(w.astype(jnp.float32)), 2, spec.group_length(w.shape[1]))


def shared_axes(spec: Spec) -> tuple[int, ...]:
    """The axes of `group`'s result along which a scale is shared."""
    return (1, 2, 3, 4) if spec.per_tensor else (3,)


def _quantize(w: Array, seed: Array, spec: Spec, stochastic: bool) -> list[Array]:
    grid = fit_grid(group(w, spec), shared_axes(spec), spec, is_stored=True)
    matrices = Matrices.on_grid(w, spec, grid, uniform_noise(w.shape, seed) if stochastic else None)
    return jax.tree.leaves(matrices)


def _choose_quantize(w: Any, seed: Any, spec: Spec, stochastic: bool) -> Any:
    if w.size < primitive.SMALLEST_TUNED_PASS:
        return None
    from jaxquant.arrays import matrices_cpu  # LLVM loads on first use.

    kernel = matrices_cpu.choose_quantize(spec, w.shape[2], stochastic)
    shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (w, seed))
    results = jax.eval_shape(partial(_quantize, spec=spec, stochastic=stochastic), *shapes)
    return kernel and partial(kernel.call, results)


def _dequantize(wait: Array, codes: Array, *grid: Array, tree: Any) -> list[Array]:
    # This changes no code, but makes them depend on `wait`. On a CPU no barrier would.
    m = tree.unflatten([codes | codes & wait.astype(jnp.uint8), *grid])
    levels, unpacked = m.unpack()
    return [packing.from_tiles(from_groups(unpacked.decode(levels, m.spec), 2, m.depth), m.columns)]


def _dequantized_types(wait: Any, *parts: Any, tree: Any) -> list[Any]:
    """Those of `_dequantize`, which takes far longer to trace."""
    m = tree.unflatten(parts)
    shape = (m.codes.shape[0], m.depth, m.columns)
    return [wait.update(shape=shape, dtype=jnp.dtype(jnp.float32))]


def _choose_dequantize(wait: Any, *parts: Any, tree: Any) -> Any:
    m, (result,) = tree.unflatten(parts), _dequantized_types(wait, *parts, tree=tree)
    if (
        result.size < primitive.SMALLEST_TUNED_PASS
        or m.columns < TILE
        or not m.spec.has_whole_packs
    ):
        return None
    from jaxquant.arrays.matrices_cpu import Decoder, Dequantize

    def run(wait: Array, *parts: Array) -> list[Array]:
        m = tree.unflatten(parts)
        if m.unit is not None:
            m = dataclasses.replace(m, scale=m.scale.astype(jnp.float32) * m.unit, unit=None)
        return Dequantize(Decoder.of(m)).call([result], wait, *m.whole_tiles())

    return run


_quantize_p = primitive.define("quantize", _quantize, _choose_quantize)
_dequantize_p = primitive.define("dequantize", _dequantize, _choose_dequantize)
_dequantize_p.def_abstract_eval(_dequantized_types)


def _units(span: range, unit: int) -> slice:
    return slice(span.start // unit, math.ceil(span.stop / unit))


def _widen(span: range, unit: int, limit: int) -> range:
    units = _units(span, unit)
    return range(units.start * unit, min(units.stop * unit, limit))
