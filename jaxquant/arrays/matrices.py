"""A stack of quantized matrices: what a `QArray` holds, without its float shape."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxquant.arrays.formats import Blocked
from jaxquant.arrays.packing import TILED, Packing
from jaxquant.arrays.rounding import (
    SMALLEST_SCALE,
    Grid,
    fit_grid,
    from_groups,
    matrix_scale,
    to_groups,
    uniform_noise,
)
from jaxquant.arrays.spec import Spec
from jaxquant.native.primitive import Operation

SCALE_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e8m0fnu)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Matrices:
    """Matrices of `depth` rows and `columns` columns, with scales shared down each column.

    The arrays lie as `packing` has them. Only kernels read them so; all else uses the methods.

    Attributes:
        codes: One for each weight.
        scale: One for each group of each column, or for each matrix if per tensor. It may be
            negative. Its dtype is the spec's, or a checkpoint's among `SCALE_DTYPES`.
        zero_point: Shaped like `scale`, or None for `spec.levels.zero`. Unsigned integers, or
            float32 where the offsets lie between the levels.
        unit: A float32 for each matrix that multiplies E4M3 scales, else None.
    """

    codes: Array
    scale: Array
    zero_point: Array | None
    unit: Array | None
    spec: Spec = field(metadata={"static": True})
    depth: int = field(metadata={"static": True})
    columns: int = field(metadata={"static": True})
    packing: Packing = field(default=TILED, metadata={"static": True})

    @classmethod
    def quantize(
        cls, w: Array, spec: Spec, seed: Array | None = None, packing: Packing = TILED
    ) -> "Matrices":
        """Rounds floats `[matrix, depth, column]`: stochastically, given a uint32 `seed`."""
        w = lax.stop_gradient(w).astype(jnp.float32)
        codes, scale, *extra = QUANTIZE(w, seed, spec=spec, packing=packing)
        (_, depth, columns), zero_point = w.shape, None if spec.symmetric else extra.pop()
        unit = extra.pop() if extra else None
        return cls(codes, scale, zero_point, unit, spec, depth, columns, packing)

    @classmethod
    def on_grid(
        cls, w: Array, spec: Spec, grid: Grid, noise: Array | None = None, packing: Packing = TILED
    ) -> "Matrices":
        """Rounds floats to a given grid, which broadcasts to `group(w, spec)`."""
        codes = grid.encode(group(w, spec), spec, None if noise is None else group(noise, spec))
        scale, zero_point = grid.scale.squeeze(2), None
        unit = matrix_scale(scale) if spec.scale_dtype == jnp.float8_e4m3fn else None
        scale = (scale if unit is None else scale / unit).astype(spec.scale_dtype)
        if not spec.symmetric:
            dtype = "f4" if isinstance(spec.levels, Blocked) else "u1" if spec.bits <= 8 else "u2"
            zero_point = jnp.asarray(grid.zero_point, dtype).squeeze(2)
        codes = from_groups(codes, 1, w.shape[1]).astype(jnp.int32)
        return cls.pack(codes, scale, zero_point, unit, spec, packing)

    @classmethod
    def pack(
        cls,
        codes: Array,
        scale: Array,
        zero_point: Array | None,
        unit: Array | None,
        spec: Spec,
        packing: Packing,
    ) -> "Matrices":
        """Packs int32 codes `[matrix, depth, column]` and grids `[matrix, group, column]`."""
        _, depth, columns = codes.shape
        zero_point, unit = jax.tree.map(packing.pack_grid, (zero_point, unit))
        scale = packing.pack_grid(scale, SMALLEST_SCALE)
        return cls(
            packing.pack(codes, spec), scale, zero_point, unit, spec, depth, columns, packing
        )

    def unpack(self) -> tuple[Array, Array, Array | None, Array | None]:
        """The arrays that `pack` takes."""
        codes = self.packing.unpack(self.codes, self.spec, self.depth, self.columns)
        return codes, *self._unpack_grids()

    def repack(self, packing: Packing) -> "Matrices":
        return self if packing == self.packing else self.pack(*self.unpack(), self.spec, packing)

    @property
    def count(self) -> int:
        return self.codes.shape[0]

    @property
    def is_grouped(self) -> bool:
        """Whether a column has several scales."""
        return self.spec.is_grouped(self.depth)

    @property
    def has_float_zero_point(self) -> bool:
        return self.zero_point is not None and self.zero_point.dtype == jnp.float32

    def levels(self, dtype: DTypeLike) -> Array:
        """`[matrix, depth, column]`: what the codes stand for with no scale or zero point."""
        return self.packing.levels(self.codes, self.spec, self.depth, self.columns, dtype)

    def grid(self) -> Grid:
        """The scales and zero points as float32 `[matrix, group, 1, column]`, to match `group`."""
        scale, zero_point, unit = jax.tree.map(
            lambda part: part[:, :, None].astype(jnp.float32), self._unpack_grids()
        )
        zero_point = self.spec.levels.zero if zero_point is None else zero_point
        return Grid(scale if unit is None else scale * unit, zero_point)

    def dequantize(self, after: Array | None = None) -> Array:
        """The float32 values, `[matrix, depth, column]`.

        Given `after`, they are computed only once that array is ready. Otherwise XLA would
        dequantize every layer before a backward pass begins, and hold them all.
        """
        return DEQUANTIZE(self, None if after is None else (after.ravel()[:1] > 0).any())[0]

    def take(self, index: Array) -> "Matrices":
        """The matrices at a vector of valid positions."""
        if self.count == index.shape[0] == 1:
            return self
        return jax.tree.map(lambda part: jnp.take(part, index, axis=0, mode="clip"), self)

    def take_columns(self, matrix: Array, column: Array) -> "Matrices":
        """A one-column matrix for each pair of valid positions in two vectors."""
        taken = jax.tree.map(
            lambda part: self.packing.take_columns(part, matrix, column, part is self.codes), self
        )
        return replace(taken, columns=1)

    def cover(self, rows: range, columns: range) -> tuple[range, range]:
        """The smallest block that holds the given one and that `block` can cut out."""
        step = math.lcm(self.packing.depth_step(self.spec.bits), self.spec.group_size or 1)
        return _widen(rows, step, self.depth), _widen(columns, self.packing.width, self.columns)

    def block(self, rows: range, columns: range) -> "Matrices":
        """Cuts a block out of each matrix. Its bounds must come from `cover`."""
        ends = (
            self.packing.codes_shape((1, n, 1), self.spec.bits) for n in (rows.start, rows.stop)
        )
        across, down = _units(columns, self.packing.width), slice(*(shape[2] for shape in ends))
        groups = _units(rows, self.spec.group_length(self.depth))
        scale, zero_point = jax.tree.map(
            lambda part: part if self.spec.per_tensor else part[:, across, groups],
            (self.scale, self.zero_point),
        )
        cut = replace(self, codes=self.codes[:, across, down], scale=scale, zero_point=zero_point)
        return replace(cut, depth=len(rows), columns=len(columns))

    def _unpack_grids(self) -> tuple[Array, Array | None, Array | None]:
        grids = self.scale, self.zero_point, self.unit
        return jax.tree.map(lambda part: self.packing.unpack_grid(part, self.columns), grids)


def group(w: Array, spec: Spec) -> Array:
    """`[matrix, depth, column]` as float32 `[matrix, group, member, column]`."""
    return to_groups(w.astype(jnp.float32), 1, spec.group_length(w.shape[1]))


def shared_axes(spec: Spec) -> tuple[int, ...]:
    """The axes of `group`'s result along which a scale is shared."""
    return (1, 2, 3) if spec.per_tensor else (2,)


def _quantize(w: Array, seed: Array | None, spec: Spec, packing: Packing) -> list[Array]:
    grid = fit_grid(group(w, spec), shared_axes(spec), spec, is_stored=True)
    noise = None if seed is None else uniform_noise(w.shape, seed)
    return jax.tree.leaves(Matrices.on_grid(w, spec, grid, noise, packing))


def _dequantize(m: Matrices, wait: Array | None) -> list[Array]:
    codes, *_ = m.unpack()
    # This changes no code, but makes the codes depend on `wait`. A barrier has no effect on a CPU.
    if wait is not None:
        codes |= codes & wait
    groups = to_groups(codes, 1, m.spec.group_length(m.depth))
    return [from_groups(m.grid().decode(groups, m.spec), 1, m.depth)]


def result_type(like: Any, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Any:
    """A result's type that varies over the same devices as `like`."""
    whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return like.update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False, sharding=whole)


def quantized_types(w: Any, seed: Any, spec: Spec, packing: Packing) -> list[Any]:
    """The types of `_quantize`'s results. It traces no search, which is slow and changes none."""
    definition = partial(_quantize, seed=None, spec=replace(spec, search=False), packing=packing)
    types = jax.eval_shape(definition, jax.ShapeDtypeStruct(w.shape, w.dtype))
    return [result_type(getattr(w, "aval", w), each.shape, each.dtype) for each in types]


def _dequantized_types(m: Matrices, wait: Any) -> list[Any]:
    return [result_type(m.codes, (m.count, m.depth, m.columns))]


QUANTIZE = Operation("quantize", _quantize, quantized_types)
DEQUANTIZE = Operation("dequantize", _dequantize, _dequantized_types)


def _units(span: range, unit: int) -> slice:
    """The positions of the units of this length that a span touches."""
    return slice(span.start // unit, math.ceil(span.stop / unit))


def _widen(span: range, unit: int, limit: int) -> range:
    units = _units(span, unit)
    return range(units.start * unit, min(units.stop * unit, limit))
