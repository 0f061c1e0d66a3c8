"""Export to ONNX: one rule for each primitive in the jaxpr of a quantized call."""

from jaxquant.export.onnx.export import export_onnx

__all__ = ["export_onnx"]
