"""Activations as uint8 codes on a grid that is known ahead."""

from typing import Any, NamedTuple

import numpy as np

from jaxquant.arrays import Spec
from jaxquant.onnx.graph import Node, as_node, op
from jaxquant.onnx.translate import Unsupported


class StaticGrid(NamedTuple):
    scale: np.float32
    zero_point: np.uint8

    @classmethod
    def find(cls, grids: Any) -> "StaticGrid | None":
        """The one grid in `[example, 2]`, if there is one."""
        rows = grids.array() if grids.known else None
        if rows is not None and np.isnan(rows).any():
            raise Unsupported("a range that has never seen a value")
        if rows is None or not rows.size or (rows != rows[0]).any():
            return None
        return cls(np.float32(rows[0, 0]), np.uint8(rows[0, 1]))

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
