"""From a view to a stored weight: the layout that a use calls for, and where its elements are."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant.arrays import Layout, Role
from jaxquant.transform.views import Dim, Piece


def layout_for(piece: Piece, roles: Sequence[Role], shape: tuple[int, ...]) -> Layout:
    """The layout of a weight that is used as `piece`, whose dimensions have these roles."""
    held = [piece.fixed, *(dim for _, dim in piece.picks)]
    dims = [*zip(piece.dims, roles), *((dim, Role.STACK) for dim in held)]
    runs = [(axis.stride, role, axis.extent) for dim, role in dims for axis in dim if axis.stride]
    return Layout.from_runs(shape, (run[1:] for run in sorted(runs, reverse=True)))


@dataclass(frozen=True)
class Placement:
    """Where a piece's elements lie in the stored `[matrix, depth, column]`.

    Each field has an `[element, 3]` table of coordinates; an element's place is the sum of one
    row from each.
    """

    fixed: np.ndarray
    picks: list[tuple[Hashable, np.ndarray]]
    # For the dimensions of each role, flattened in order.
    by_role: dict[Role, np.ndarray]

    @classmethod
    def find(cls, piece: Piece, roles: Sequence[Role], layout: Layout) -> "Placement | None":
        """None if the weight is not stored the way the piece is used."""
        dims = {
            role: tuple(axis for dim, own in zip(piece.dims, roles) if own == role for axis in dim)
            for role in Role
        }
        allowed = [
            (piece.fixed, set(Role)),
            *((dim, {Role.STACK}) for _, dim in piece.picks),
            (dims[Role.STACK], {Role.STACK}),
            (dims[Role.CONTRACT], {Role.CONTRACT}),
            (dims[Role.OUTPUT], {Role.OUTPUT, Role.STACK}),
        ]
        for dim, stored_roles in allowed:
            for axis in dim:
                place = axis.stride and layout.locate(axis.stride, axis.extent)
                if not piece.exact or place is None or (place and place[0] not in stored_roles):
                    return None
        return cls(
            _coordinates(piece.fixed, layout)[0],
            [(key, _coordinates(dim, layout)) for key, dim in piece.picks],
            {role: _coordinates(dim, layout) for role, dim in dims.items()},
        )

    @property
    def rows(self) -> np.ndarray:
        return (self.by_role[Role.CONTRACT] + self.fixed)[:, Role.CONTRACT]

    def is_whole(self, layout: Layout) -> bool:
        """Whether the piece is all of one stored matrix, in its order."""
        _, depth, columns = layout.matrices_shape
        outputs = (self.by_role[Role.OUTPUT] + self.fixed)[:, Role.OUTPUT]
        return np.array_equal(self.rows, range(depth)) and np.array_equal(outputs, range(columns))

    def first_matrix(self, indices: Mapping[Hashable, Array]) -> Array:
        """The stack position that the fixed and picked axes select."""
        picked = (jnp.take(table[:, Role.STACK], indices[key]) for key, table in self.picks)
        return sum(picked, start=jnp.int32(self.fixed[Role.STACK]))


def select(x: Array, positions: np.ndarray) -> Array:
    """`x[..., positions]`, as a slice where it is one."""
    if _is_run(positions):
        return x[..., positions[0] : positions[-1] + 1]
    return x[..., positions]


def spread(x: Array, positions: np.ndarray, size: int) -> Array:
    """The inverse of `select`, with zeros elsewhere."""
    if _is_run(positions):
        padding = (int(positions[0]), size - 1 - int(positions[-1]))
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [padding]) if any(padding) else x
    return jnp.zeros((*x.shape[:-1], size), x.dtype).at[..., positions].set(x, unique_indices=True)


def _is_run(positions: np.ndarray) -> bool:
    return bool((np.diff(positions) == 1).all())


def _coordinates(axes: Dim, layout: Layout) -> np.ndarray:
    table = np.zeros((*map(len, axes), len(Role)), np.int32)
    for i, axis in enumerate(axes):
        if place := axis.stride and layout.locate(axis.stride, axis.extent):
            role, stride = place
            steps = np.arange(axis.positions.start, axis.positions.stop, axis.positions.step)
            table[..., role] += (steps * stride).reshape(-1, *[1] * (len(axes) - i - 1))
    return table.reshape(math.prod(table.shape[:-1]), len(Role))
