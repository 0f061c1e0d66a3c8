"""Rules for JAX's own primitives. Importing a module registers its rules."""

from jaxquant.onnx.rules import bits, control, elementwise, indexing, products, reductions, shapes

__all__ = ["bits", "control", "elementwise", "indexing", "products", "reductions", "shapes"]
