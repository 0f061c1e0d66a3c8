"""Rules for JAX's own primitives. Importing a module registers its rules."""

from jaxquant.export.onnx.rules import (  # noqa: F401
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
