"""Activations as uint8 codes on a grid that is known ahead."""

from typing import NamedTuple

import numpy as np

from jaxquant.arrays import Spec
from jaxquant.kernels.operands import UNBOUNDED, Bounds

# Leaves half of int32 for the sums.
LARGEST_BIAS = 2**30


class StaticGrid(NamedTuple):
    """The levels `(code - zero_point) * scale`."""

    scale: np.float32
    zero_point: np.uint8

    @classmethod
    def of(cls, scale: np.ndarray, zero_point: np.ndarray) -> "StaticGrid | None":
        """The one grid in these arrays, if their elements are all alike."""
        scales, zero_points = np.unique(scale), np.unique(zero_point)
        if np.isnan(scales).any():
            raise NotImplementedError("A range that has never seen a value cannot be exported.")
        is_one = len(scales) == len(zero_points) == 1
        return cls(np.float32(scales[0]), np.uint8(zero_points[0])) if is_one else None

    def code_bounds(self, spec: Spec, bounds: Bounds = UNBOUNDED) -> np.ndarray:
        """The lowest and highest code of values within `bounds`."""
        steps = np.round(np.asarray(bounds, np.float64) / self.scale) + self.zero_point
        return steps.clip(spec.lowest_code, 2**spec.bits - 1).astype(np.uint8)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return (codes.astype(np.float32) - self.zero_point) * self.scale

    def for_addend(self, residual: "StaticGrid", code_bounds: np.ndarray) -> "StaticGrid":
        """A grid for a layer's result, when its sum with a residual is rounded to this grid.

        Integer kernels round the result to codes before they add the residual. The new grid is wide
        enough to clip only what the sum's grid would clip.
        """
        lower, upper = self.decode(code_bounds) - residual.decode(np.array([255, 0]))
        scale = np.float32((upper - lower) / 255)
        return StaticGrid(scale, np.uint8(np.clip(np.round(-lower / scale), 0, 255)))


def scales_for_bias(scales: np.ndarray, bias: np.ndarray, inputs: StaticGrid) -> np.ndarray:
    """Makes a layer's scales coarser where its bias would not fit an int32 in their units.

    The bias dwarfs the weights of such a channel, so rounding them again hardly moves its result.
    """
    least = np.maximum(abs(bias) / LARGEST_BIAS, np.finfo(np.float32).tiny) / min(inputs.scale, 1)
    return np.where(abs(scales) < least, least, scales).astype(np.float32)
