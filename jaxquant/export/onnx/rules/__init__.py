"""Rules for JAX's own primitives. Importing a module registers its rules."""

from jaxquant.export.onnx.rules import (
    bits,
    casts,
    control,
    elementwise,
    functions,
    indexing,
    ordering,
    pooling,
    products,
    reductions,
    shapes,
)

__all__ = [
    "bits",
    "casts",
    "control",
    "elementwise",
    "functions",
    "indexing",
    "ordering",
    "pooling",
    "products",
    "reductions",
    "shapes",
]
