"""How an array of any shape is read as a stack of matrices."""

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_tuple

Axes = int | Sequence[int]


class Role(enum.IntEnum):
    """What an axis is to a product; also its position in `[matrix, depth, column]`."""

    STACK = 0
    CONTRACT = 1
    OUTPUT = 2


@dataclass(frozen=True)
class Layout:
    """How an array's elements, in row-major order, map to `[matrix, depth, column]`.

    Attributes:
        shape: The array's shape.
        runs: That order cut into runs, each with a role and a size. Runs need not follow the axes,
            so a weight that a model reshapes before use has a layout too.
        taps: A convolution's depth is stored with its input channels last, as images have them. If
            the weight has its channels first, this is the size of the window that follows them.
    """

    shape: tuple[int, ...]
    runs: tuple[tuple[Role, int], ...]
    taps: int = 1

    @classmethod
    def from_runs(
        cls, shape: Sequence[int], runs: Iterable[tuple[Role, int]], taps: int = 1
    ) -> "Layout":
        """Builds a layout with neighbouring runs of one role joined, so that it has one form."""
        grouped = itertools.groupby((run for run in runs if run[1] != 1), key=lambda run: run[0])
        joined = tuple((role, math.prod(size for _, size in run)) for role, run in grouped)
        return cls(tuple(shape), joined, taps)

    @classmethod
    def from_axes(
        cls, shape: Sequence[int], contract_axes: Axes, stack_axes: Axes = ()
    ) -> "Layout":
        contract = normalize_axis_tuple(contract_axes, len(shape), "contract_axes")
        stack = normalize_axis_tuple(stack_axes, len(shape), "stack_axes")
        if set(contract) & set(stack):
            raise ValueError(f"contract_axes {contract} and stack_axes {stack} overlap.")
        roles = dict.fromkeys(contract, Role.CONTRACT) | dict.fromkeys(stack, Role.STACK)
        return cls.from_runs(shape, ((roles.get(i, Role.OUTPUT), n) for i, n in enumerate(shape)))

    def size(self, role: Role) -> int:
        return math.prod(size for run_role, size in self.runs if run_role == role)

    @property
    def matrices_shape(self) -> tuple[int, ...]:
        return tuple(self.size(role) for role in Role)

    def to_matrices[AnyArray: (Array, np.ndarray)](self, x: AnyArray) -> AnyArray:
        by_run = x.reshape([size for _, size in self.runs])
        count, depth, columns = self.matrices_shape
        by_tap = by_run.transpose(self._order()).reshape(count, -1, self.taps, columns)
        return by_tap.swapaxes(1, 2).reshape(count, depth, columns)

    def from_matrices(self, matrices: Array) -> Array:
        by_tap = matrices.reshape(len(matrices), self.taps, -1, matrices.shape[2]).swapaxes(1, 2)
        by_role = by_tap.reshape([self.runs[run][1] for run in self._order()])
        return by_role.transpose(np.argsort(self._order()).tolist()).reshape(self.shape)

    def locate(self, stride: int, extent: int) -> tuple[Role, int] | None:
        """Finds an axis of the flat array, given its stride and its length.

        Returns:
            Its role and its stride within that role, or None if it does not lie inside one run.
        """
        run_stride, role_strides = 1, dict.fromkeys(Role, 1)
        for role, size in reversed(self.runs):
            if stride % run_stride == 0 and (run_stride * size) % (stride * extent) == 0:
                return self._reorder(role, stride // run_stride * role_strides[role], extent)
            run_stride *= size
            role_strides[role] *= size
        return None

    def stacked(self, leading: tuple[int, ...]) -> "Layout":
        """The layout of arrays like this one, stacked on new leading axes."""
        return Layout.from_runs(
            leading + self.shape, [(Role.STACK, math.prod(leading)), *self.runs], self.taps
        )

    def unstacked(self) -> tuple[tuple[int, ...], "Layout"]:
        """The inverse of `stacked`, with as many leading axes as there can be."""
        is_stacked = self.runs and self.runs[0][0] == Role.STACK
        (_, left), *rest = self.runs if is_stacked else ((Role.STACK, 1), *self.runs)
        count = 0
        while count < len(self.shape) and left % self.shape[count] == 0:
            left //= self.shape[count]
            count += 1
        return self.shape[:count], Layout.from_runs(
            self.shape[count:], [(Role.STACK, left), *rest], self.taps
        )

    def _reorder(self, role: Role, stride: int, extent: int) -> tuple[Role, int] | None:
        """Turns a stride in the weight's own order of depth into one in the stored order."""
        if role != Role.CONTRACT or stride % self.taps == 0:
            return role, stride // self.taps if role == Role.CONTRACT else stride
        is_in_window = self.taps % (stride * extent) == 0
        return (role, stride * self.size(role) // self.taps) if is_in_window else None

    def _order(self) -> list[int]:
        """The positions of the runs, sorted by role."""
        return sorted(range(len(self.runs)), key=lambda run: self.runs[run][0])
