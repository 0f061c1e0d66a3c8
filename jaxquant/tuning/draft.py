"""The leaves of a model that is being tuned, which change one matrix at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant.arrays import QArray, dequantize
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.matrices import Matrices
from jaxquant.tree import is_stored
from jaxquant.tuning.matrix import Stored


def find_owners(leaves: Sequence[Any]) -> list[int]:
    """For each leaf, the position of the first that is the same object, as tied weights are."""
    first: dict[int, int] = {}
    return [first.setdefault(id(leaf), i) for i, leaf in enumerate(leaves)]


class Draft:
    """A leaf that has changed is held in NumPy, so that one layer's change copies no other.

    Tied leaves are changed through their owner.
    """

    def __init__(self, leaves: Sequence[Any]) -> None:
        self.owners = find_owners(leaves)
        self._first = list(leaves)
        self._changed: dict[int, Any] = {}

    def __getitem__(self, leaf: int) -> Any:
        return self._changed.get(leaf, self._first[leaf])

    def has_changed(self, leaf: int) -> bool:
        return leaf in self._changed

    def value(self, leaf: int, layers: tuple[int, ...]) -> Array:
        """The float values at some leading indices."""
        leaf = self.owners[leaf]
        whole = self[leaf]
        if not is_stored(whole):
            return jnp.array(whole[layers]) if leaf in self._changed else jnp.asarray(whole)[layers]
        if not layers:
            return dequantize(_placed_like(whole, self._first[leaf]))
        count = len(whole.leading)
        part = jax.tree.map(lambda x: jnp.array(x[layers[:count]]), whole)
        return dequantize(part)[layers[count:]]

    def matrix(self, leaf: int, number: int) -> Stored:
        q, at = self[leaf], self._place(leaf, number)
        parts = (q.codes, q.scale, q.zero_point, q.unit, q.basis)
        codes, scale, zero_point, unit, basis = jax.tree.map(
            lambda x: jnp.array(np.asarray(x)[at][None]), parts
        )
        _, depth, columns = q.item_layout.matrices_shape
        return Stored(
            Matrices(codes, scale, zero_point, unit, q.spec, depth, columns, q.packing), basis
        )

    def float_matrix(self, leaf: int, number: int, floats: Any) -> Array:
        *layers, last = self._place(leaf, number)
        item = _on_one_device(floats[tuple(layers)])
        return self[leaf].item_layout.to_matrices(item)[last]

    def set_basis(self, leaf: int, basis: Basis, floats: Any) -> None:
        """Rounds all of a leaf plainly in a basis, which its matrices must have in common."""
        q = self[leaf]
        w = q.layout.to_matrices(_on_one_device(floats))
        shared = jax.tree.map(lambda x: jnp.repeat(x, len(w), axis=0), basis)
        stack = Matrices.quantize(shared.to_stored(w), q.spec, packing=q.packing)
        self._changed[leaf] = jax.tree.map(np.array, QArray.of(stack, q.layout, q.dtype, shared))

    def set_matrix(self, leaf: int, number: int, stored: Stored) -> None:
        q, at = self._writable(leaf), self._place(leaf, number)
        parts = q.codes, q.scale, q.zero_point, q.unit, q.basis
        stored = stored._replace(matrices=stored.matrices.repack(q.packing))
        for part, new in zip(jax.tree.leaves(parts), jax.tree.leaves(stored), strict=True):
            part[at] = np.asarray(new)[0]

    def shift(self, leaf: int, layers: tuple[int, ...], change: Array) -> None:
        values = self._writable(leaf)
        values[layers] += np.asarray(change, values.dtype).reshape(values[layers].shape)

    def finish(self) -> list[Any]:
        """The leaves, on the devices where they were."""
        leaves = list(self._first)
        for leaf, new in self._changed.items():
            leaves[leaf] = _placed_like(new, leaves[leaf])
        return [leaves[owner] for owner in self.owners]

    def _writable(self, leaf: int) -> Any:
        if leaf not in self._changed:
            self._changed[leaf] = jax.tree.map(np.array, self._first[leaf])
        return self._changed[leaf]

    def _place(self, leaf: int, number: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(number, self[leaf].stack_shape)))


def _on_one_device(x: Any) -> Array:
    return jnp.asarray(np.asarray(x), jnp.float32)


def _placed_like(new: Any, old: Any) -> Any:
    by_path = dict(jax.tree.leaves_with_path(old))

    def place(path: Any, x: np.ndarray) -> Array:
        like: Any = by_path.get(path)
        return jax.device_put(x, like.sharding if getattr(like, "committed", False) else None)

    return jax.tree.map_with_path(place, new)
