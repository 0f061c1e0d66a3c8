"""The leaves of a model that is being tuned, which change one matrix at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding

from jaxquant.arrays import Layout, QArray, dequantize
from jaxquant.tree import is_stored
from jaxquant.tuning.matrix import round_plainly
from jaxquant.tuning.reads import MatrixId

Weights = Array | np.ndarray | QArray


def find_owners(leaves: Sequence[Weights]) -> list[int]:
    """For each leaf, the position of the first that is the same object, as tied weights are."""
    first: dict[int, int] = {}
    return [first.setdefault(id(leaf), i) for i, leaf in enumerate(leaves)]


class Draft:
    """A model's leaves, which can be read one layer at a time and changed one matrix at a time.

    A leaf moves to NumPy when it first changes, so that changing one layer copies no other.

    Attributes:
        owners: For each leaf, the position of the first that is tied to it. Only that one is held.
        tuned: The leaves of which a matrix has been set.
    """

    def __init__(self, leaves: Sequence[Weights]) -> None:
        self.owners, self.tuned = find_owners(leaves), set[int]()
        self._leaves: dict[int, Any] = {owner: leaves[owner] for owner in self.owners}
        # For each leaf that has moved to NumPy, the shardings that its arrays had, by their paths.
        self._homes: dict[int, dict[jax.tree_util.KeyPath, Sharding]] = {}

    def value(self, leaf: int, layers: tuple[int, ...]) -> Array:
        """The float values at some leading indices. Only those are read, and put on a device."""
        leaf = self.owners[leaf]
        whole = self._leaves[leaf]
        if not is_stored(whole):
            part = whole[layers] if layers else whole
            return jnp.array(part) if leaf in self._homes else jnp.asarray(part)
        if not layers:
            return dequantize(self._placed(leaf))
        count = len(whole.leading)
        part = jax.tree.map(lambda x: jnp.array(x[layers[:count]]), whole)
        return dequantize(part)[layers[count:]]

    def matrix(self, matrix: MatrixId) -> QArray:
        """One stored matrix, as a float32 weight `[depth, column]` of its own."""
        q, at = self._writable(matrix.leaf), self._stack_index(matrix)
        layout = Layout.from_axes(q.item_layout.matrices_shape[1:], 0)
        part = jax.tree.map(lambda x: jnp.array(x[at][None]), q)
        return replace(part, item_layout=layout, dtype=jnp.dtype(jnp.float32), unsplit=())

    def float_matrix(self, matrix: MatrixId, floats: "Draft") -> Array:
        """The values `[depth, column]` that a stored matrix has in the float model."""
        *layers, last = self._stack_index(matrix)
        whole = floats._leaves[floats.owners[matrix.leaf]]
        item = np.asarray(whole[tuple(layers)] if layers else whole)
        stack = self._leaves[matrix.leaf].item_layout.to_matrices(item)
        return jnp.asarray(stack[last], jnp.float32)

    def set_matrix(self, matrix: MatrixId, new: QArray, floats: "Draft") -> None:
        """Replaces one stored matrix.

        All matrices of a leaf have one kind of basis. If `new` has another kind, the others get a
        neutral basis of that kind, and are rounded again from `floats`.
        """
        q = self._writable(matrix.leaf)
        if len({jax.tree.structure(each.basis) for each in (q, new)}) > 1:
            repeats = (*q.stack_shape, 1)
            neutral = jax.tree.map(lambda x: np.tile(np.asarray(x)[0], repeats), new.basis)
            if neutral.scale is not None:
                neutral.scale[:] = 1
            self._leaves[matrix.leaf] = replace(q, basis=neutral)
            for number in set(range(math.prod(q.stack_shape))) - {matrix.number}:
                other = matrix._replace(number=number)
                w = self.float_matrix(other, floats)
                self._write(other, round_plainly(self.matrix(other), w))
        self._write(matrix, new)
        self.tuned.add(matrix.leaf)

    def shift(self, leaf: int, layers: tuple[int, ...], change: Array) -> None:
        """Adds to a float leaf, such as a bias, at some leading indices."""
        values = self._writable(leaf)
        values[layers] += np.asarray(change, values.dtype).reshape(values[layers].shape)

    def finish(self) -> list[Weights]:
        """The leaves, on the devices where they were."""
        for leaf in list(self._homes):
            self._leaves[leaf] = self._placed(leaf)
            del self._homes[leaf]
        return [self._leaves[owner] for owner in self.owners]

    def _write(self, matrix: MatrixId, new: QArray) -> None:
        q, at = self._leaves[matrix.leaf], self._stack_index(matrix)
        for part, own in zip(*map(jax.tree.leaves, (q, new.packed_like(q))), strict=True):
            part[at] = np.asarray(own)[0]

    def _writable(self, leaf: int) -> Any:
        if leaf not in self._homes:
            parts = jax.tree.leaves_with_path(self._leaves[leaf])
            self._homes[leaf] = {
                path: x.sharding for path, x in parts if getattr(x, "committed", False)
            }
            self._leaves[leaf] = jax.tree.map(np.array, self._leaves[leaf])
        return self._leaves[leaf]

    def _placed(self, leaf: int) -> Any:
        if (homes := self._homes.get(leaf)) is None:
            return self._leaves[leaf]
        return jax.tree.map_with_path(
            lambda path, x: jax.device_put(x, homes.get(path)), self._leaves[leaf]
        )

    def _stack_index(self, matrix: MatrixId) -> tuple[int, ...]:
        shape = self._leaves[matrix.leaf].stack_shape
        return tuple(map(int, np.unravel_index(matrix.number, shape)))
