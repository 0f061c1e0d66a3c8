"""What tuning needs to know of the rows that one matrix multiplies."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# How many rows go to the device at a time.
CHUNK = 2048
# A row with more than this many times the median energy counts only as much as one with that.
LOUDEST_ROW = 10.0
# The share of a residual stream's error that each layer which adds to it tries to take back.
RESIDUAL_SHARE = 0.5


class Samples(NamedTuple):
    """The rows that a matrix multiplies. They run along the second axis of each array.

    Attributes:
        inputs: `[group, row, depth]`, in the quantized model.
        importance: `[1, row, 1]`: how much each row counts, if they differ.
        exact: The float model's inputs, if the matrix is to be fitted to its outputs.
        stream_error: `[1, row, column]`: if the result is added to a residual stream, the float
            model's stream less the quantized model's.
    """

    inputs: np.ndarray
    importance: np.ndarray | None = None
    exact: np.ndarray | None = None
    stream_error: np.ndarray | None = None


class Moments:
    """The sum of `x.T @ x` for each group, without the rows that hold NaN or an infinity.

    Rows wait on the host until there are enough for a large product.
    """

    def __init__(self, batches: Iterable[Samples] = ()) -> None:
        self.count = 0
        self._waiting: list[Samples] = []
        self._waiting_count = 0
        self._total: Array | None = None
        self._take(batches)

    def add(self, rows: Samples) -> None:
        self._waiting.append(rows)
        self._waiting_count += rows.inputs.shape[1]
        if self._waiting_count >= CHUNK:
            self.total()

    def total(self) -> Array | None:
        """`[group, depth, depth]`, or None if there were no rows."""
        waiting, self._waiting, self._waiting_count = self._waiting, [], 0
        self._take(waiting)
        return self._total

    def _take(self, batches: Iterable[Samples]) -> None:
        for count, chunk in _chunks(batches):
            if self._total is None:
                groups, _, depth = chunk.inputs.shape
                self._total = jnp.zeros((groups, depth, depth), jnp.float32)
            self._total = _add_products(self._total, chunk.inputs, chunk.importance)
            self._total.block_until_ready()
            self.count += count


def drift(batches: Iterable[Samples], w: Array) -> Array | None:
    """The sum of `x.T @ e`, where `e` is the error that `w`'s outputs should make up for."""
    total = None
    for _, chunk in _chunks(batches):
        total = _add_drift(jnp.zeros_like(w) if total is None else total, chunk, w)
        total.block_until_ready()
    return total


def _chunks(batches: Iterable[Samples]) -> Iterator[tuple[int, Samples]]:
    """Regroups the finite rows into chunks, and yields each with the number of its rows.

    A short last chunk is padded with zeros to a power of two, so that few shapes are compiled.
    """

    def joined(parts: list[Samples], count: int) -> tuple[int, Samples]:
        def join(*arrays: np.ndarray) -> np.ndarray:
            groups, _, width = arrays[0].shape
            filler = np.zeros((groups, (1 << (count - 1).bit_length()) - count, width), np.float32)
            return np.concatenate([*arrays, filler], axis=1)

        return count, jax.tree.map(join, *parts)

    def taken(rows: Samples, which: slice | np.ndarray) -> Samples:
        return jax.tree.map(lambda x: x[:, which], rows)

    parts, count = list[Samples](), 0
    for rows in batches:
        is_finite = np.isfinite(rows.inputs).all((0, 2))
        rows = rows if is_finite.all() else taken(rows, is_finite)
        while rows.inputs.shape[1]:
            parts.append(taken(rows, slice(CHUNK - count)))
            rows = taken(rows, slice(CHUNK - count, None))
            count += parts[-1].inputs.shape[1]
            if count == CHUNK:
                yield joined(parts, count)
                parts, count = [], 0
    if parts:
        yield joined(parts, count)


def _weights(x: Array, importance: Array | None) -> Array:
    """How much each row counts."""
    weights = jnp.float32(1) if importance is None else importance
    energy = (x * x).sum((0, 2), keepdims=True) * weights
    limit = LOUDEST_ROW * jnp.nanmedian(jnp.where(energy > 0, energy, jnp.nan))
    return weights * jnp.where(energy > limit, limit / energy, 1)


@jax.jit(donate_argnums=0)
def _add_products(total: Array, x: Array, importance: Array | None) -> Array:
    return total + (x * _weights(x, importance)).mT @ x


@jax.jit(donate_argnums=0)
def _add_drift(total: Array, rows: Samples, w: Array) -> Array:
    x = jnp.asarray(rows.inputs)
    weighted = (x * _weights(x, jax.tree.map(jnp.asarray, rows.importance))).mT
    finite = partial(jnp.nan_to_num, posinf=0, neginf=0)
    by_group = w.reshape(len(w), len(x), -1).swapaxes(0, 1)
    assert rows.exact is not None
    difference = finite(rows.exact - x)
    if rows.stream_error is None:
        new = jnp.einsum("gin,gnj,gjc->gic", weighted, difference, by_group)
    else:
        new = weighted @ (difference @ by_group + RESIDUAL_SHARE * finite(rows.stream_error))
    return total + new.swapaxes(0, 1).reshape(w.shape)
