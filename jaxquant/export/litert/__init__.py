"""Export to LiteRT. Its converter translates the model, and we put our codes in its result."""

from jaxquant.export.litert.export import export_litert

__all__ = ["export_litert"]
