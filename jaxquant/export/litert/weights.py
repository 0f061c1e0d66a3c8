"""Stored matrices in the forms that LiteRT holds, or the reason why one fits none."""

from typing import NamedTuple

import numpy as np

from jaxquant.export.matrix import Matrix

# XNNPACK's blocks are multiples of this.
BLOCK_STEP = 32


class LiteRTWeight(NamedTuple):
    """Symmetric levels with positive scales.

    Attributes:
        levels: Int8 `[column, depth]`, or filters. With blocks, they fit int4 and are padded.
        scales: Float32 `[column]`, or with blocks float16 `[column, block]`.
        axis: The axis of `levels` that holds the columns.
        factor: What results must be multiplied by, to keep the scales within float16's range.
    """

    levels: np.ndarray
    scales: np.ndarray
    axis: int = 0
    factor: float = 1.0

    @property
    def has_blocks(self) -> bool:
        return self.scales.ndim == 2


def refusal(path: str, matrix: Matrix, cause: str) -> ValueError:
    recipe = "litert-w4a8" if matrix.spec.bits <= 4 else "litert-w8a8"
    return ValueError(
        f"LiteRT cannot hold the weight {path!r} ({matrix.spec}): {cause}. Quantize the float "
        f"model with the recipe {recipe!r}, or with 'w8', 'w8a8-static' or 'w8a8-full'."
    )


def fit(path: str, matrix: Matrix) -> LiteRTWeight:
    """Expresses a matrix's exact values in a form that LiteRT holds, or raises a `refusal`.

    LiteRT has no negative scales, so such a scale gives its sign to its levels, if they fit.
    """
    if not matrix.is_integer or matrix.spec.bits > 8:
        raise refusal(path, matrix, "its levels are not integers of up to 8 bits")
    groups, columns = matrix.grid_shape
    if groups > 1 and matrix.group % BLOCK_STEP:
        raise refusal(path, matrix, f"its groups are not multiples of {BLOCK_STEP}")
    scales, padding = matrix.scales().T, groups * matrix.group - matrix.depth
    levels = np.pad(matrix.levels().T, ((0, 0), (0, padding))).reshape(columns, groups, -1)
    levels *= np.where(scales < 0, -1, 1)[..., None]
    bits = 4 if groups > 1 else 8
    if levels.min() < -(2 ** (bits - 1)) or levels.max() >= 2 ** (bits - 1):
        cause = "negative scales" if (scales < 0).any() else f"levels beyond symmetric int{bits}"
        raise refusal(path, matrix, f"it has {cause}{' in groups' * (groups > 1)}")
    # Any scale serves for zeros, and the one that we give them is too small for LiteRT.
    scales = np.where(levels.any(2), abs(scales), abs(scales).max() if levels.any() else 1)
    rows = levels.reshape(columns, -1).astype(np.int8)
    if groups == 1:
        return LiteRTWeight(rows, scales[:, 0].astype(np.float32))
    for factor in (1.0, 2.0 ** (np.floor(np.log2(scales.max())) - 15)):
        with np.errstate(over="ignore"):
            halves = (scales / factor).astype(np.float16)
        if (halves.astype(np.float32) * factor == scales).all():
            return LiteRTWeight(rows, halves, factor=float(factor))
    raise refusal(path, matrix, "its scales span more than float16 does")
