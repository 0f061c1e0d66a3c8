"""From a view to a stored weight: the layout that a use calls for, and where its elements are."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant.arrays import Layout, Role
from jaxquant.transform.views import Dim, Piece


def layout_for(piece: Piece, roles: Sequence[Role], shape: tuple[int, ...]) -> Layout:
    """The layout of a weight that is used as `piece`, whose dimensions have these roles."""
    held = [piece.fixed, *(dim for _, dim in piece.unknowns)]
    dims = [*zip(piece.dims, roles), *((dim, Role.STACK) for dim in held)]
    runs = [(axis.stride, role, axis.extent) for dim, role in dims for axis in dim if axis.stride]
    return Layout.from_runs(shape, (run[1:] for run in sorted(runs, reverse=True)))


@dataclass(frozen=True)
class Placement:
    """Where a piece's elements lie in the stored `[matrix, depth, column]`.

    The fields hold `[element, 3]` tables of coordinates. An element's place is the sum of one row
    from each table.

    Attributes:
        fixed: The one row for the axes that are held at a known position.
        picks: A table for each index that is known only when running, with its key.
        by_role: A table for the piece's dimensions of each role, flattened in order.
        gathered: A gather's key and table. With one, each stack position in the other tables also
            holds the number of a choice, times the stack's size.
    """

    fixed: np.ndarray
    picks: list[tuple[Hashable, np.ndarray]]
    by_role: dict[Role, np.ndarray]
    gathered: tuple[Hashable, np.ndarray] | None

    @classmethod
    def find(cls, piece: Piece, roles: Sequence[Role], layout: Layout) -> "Placement | None":
        """Places a piece, or gives None if the weight is not stored the way that it is used."""
        dims = {
            role: tuple(axis for dim, own in zip(piece.dims, roles) if own == role for axis in dim)
            for role in Role
        }
        allowed = [
            (piece.fixed, set(Role)),
            *((dim, {Role.STACK}) for _, dim in piece.unknowns),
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
            piece.gathered and (piece.gathered[0], _coordinates(piece.gathered[1], layout)),
        )

    @property
    def rows(self) -> np.ndarray:
        """The stored depth of each of the piece's contracted elements."""
        return (self.by_role[Role.CONTRACT] + self.fixed)[:, Role.CONTRACT]

    def is_whole(self, layout: Layout) -> bool:
        """Whether the piece is all of one stored matrix, in its order."""
        _, depth, columns = layout.matrices_shape
        outputs = (self.by_role[Role.OUTPUT] + self.fixed)[:, Role.OUTPUT]
        is_all = np.array_equal(self.rows, range(depth)) and np.array_equal(outputs, range(columns))
        return is_all and not self.gathered

    def first_matrix(self, indices: Mapping[Hashable, Array]) -> Array:
        """The stack position that the fixed and picked axes select."""
        picked = (jnp.take(table[:, Role.STACK], indices[key]) for key, table in self.picks)
        return sum(picked, start=jnp.int32(self.fixed[Role.STACK]))

    def resolve(self, index: Any, count: int, indices: Mapping[Hashable, Array]) -> tuple[Any, Any]:
        """Stack positions with the gather's choices made, and whether each is out of its range."""
        assert self.gathered
        key, table = self.gathered
        chosen = indices[key][index // count]
        return index % count + jnp.take(table[:, Role.STACK], chosen, mode="clip"), chosen < 0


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
        choice = Role.STACK, axis.choice_stride * layout.size(Role.STACK)
        role, stride = (axis.stride and layout.locate(axis.stride, axis.extent)) or choice
        steps = np.arange(axis.positions.start, axis.positions.stop, axis.positions.step)
        table[..., role] += (steps * stride).reshape(-1, *[1] * (len(axes) - i - 1))
    return table.reshape(math.prod(table.shape[:-1]), len(Role))
