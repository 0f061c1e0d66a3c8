"""Which elements of which weights a traced value holds.

Planning follows each weight through the operations that only move its elements. The result says
what each axis of the weight is to the product that uses it, and where to find the product's
operand among the stored codes.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

Shape = tuple[int, ...]


class Unfollowable(Exception):
    """An operation moves a weight's elements in a way that no view describes."""


@dataclass(frozen=True)
class Axis:
    """Some positions on one axis of the row-major weight. A stride of zero is a broadcast."""

    stride: int
    extent: int
    positions: range
    # The mesh axes that `shard_map` has spread this one over.
    mesh_axes: tuple[str, ...] = ()
    # On a broadcast axis, its stride among the matrices that a gather has chosen.
    choice_stride: int = 0

    def __len__(self) -> int:
        return len(self.positions)

    def split(self, inner: int) -> tuple["Axis", "Axis"]:
        start, step = self.positions.start, self.positions.step
        if step != 1 or any(n % inner for n in (start, len(self), self.extent)):
            raise Unfollowable
        positions = range(start // inner, (start + len(self)) // inner)
        stride, choice_stride = self.stride * inner, self.choice_stride * inner
        outer = Axis(stride, self.extent // inner, positions, self.mesh_axes, choice_stride)
        return outer, Axis(self.stride, inner, range(inner), (), self.choice_stride)


# A dimension of a value runs over these axes in row-major order.
Dim = tuple[Axis, ...]


@dataclass(frozen=True)
class Piece:
    """A value that holds elements of one weight.

    Attributes:
        leaf: The weight's position among the leaves.
        fixed: Axes held at one position.
        picks: Dimensions held at a position that is known only when running, each with the key
            under which the run keeps it.
        gathered: Axes at a position for each choice of a gather, and the key of those positions.
        exact: If false, the axes are right but their positions are not known.
    """

    leaf: int
    dims: tuple[Dim, ...]
    fixed: Dim = ()
    picks: tuple[tuple[Hashable, Dim], ...] = ()
    gathered: tuple[Hashable, Dim] | None = None
    exact: bool = True

    @classmethod
    def whole(cls, leaf: int, shape: Shape) -> "Piece":
        axes = (Axis(math.prod(shape[i + 1 :]), n, range(n)) for i, n in enumerate(shape))
        return cls(leaf, tuple((axis,) if axis.extent > 1 else () for axis in axes))

    @property
    def shape(self) -> Shape:
        return tuple(_size(dim) for dim in self.dims)

    def pieces(self) -> Iterator["Piece"]:
        yield self

    def ends_with(self, shape: Shape) -> bool:
        """Whether its last dimensions are, whole and in order, a leaf's last axes of this shape."""
        last = self.dims[len(self.dims) - len(shape) :]
        return self.exact and [_coalesce(dim) for dim in last] == [
            list(dim) for dim in Piece.whole(self.leaf, shape).dims
        ]

    def is_leaf(self, leaf: int, shape: Shape) -> bool:
        """Whether it is all of this leaf, with every element in its place."""
        return (self.leaf, self.shape) == (leaf, shape) and self.ends_with(shape)

    def indexed(self) -> Iterator[tuple[Hashable, int]]:
        """The key of each index that finding this view's codes takes, and how far it runs."""
        return ((key, _size(dim)) for key, dim in self.picks)

    @property
    def unknowns(self) -> tuple[tuple[Hashable, Dim], ...]:
        return (*self.picks, self.gathered) if self.gathered else self.picks

    def index_keys(self) -> list[Hashable]:
        """Those of `indexed`, and a gather's."""
        return [key for key, _ in self.unknowns]

    def transpose(self, order: Sequence[int]) -> "Piece":
        return replace(self, dims=tuple(self.dims[i] for i in order))

    def reshape(self, shape: Shape) -> "Piece":
        axes = [axis for dim in self.dims for axis in dim]
        moving, fixed = [a for a in axes if len(a) > 1], tuple(a for a in axes if len(a) == 1)
        try:
            dims = _regroup(moving, shape)
        except Unfollowable:
            dims = _regroup(_coalesce(moving), shape)
        return replace(self, dims=dims, fixed=self.fixed + fixed)

    def select(self, dim: int, positions: range) -> "Piece":
        """Keeps some positions of a dimension, as a slice or a reversal does."""
        size = self.shape[dim]
        if positions == range(size):
            return self
        if positions == range(size)[::-1]:
            flipped = (replace(axis, positions=axis.positions[::-1]) for axis in self.dims[dim])
            return self._with(dim, tuple(flipped))
        outer, *inner = _coalesce(self.dims[dim])
        unit = _size(inner)
        if unit > 1 and (positions.step != 1 or positions.start % unit or len(positions) % unit):
            raise Unfollowable
        start = outer.positions[positions.start // unit]
        step = outer.positions.step * positions.step
        kept = range(start, start + step * (len(positions) // unit), step)
        return self._with(dim, (replace(outer, positions=kept), *inner))

    def pick(self, dim: int, key: Hashable) -> "Piece":
        """Cuts a dimension down to the one position that the run keeps under `key`."""
        return replace(self._with(dim, ()), picks=(*self.picks, (key, self.dims[dim])))

    def unpick(self, key: Hashable, size: int) -> "View":
        """Its values for each of the `size` indices under `key`, stacked as a scan stacks them."""
        picked = dict(self.picks)
        dim = picked.pop(key, (Axis(0, size, range(size)),) if size > 1 else ())
        return replace(self, dims=(dim, *self.dims), picks=tuple(picked.items()))

    def gather(self, dims: Sequence[int], key: Hashable, choices: Shape) -> "Piece":
        """Puts new leading dimensions, over a gather's choices, in the place of `dims`."""
        strides = (math.prod(choices[i + 1 :]) for i in range(len(choices)))
        axes = (Axis(0, n, range(n), (), stride) for n, stride in zip(choices, strides))
        new = tuple((axis,) if axis.extent > 1 else () for axis in axes)
        kept = tuple(dim for i, dim in enumerate(self.dims) if i not in dims)
        chosen = tuple(axis for i in dims for axis in self.dims[i])
        source = self.blur() if self.gathered else self  # Only one gather's choices are kept.
        return replace(source, dims=new + kept, gathered=(key, chosen))

    def stretch(self, dim: int, size: int) -> "Piece":
        """Broadcasts a dimension of size one."""
        return self._with(dim, (Axis(0, size, range(size)), *self.dims[dim]))

    def resize(self, dim: int, size: int, mesh_axes: tuple[str, ...] = ()) -> "Piece":
        """Keeps `size` unknown positions of a dimension, as a shard or a window does."""
        outer, *inner = self.dims[dim] or (Axis(0, 1, range(1)),)
        if size % _size(inner):
            raise Unfollowable
        outer = Axis(outer.stride, outer.extent, range(size // _size(inner)), mesh_axes)
        return self._with(dim, (outer, *inner)).blur()

    def blur(self) -> "Piece":
        """Forgets the positions on its axes, and keeps only which axes they are."""
        held = self.gathered[1] if self.gathered else ()
        return replace(self, fixed=self.fixed + held, gathered=None, exact=False)

    def _with(self, dim: int, axes: Dim) -> "Piece":
        return replace(self, dims=(*self.dims[:dim], axes, *self.dims[dim + 1 :]))


@dataclass(frozen=True)
class Choice:
    """One of several views of one shape: the one whose position the run keeps under `key`.

    It has the methods of `Piece`, and applies them to each of its parts.
    """

    parts: tuple["View", ...]
    key: Hashable

    @property
    def shape(self) -> Shape:
        return self.parts[0].shape

    def pieces(self) -> Iterator[Piece]:
        return itertools.chain.from_iterable(part.pieces() for part in self.parts)

    def is_leaf(self, leaf: int, shape: Shape) -> bool:
        return False

    def indexed(self) -> Iterator[tuple[Hashable, int]]:
        own = [] if isinstance(self, Joined) else [(self.key, len(self.parts))]
        return itertools.chain(own, *(part.indexed() for part in self.parts))

    def index_keys(self) -> list[Hashable]:
        return [*dict(self.indexed()), *(key for p in self.pieces() for key in p.index_keys())]

    def transpose(self, order: Sequence[int]) -> "View":
        return self._each("transpose", order)

    def reshape(self, shape: Shape) -> "View":
        return self._each("reshape", shape)

    def select(self, dim: int, positions: range) -> "View":
        return self._each("select", dim, positions)

    def pick(self, dim: int, key: Hashable) -> "View":
        return self._each("pick", dim, key)

    def unpick(self, key: Hashable, size: int) -> "View":
        if key == self.key:
            return join([part.reshape((1, *part.shape)) for part in self.parts], 0)
        return self._each("unpick", key, size)

    def stretch(self, dim: int, size: int) -> "View":
        return self._each("stretch", dim, size)

    def resize(self, dim: int, size: int, mesh_axes: tuple[str, ...] = ()) -> "View":
        return self._each("resize", dim, size, mesh_axes)

    def blur(self) -> "View":
        return self._each("blur")

    def _each(self, method: str, *arguments: object) -> "View":
        parts = tuple(getattr(part, method)(*arguments) for part in self.parts)
        return replace(self, parts=parts)


@dataclass(frozen=True)
class Joined(Choice):
    """Views concatenated along the dimension `key`."""

    key: int

    @property
    def sizes(self) -> list[int]:
        return [part.shape[self.key] for part in self.parts]

    @property
    def shape(self) -> Shape:
        return with_size(self.parts[0].shape, self.key, sum(self.sizes))

    def transpose(self, order: Sequence[int]) -> "View":
        return join([part.transpose(order) for part in self.parts], list(order).index(self.key))

    def reshape(self, shape: Shape) -> "View":
        before = math.prod(self.shape[: self.key])
        dim = max((i for i in range(len(shape)) if math.prod(shape[:i]) == before), default=None)
        if dim is None or any(size * shape[dim] % sum(self.sizes) for size in self.sizes):
            raise Unfollowable
        shapes = [with_size(shape, dim, n * shape[dim] // sum(self.sizes)) for n in self.sizes]
        return join([part.reshape(new) for part, new in zip(self.parts, shapes)], dim)

    def select(self, dim: int, positions: range) -> "View":
        if dim != self.key:
            return super().select(dim, positions)
        kept = []
        for part, size, end in zip(self.parts, self.sizes, itertools.accumulate(self.sizes)):
            if own := [i - (end - size) for i in positions if end - size <= i < end]:
                stop = own[-1] + positions.step
                kept.append(part.select(dim, range(own[0], stop, positions.step)))
        return join(kept if positions.step > 0 else kept[::-1], dim)

    def pick(self, dim: int, key: Hashable) -> "View":
        if dim != self.key:
            return super().pick(dim, key)
        return Choice(tuple(self.select(dim, range(i, i + 1)) for i in range(self.shape[dim])), key)

    def unpick(self, key: Hashable, size: int) -> "View":
        return join([part.unpick(key, size) for part in self.parts], self.key + 1)

    def resize(self, dim: int, size: int, mesh_axes: tuple[str, ...] = ()) -> "View":
        if dim == self.key:
            raise Unfollowable
        return super().resize(dim, size, mesh_axes)


View = Piece | Choice
# One for each operand or result of an equation, or None where it holds no weight.
Views = list[View | None]


def join(parts: Sequence[View], dim: int) -> View:
    return parts[0] if len(parts) == 1 else Joined(tuple(parts), dim)


def with_size(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _size(axes: Sequence[Axis]) -> int:
    return math.prod(map(len, axes))


def _coalesce(axes: Sequence[Axis]) -> list[Axis]:
    """Joins neighbours that are contiguous in the weight."""
    result: list[Axis] = []
    for axis in axes:
        n, outer = axis.extent, result[-1] if result else None
        strides = axis.stride * n, axis.choice_stride * n, 1
        is_inside = outer and (outer.stride, outer.choice_stride, outer.positions.step) == strides
        if outer is not None and is_inside and axis.positions == range(n):
            positions = range(outer.positions.start * n, outer.positions.stop * n)
            extent, mesh_axes = outer.extent * n, outer.mesh_axes
            result[-1] = replace(axis, extent=extent, positions=positions, mesh_axes=mesh_axes)
        else:
            result.append(axis)
    return result


def _regroup(axes: Sequence[Axis], shape: Shape) -> tuple[Dim, ...]:
    """Groups axes into the dimensions of `shape`, and splits any that straddles two."""
    left, dims = list(axes), []
    for size in reversed(shape):
        dim: Dim = ()
        while _size(dim) < size:
            axis, wanted = left.pop(), size // _size(dim)
            if wanted % len(axis):
                outer, axis = axis.split(wanted)
                left.append(outer)
            dim = (axis, *dim)
        dims.append(dim)
    return tuple(reversed(dims))
