"""A change of the contracted axis's basis, in which a matrix rounds better."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxquant.native.primitive import Operation


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Basis:
    """Makes `x @ w` equal `inputs(x) @ stored`: the inputs are scaled, reordered, then rotated.

    Attributes:
        scale: `[matrix, depth]`, as AWQ and SmoothQuant find it.
        order: int32 `[matrix, depth]`: for each stored row, the input that it meets.
        block: How many neighbours each Hadamard rotation mixes: a power of two that divides the
            depth.
    """

    scale: Array | None = None
    order: Array | None = None
    block: int = field(default=1, metadata={"static": True})

    def take(self, index: Array) -> "Basis":
        return jax.tree.map(lambda part: jnp.take(part, index, axis=0, mode="clip"), self)

    def inputs(self, x: Array) -> Array:
        """`[matrix, row, depth]` in float32, as the stored matrices take it."""
        return self._shuffle(x.astype(jnp.float32) * self._factors())

    def to_stored(self, w: Array) -> Array:
        """For float32 `[matrix, depth, column]`."""
        return self._shuffle(w.mT / self._factors()).mT

    def from_stored(self, stored: Array) -> Array:
        columns = _rotate(stored.mT, self.block)
        if self.order is not None:
            columns = jnp.take_along_axis(columns, self.order.argsort()[:, None], 2, mode="clip")
        return (columns * self._factors()).mT

    def _factors(self) -> Array | int:
        return 1 if self.scale is None else self.scale[:, None].astype(jnp.float32)

    def _shuffle(self, x: Array) -> Array:
        if self.order is not None:
            x = jnp.take_along_axis(x, self.order[:, None], 2, mode="clip")
        return _rotate(x, self.block)


def _rotate(x: Array, block: int) -> Array:
    """Mixes each `block` of neighbours along the last axis. Doing so twice changes nothing."""
    return x if block == 1 else HADAMARD(x, block=block)[0]


def _hadamard(x: Array, block: int) -> list[Array]:
    numbers = np.arange(block)
    signs = (-1.0) ** np.bitwise_count(numbers[:, None] & numbers)
    matrix = (signs * block**-0.5).astype(np.float32)
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // block, block)
    return [jnp.matmul(blocks, matrix, precision=lax.Precision.HIGHEST).reshape(x.shape)]


HADAMARD = Operation("hadamard", _hadamard)
HADAMARD.map_leading_axes()
ad.deflinear2(HADAMARD.primitive, lambda gs, _, **params: HADAMARD.primitive.bind(*gs, **params))
