"""A change of the contracted axis's basis, in which a matrix rounds better."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxquant.arrays.rounding import fake_quantize_rows
from jaxquant.arrays.spec import Spec
from jaxquant.native.primitive import Operation
from jaxquant.ops.numerics import largest_magnitude

# Sums of up to 256 integers with this many bits are exact in float32.
EXACT_BITS = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Basis:
    """A change of basis, with which `x @ w` equals `inputs(x) @ stored + x @ mean`.

    The inputs are scaled, reordered and then rotated. The weight gets the inverse of each step.

    Attributes:
        scale: `[matrix, depth]`, which moves the inputs' outliers into the weight. Its signs make
            the rotation a random one.
        order: int32 `[matrix, depth]`: for each stored row, the input that it meets.
        block: How many neighbours each Hadamard rotation mixes: a power of two that divides the
            depth.
        mean: None, except in a `CentredBasis`.
    """

    scale: Array | None = None
    order: Array | None = None
    block: int = field(default=1, metadata={"static": True})
    mean: ClassVar[Array | None] = None

    def centred(self, mean: Array | None) -> "Basis":
        """The same basis with this mean, or with none."""
        parts = self.scale, self.order, self.block
        return Basis(*parts) if mean is None else CentredBasis(*parts, mean)

    def take(self, index: Array | np.ndarray) -> "Basis":
        """The bases of the matrices at a vector of valid positions."""
        if all(part.shape[0] == index.shape[0] == 1 for part in jax.tree.leaves(self)):
            return self
        return jax.tree.map(lambda part: jnp.take(part, index, axis=0, mode="clip"), self)

    def inputs(self, x: Array) -> Array:
        """Takes inputs `[matrix, row, depth]` into the basis, in float32."""
        x = x.astype(jnp.float32) * _as_rows(self.scale, 1)
        if self.order is not None:
            x = jnp.take_along_axis(x, self.order[:, None], 2, mode="clip")
        return _rotate(x, self.block)

    def from_inputs(self, x: Array) -> Array:
        """The inverse of `inputs`."""
        return self._unshuffle(x) * (1 / _as_rows(self.scale, 1))

    def with_mean(self, y: Array, x: Array) -> Array:
        """Completes `x @ w`, given `y = inputs(x) @ stored`."""
        if self.mean is None:
            return y
        of_mean = (x.astype(jnp.float32) * _as_rows(self.mean, 0)).sum(2)
        return y + of_mean[..., None].astype(y.dtype)

    def to_stored(self, w: Array) -> Array:
        """Takes float32 weights `[matrix, depth, column]` into the basis.

        The result has the same bits however XLA fuses the computation.
        """
        w = w if self.mean is None else w - _as_rows(self.mean, 0).mT
        factors = jnp.broadcast_to(1 / _as_rows(self.scale, 1), (len(w), 1, w.shape[1])).mT
        if self.order is not None:
            w, factors = (jnp.take_along_axis(x, self.order[..., None], 1) for x in (w, factors))
        if self.block == 1:
            return w * factors
        return HADAMARD_DOWN(w, factors, block=self.block)[0]

    def from_stored(self, stored: Array) -> Array:
        """The inverse of `to_stored`."""
        if self.order is None and self.block > 1 and stored.shape[2] > 1:
            (w,) = HADAMARD_DOWN(stored, None, block=self.block)
        else:
            w = self._unshuffle(stored.mT).mT
        w *= _as_rows(self.scale, 1).mT
        return w if self.mean is None else w + _as_rows(self.mean, 0).mT

    def _unshuffle(self, x: Array) -> Array:
        x = _rotate(x, self.block)
        if self.order is None:
            return x
        return jnp.take_along_axis(x, self.order.argsort()[:, None], 2, mode="clip")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class CentredBasis(Basis):
    """A class of its own, since Orbax records even a child that is None, and older trees lack it.

    Attributes:
        mean: `[matrix, depth]`: a column that was subtracted from every column before rounding.
    """

    mean: Array | None = None  # type: ignore[misc]


def _as_rows(vectors: Array | None, default: int) -> Array:
    """Vectors as float32 `[matrix, 1, depth]`, or a `default` that broadcasts to that."""
    return jnp.full((1, 1, 1), default, "f4") if vectors is None else vectors[:, None].astype("f4")


def _rotate(x: Array, block: int) -> Array:
    """Mixes each `block` of neighbours along the last axis. Doing so twice changes nothing."""
    return x if block == 1 else HADAMARD(x, block=block)[0]


def hadamard_signs(block: int) -> np.ndarray:
    """The Hadamard matrix of a size that is a power of two, with entries of plus or minus one."""
    numbers = np.arange(block)
    return ((-1.0) ** np.bitwise_count(numbers[:, None] & numbers)).astype(np.float32)


def _hadamard(x: Array, block: int) -> list[Array]:
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // block, block)
    y = jnp.matmul(blocks, hadamard_signs(block), precision=lax.Precision.HIGHEST)
    return [y.reshape(x.shape) * block**-0.5]


def _sums_down(blocks: Array) -> Array:
    return jnp.einsum("jk,mbkc->mbjc", hadamard_signs(blocks.shape[2]), blocks, precision="highest")


def _hadamard_down(
    w: Array, factors: Array | None, block: int, sums: Callable[[Array], Array] = _sums_down
) -> list[Array]:
    """Rotates down the columns of `[matrix, depth, column]`.

    Given `factors` for the rows, it applies those and rounds each block to integers first, whose
    sums do not depend on their order.
    """
    scaled = w if factors is None else w * factors
    blocks, step = scaled.reshape(len(w), -1, block, w.shape[2]), jnp.float32(1)
    if factors is not None:
        bits = lax.bitcast_convert_type(largest_magnitude(blocks, (2,)), jnp.int32)
        exponent = jnp.maximum((bits >> 23) + 1 - EXACT_BITS, 1)
        step, inverse = (
            lax.bitcast_convert_type(e << 23, "f4") for e in (exponent, 254 - exponent)
        )
        blocks = jnp.round(blocks * inverse)
    return [(sums(blocks) * (step * block**-0.5)).reshape(w.shape)]


def _round_in_basis(x: Array, basis: Basis, spec: Spec) -> list[Array]:
    """Rounds inputs as a product in this basis does, and returns them in their own."""
    return [basis.from_inputs(fake_quantize_rows(basis.inputs(x), spec))]


ROUND_IN_BASIS = Operation("round_in_basis", _round_in_basis)
HADAMARD = Operation("hadamard", _hadamard)
HADAMARD.map_leading_axes()
ad.deflinear2(HADAMARD.primitive, lambda gs, _, **params: HADAMARD.primitive.bind(*gs, **params))
HADAMARD_DOWN = Operation("hadamard_down", _hadamard_down)
