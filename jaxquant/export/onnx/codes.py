"""Activations as uint8 codes on a grid that is known ahead."""

from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from jaxquant.arrays import Spec
from jaxquant.export.onnx.graph import Node, Tensor, as_node, op
from jaxquant.export.onnx.translate import Unsupported, all_known, rule, trace
from jaxquant.native.primitive import in_plain_jax
from jaxquant.ranges.range import ROUND_TO_GRID


class StaticGrid(NamedTuple):
    scale: np.float32
    zero_point: np.uint8

    @classmethod
    def find(cls, grid: Any) -> "StaticGrid | None":
        """The one scale and zero point in a `Grid` of values, if they are known and all alike."""
        if grid is None or not all_known(grid):
            return None
        scales, zero_points = (np.unique(part.array()) for part in grid)
        if np.isnan(scales).any():
            raise Unsupported("a range that has never seen a value")
        is_one = len(scales) == len(zero_points) == 1
        return cls(np.float32(scales[0]), np.uint8(zero_points[0])) if is_one else None

    def encode(self, x: Any, spec: Spec, bounds: Any = (-np.inf, np.inf)) -> Node:
        """Clamps the codes, not `x`, so that nothing parts a product from its QuantizeLinear."""
        node = as_node(x)
        if node.op == "Reshape":  # The caller's reshape back then cancels this one.
            codes = self.encode(node.inputs[0], spec, bounds)
            codes.shape = node.inputs[0].shape
            return op("Reshape", codes, node.inputs[1], **node.attributes)
        codes = op("QuantizeLinear", node, *self)
        steps = np.round(np.asarray(bounds, np.float64) / self.scale) + self.zero_point
        lowest, highest = steps.clip(spec.lowest_code, 2**spec.bits - 1).astype(np.uint8)
        return codes if (lowest, highest) == (0, 255) else op("Clip", codes, lowest, highest)

    def decode(self, codes: Any) -> Node:
        return op("DequantizeLinear", codes, *self)


@rule(ROUND_TO_GRID.primitive.name)
def _round_to_grid(eqn: JaxprEqn, *leaves: Tensor) -> list[Any]:
    (x, grid), spec = eqn.params["tree"].unflatten(leaves), eqn.params["spec"]
    if static := spec.levels.fits_int8 and StaticGrid.find(grid):
        return [static.decode(static.encode(x, spec))]
    return trace(in_plain_jax(eqn), *leaves)
