"""What the writers share: a tensor on its way into another tool's checkpoint."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxquant._errors import suggestion
from jaxquant.arrays import Layout, QArray, Spec, dequantize
from jaxquant.io.file_weight import FileLeaf, FileWeight, to_file_weight
from jaxquant.io.loading import materialize
from jaxquant.io.tensors import LazyTensor


class CannotHold(ValueError):
    """The target cannot hold a weight's format. The writer adds which recipes it can."""


class StoredRows(NamedTuple):
    """A stored weight with one row for each output.

    Attributes:
        codes: Each row's unsigned codes, as a little-endian bit string in bytes.
        scale: `[row, group]`, like `zero_point`, even if all rows share one.
    """

    spec: Spec
    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Outgoing:
    """A tensor that is copied only when it is read.

    Attributes:
        name: The caller's name for it, which errors use.
        source: Its values.
        order: The order in which to write its rows, if that is not their own.
    """

    name: str
    source: FileLeaf | QArray
    order: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def is_stored(self) -> bool:
        return not isinstance(self.source, LazyTensor)

    def reordered(self, order: np.ndarray | None) -> "Outgoing":
        return dataclasses.replace(self, order=order)

    def dequantized(self) -> "Outgoing":
        q = self.source if isinstance(self.source, QArray) else materialize(self.source)
        return dataclasses.replace(self, source=LazyTensor.of(dequantize(q)))

    def values(self, wanted: np.dtype) -> np.ndarray:
        """Reads a tensor that is not quantized, in the `wanted` dtype if that changes no value."""
        assert isinstance(self.source, LazyTensor)
        x = self._in_order(self.source.read())
        if x.dtype == wanted or not all(jnp.issubdtype(t, jnp.floating) for t in (x.dtype, wanted)):
            return x
        with np.errstate(over="ignore"):
            cast = x.astype(wanted)
        return cast if (cast.astype(x.dtype) == x).all() else x

    def rows(self) -> StoredRows:
        """Reads a stored weight. It raises if codes and scales alone do not give its values."""
        w = to_file_weight(self.source) if isinstance(self.source, QArray) else self.source
        assert isinstance(w, FileWeight)
        if w.basis_block is not None:
            raise CannotHold(f"it is {w.spec} in a basis, which rotates, scales or reorders inputs")
        if "adapter.down" in w.parts:
            raise ValueError("it has an adapter. Add that to its codes with jq.lora.merge.")
        if w.layout != Layout.from_axes(w.shape, -1, range(len(w.shape) - 2)):
            raise ValueError(
                "its scales do not run along its last axis, as those of a matrix [output, input] "
                "do. jq.io.transpose turns a Flax kernel; leave any other weight float."
            )
        count, _, columns = w.layout.matrices_shape

        def by_row(part: LazyTensor) -> np.ndarray:
            whole = np.broadcast_to(part.read(), (count, columns, part.shape[2]))
            return self._in_order(whole.reshape(count * columns, -1))

        zero_point = None if w.spec.symmetric else by_row(w.parts["zero_point"])
        return StoredRows(w.spec, by_row(w.parts["codes"]), by_row(w.parts["scale"]), zero_point)

    def equals(self, other: "Outgoing") -> bool:
        """Whether both would be written alike."""
        if self.is_stored and other.is_stored:
            (spec, *parts), (other_spec, *other_parts) = self.rows(), other.rows()
            return spec == other_spec and all(map(np.array_equal, parts, other_parts))  # type: ignore[arg-type]
        dtype = np.dtype(np.float32)
        is_plain = not (self.is_stored or other.is_stored)
        return is_plain and np.array_equal(self.values(dtype), other.values(dtype))

    def _in_order(self, x: np.ndarray) -> np.ndarray:
        return x if self.order is None else x[self.order]


def check_shapes(weights: Mapping[str, Outgoing], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raises unless each weight takes the place of a tensor of its own shape."""
    for name, w in weights.items():
        if name not in shapes:
            raise ValueError(f"like= has no tensor for {w.name!r}.{suggestion(name, shapes)}")
        if w.shape != shapes[name]:
            is_turned = w.shape == shapes[name][::-1]
            advice = " jq.io.transpose turns a Flax kernel." if is_turned else ""
            raise ValueError(f"{w.name!r} is {w.shape}, but like= has {shapes[name]}.{advice}")
