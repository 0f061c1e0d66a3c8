"""Flax NNX modules over the transform. Ranges live in `QuantRanges` variables."""

from jaxquant.nnx.variables import QuantRanges
from jaxquant.nnx.wrapper import FakeQuant, calibrate, convert, quantized, report

__all__ = ["FakeQuant", "QuantRanges", "calibrate", "convert", "quantized", "report"]
