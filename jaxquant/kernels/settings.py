"""How a call of the matmul primitive multiplies."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from jaxquant.arrays import Spec
from jaxquant.arrays.rounding import Grid


@dataclass(frozen=True)
class Settings:
    """The primitive's one parameter. `tree` makes `Matrices` of its last operands."""

    tree: Any
    activations: Spec | None
    precise: bool
    is_static: bool
    dtype: Any
    # Whether the index counts through the stack. `vmap` may repeat it.
    in_order: bool = False

    def grid(self, table: Array) -> Grid | None:
        return Grid(*table.T) if self.is_static else None
