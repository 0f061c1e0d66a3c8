"""What the readers share: from a checkpoint's codes and scales to a `FileWeight`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxquant.arrays import Layout, Spec
from jaxquant.arrays.formats import FORMATS
from jaxquant.io.file_weight import FileWeight, refield
from jaxquant.io.tensors import Tensor


def weight(
    format: str,
    shape: tuple[int, ...],
    dtype: Any,
    strings: Callable[[], np.ndarray],
    scale: np.ndarray,
    *,
    group_size: int | None = None,
    zero_point: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    unit: np.ndarray | None = None,
) -> FileWeight:
    """A weight of the shape `[..., output, input]`.

    Args:
        strings: Reads the codes, as a little-endian bit string in bytes for each output.
        scale: `[..., output, group]`, like `zero_point`, or one value for the whole matrix.
        groups: Each input's group, if they may be out of order.
    """
    layout = Layout.from_axes(shape, -1, range(len(shape) - 2))
    (count, depth, columns), bits = layout.matrices_shape, FORMATS[format].bits
    is_whole = zero_point is not None and zero_point.dtype.kind != "f"
    if is_whole and np.all(zero_point == FORMATS[format].zero):
        zero_point = None
    per_tensor = scale.size == 1 < columns
    spec = Spec(format, group_size=group_size, symmetric=zero_point is None, per_tensor=per_tensor)
    order = None if groups is None else _order(groups, depth, spec.group_length(depth))
    length = math.ceil(depth * bits / 8)

    def codes() -> np.ndarray:
        rows = strings()
        if order is not None:
            rows = refield(refield(rows, 8, bits).take(order, axis=-1), bits, 8)
        return rows[..., :length].reshape(count, columns, length)

    parts = {"codes": Tensor((count, columns, length), np.dtype(np.uint8), codes)}
    for name, grid in (("scale", scale), ("zero_point", zero_point)):
        if grid is not None:
            parts[name] = Tensor.of(grid.reshape(count, 1 if per_tensor else columns, -1))
    if unit is not None:
        parts["unit"] = Tensor.of(unit)
    if order is not None:
        parts["basis.order"] = Tensor.of(order[None])
    leading, item = layout.unstacked()
    return FileWeight(spec, item, np.dtype(dtype), parts, leading, None if order is None else 1)


def as_bytes(x: np.ndarray) -> np.ndarray:
    """Each row's words as one string of bytes."""
    return np.ascontiguousarray(x).view(np.uint8)


def unsigned(codes: np.ndarray, bits: int = 8) -> np.ndarray:
    """Signed integers as codes, whose middle is zero."""
    return codes.view(np.uint8) + np.uint8(2 ** (bits - 1))


def check(name: str, tensor: Tensor, dtype: Any, shape: tuple[int, ...]) -> None:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        expected = f"{np.dtype(dtype)}{list(shape)}"
        raise ValueError(f"{name} should be {expected}, but is {tensor.dtype}{list(tensor.shape)}.")


def _order(groups: np.ndarray, depth: int, length: int) -> np.ndarray | None:
    """The order of the inputs that makes each group a run. None if they already are."""
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], np.arange(depth) // length):
        raise ValueError(f"g_idx does not cut {depth} inputs into groups of {length}.")
    return None if (order == np.arange(depth)).all() else order
