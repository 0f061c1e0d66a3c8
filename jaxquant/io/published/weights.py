"""What the readers share: from a checkpoint's codes and scales to a `FileWeight`."""

import math
from collections.abc import Callable

import numpy as np
from jax.typing import DTypeLike

from jaxquant.arrays import Layout, Spec
from jaxquant.arrays.formats import FORMATS
from jaxquant.io.file_weight import FileWeight, recut_rows
from jaxquant.io.tensors import LazyTensor


def build_weight(
    format: str,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    read_codes: Callable[[], np.ndarray],
    scale: np.ndarray,
    *,
    group_size: int | None = None,
    zero_point: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    unit: np.ndarray | None = None,
) -> FileWeight:
    """Builds a weight of the shape `[..., output, input]`, without reading its codes yet.

    Args:
        format: The name of its number format.
        shape: That of the float weight.
        dtype: The float dtype that it stands for.
        read_codes: Reads the codes, as a little-endian bit string in bytes for each output.
        scale: `[..., output, group]`, or one value for the whole matrix.
        group_size: How many inputs share a scale, or None for all.
        zero_point: Shaped like `scale`. It is dropped if it is that of a symmetric format.
        groups: The group of each input, if the inputs of a group need not be neighbours.
        unit: For `nvfp4`, a factor of all the scales.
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
        rows = read_codes()
        if order is not None:
            rows = recut_rows(recut_rows(rows, 8, bits).take(order, axis=-1), bits, 8)
        return rows[..., :length].reshape(count, columns, length)

    parts = {"codes": LazyTensor((count, columns, length), np.dtype(np.uint8), codes)}
    for name, grid in (("scale", scale), ("zero_point", zero_point)):
        if grid is not None:
            parts[name] = LazyTensor.of(grid.reshape(count, 1 if per_tensor else columns, -1))
    if unit is not None:
        parts["unit"] = LazyTensor.of(unit)
    if order is not None:
        parts["basis.order"] = LazyTensor.of(order[None])
    leading, item = layout.unstacked()
    return FileWeight(spec, item, np.dtype(dtype), parts, leading, None if order is None else 1)


def as_bytes(x: np.ndarray) -> np.ndarray:
    """Each row's words as one string of bytes."""
    return np.ascontiguousarray(x).view(np.uint8)


def check_type(name: str, tensor: LazyTensor, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        expected = f"{np.dtype(dtype)}{list(shape)}"
        raise ValueError(f"{name} should be {expected}, but is {tensor.dtype}{list(tensor.shape)}.")


def _order(groups: np.ndarray, depth: int, length: int) -> np.ndarray | None:
    """An order of the inputs that makes each group a run, or None if the present one does."""
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], np.arange(depth) // length):
        raise ValueError(f"g_idx does not cut {depth} inputs into groups of {length}.")
    return None if (order == np.arange(depth)).all() else order
