"""A stored matrix as writers see it, whatever its packing."""

from typing import NamedTuple

import jax
import numpy as np

from jaxquant.arrays import Spec
from jaxquant.arrays.formats import Integer
from jaxquant.arrays.matrices import Matrices
from jaxquant.kernels.plain import LONGEST_SPAN

_unpack = jax.jit(Matrices.unpack)


class Matrix(NamedTuple):
    """One matrix of a stack, unpacked into NumPy arrays.

    Attributes:
        codes: Unsigned, `[depth, column]`.
        scale: `[group, column]`, or `[1, 1]` if it is per tensor, in its stored dtype.
        zero_point: Shaped like `scale`, or None for `spec.levels.zero`.
        unit: A number that multiplies E4M3 scales, else None.
        spec: Its format.
    """

    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray | None
    unit: np.ndarray | None
    spec: Spec

    @classmethod
    def of(cls, stack: Matrices, position: int) -> "Matrix":
        one = jax.tree.map(lambda part: np.asarray(part)[position, None], stack)
        codes, scale, zero_point, unit = jax.tree.map(lambda x: np.asarray(x)[0], _unpack(one))
        if stack.spec.per_tensor:
            scale, zero_point = jax.tree.map(lambda part: part[:1, :1], (scale, zero_point))
        codes = codes.astype(np.uint8 if stack.spec.bits <= 8 else np.uint16)
        return cls(codes, scale, zero_point, None if unit is None else unit[0, 0], stack.spec)

    @property
    def depth(self) -> int:
        return self.codes.shape[0]

    @property
    def columns(self) -> int:
        return self.codes.shape[1]

    @property
    def group(self) -> int:
        """How many rows share a scale."""
        return self.spec.group_length(self.depth)

    @property
    def is_grouped(self) -> bool:
        return self.spec.is_grouped(self.depth)

    @property
    def grid_shape(self) -> tuple[int, int]:
        return -(-self.depth // self.group), self.columns

    @property
    def is_integer(self) -> bool:
        """Whether its levels and its zero points are whole numbers."""
        has_float_zero_point = self.zero_point is not None and self.zero_point.dtype == np.float32
        return isinstance(self.spec.levels, Integer) and not has_float_zero_point

    @property
    def fits_integer_product(self) -> bool:
        """Whether one int32 sum of bytes times its levels gives a column's unscaled product."""
        is_plain = self.is_integer and self.spec.bits <= 8 and self.zero_point is None
        return is_plain and self.group == self.depth <= LONGEST_SPAN

    def levels(self) -> np.ndarray:
        """An integer matrix's codes, less their zero points."""
        if self.zero_point is None:
            return self.codes.astype(np.int32) - self.spec.levels.zero
        by_row = np.broadcast_to(self.zero_point, self.grid_shape).repeat(self.group, 0)
        return self.codes.astype(np.int32) - by_row[: self.depth]

    def scales(self) -> np.ndarray:
        """An integer matrix's scales, as float32 `[group, column]`."""
        return np.broadcast_to(self.scale.astype(np.float32), self.grid_shape)
