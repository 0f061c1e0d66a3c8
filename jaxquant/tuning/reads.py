"""Which rows of inputs each stored matrix meets at a site. The rows are cut on the host."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jax import Array, lax
from numpy.lib.stride_tricks import sliding_window_view

from jaxquant.arrays import Role
from jaxquant.transform.placement import Placement
from jaxquant.transform.sites import ConvolutionSite, MatmulSite, Site, Weight
from jaxquant.transform.sites.matmul import dims_by_role
from jaxquant.transform.stepwise import Indices, Pause
from jaxquant.transform.views import Choice, Joined, Piece, View
from jaxquant.tuning.padding import real_rows


class MatrixId(NamedTuple):
    """A leaf's position, and that of one matrix in its stack."""

    leaf: int
    number: int


class Read(NamedTuple):
    """What one matrix multiplies.

    Attributes:
        rows: float32 `[group, row, depth]`, with NaN for padding. Only a grouped convolution has
            several groups, each for its own run of columns.
    """

    matrix: MatrixId
    rows: np.ndarray


def reads(pause: Pause, weights: Mapping[int, Weight], mask: np.ndarray | None) -> Iterator[Read]:
    """Yields the rows that each matrix meets at a product, if it is stored for that use."""
    site, x = pause.site, pause.operand(1 - pause.site.operand)
    if isinstance(site, ConvolutionSite):
        inputs = _windows(site, x, mask)
    elif isinstance(site, MatmulSite):
        inputs = _matmul_rows(site, np.asarray(x, np.float32), mask)
    else:
        inputs = _ragged_rows(np.asarray(x, np.float32), np.asarray(pause.operand(2)))
    view, roles = _in_order(site)
    for piece, rows in _pieces(view, roles, inputs, pause.indices):
        weight = weights[piece.leaf]
        if placement := _place(site, piece, roles, weight):
            yield from _by_matrix(piece.leaf, weight, placement, rows, pause.indices)


def placements(site: Site, weights: Mapping[int, Weight]) -> Iterator[tuple[int, Placement | None]]:
    """Yields the leaf of each piece that a product may read, and its place if `reads` finds one."""
    view, roles = _in_order(site)
    for piece in view.pieces():
        yield piece.leaf, _place(site, piece, roles, weights[piece.leaf])


def have_same_rows(first: Pause, second: Pause) -> bool:
    """Whether two products cut one input alike, as those of queries, keys and values do."""

    def cut(site: Site) -> object:
        contracted = [n for n, role in zip(site.view.shape, site.roles) if role == Role.CONTRACT]
        return site.operand, site.eqn.params, contracted

    side = 1 - first.site.operand
    return cut(first.site) == cut(second.site) and first.operand(side) is second.operand(side)


def output_rows(site: Site, weight: Weight, y: Array) -> np.ndarray | None:
    """A value like the site's result as `[row, column]`, if one whole matrix makes all of it."""
    form = site.form(weight)
    if form is None or (form.window and form.window.groups > 1):
        return None
    columns = weight.layout.size(Role.OUTPUT)
    return np.asarray(y, np.float32).transpose(form.y_order).reshape(-1, columns)


# For each of the view's stack positions, `[group, row, *contract]`.
Inputs = list[np.ndarray]


def _in_order(site: Site) -> tuple[View, tuple[Role, ...]]:
    """The weight as `[*stack, *contract, *output]`, and those roles."""
    if isinstance(site, ConvolutionSite):
        output, channel, *window = site.eqn.params["dimension_numbers"].rhs_spec
        order = [*window, channel, output]
    elif isinstance(site, MatmulSite):
        order = [*itertools.chain(*dims_by_role(site.eqn, site.operand))]
    else:
        order = np.argsort(site.roles).tolist()
    return site.view.transpose(order), tuple(site.roles[dim] for dim in order)


def _place(site: Site, piece: Piece, roles: tuple[Role, ...], weight: Weight) -> Placement | None:
    placement = Placement.find(piece, roles, weight.layout)
    if placement and isinstance(site, ConvolutionSite):
        p = site.eqn.params
        is_whole = isinstance(site.view, Piece) and placement.is_whole(weight.layout)
        if p["batch_group_count"] > 1 or (p["feature_group_count"] > 1 and not is_whole):
            return None
    return placement


def _matmul_rows(site: MatmulSite, x: np.ndarray, mask: np.ndarray | None) -> Inputs:
    stack, contract, rows = dims_by_role(site.eqn, 1 - site.operand)
    x = x.transpose(sorted(stack + rows) + contract)
    x = _hide(x, mask, len(stack + rows))
    x = np.moveaxis(x, [sorted(stack + rows).index(dim) for dim in stack], range(len(stack)))
    sizes = math.prod(x.shape[: len(stack)]), math.prod(x.shape[len(stack) : len(stack + rows)])
    return list(x.reshape(sizes[0], 1, sizes[1], *x.shape[len(stack + rows) :]))


def _ragged_rows(x: np.ndarray, sizes: np.ndarray) -> Inputs:
    return np.split(x[None], sizes.cumsum(), axis=1)[:-1]


def _windows(site: ConvolutionSite, x: Array, mask: np.ndarray | None) -> Inputs:
    """The pixels under each position of a convolution's window, as rows."""
    p, size = site.eqn.params, _in_order(site)[0].shape[:-2]
    batch, channel, *spatial = p["dimension_numbers"].lhs_spec
    images = np.asarray(x, np.float32).transpose(batch, *spatial, channel)
    edges = [(*pair, step - 1) for pair, step in zip(p["padding"], p["lhs_dilation"])]
    images = _hide(images, mask, images.ndim - 1)
    images = np.asarray(lax.pad(images, np.float32(0), [(0, 0, 0), *edges, (0, 0, 0)]))
    spans = [(n - 1) * step + 1 for n, step in zip(size, p["rhs_dilation"])]
    windows = sliding_window_view(images, spans, tuple(range(1, len(size) + 1)))
    steps = (1, *p["window_strides"], 1, *p["rhs_dilation"])
    windows = windows[tuple(slice(None, None, step) for step in steps)]
    groups = p["feature_group_count"]
    by_group = windows.reshape(-1, groups, images.shape[-1] // groups, *size)
    return [np.moveaxis(by_group, (1, 2), (0, -1))]


def _hide(x: np.ndarray, mask: np.ndarray | None, row_axes: int) -> np.ndarray:
    """Puts NaN in the rows that are padding, which the moments then leave out."""
    is_real = real_rows(mask, x.shape[:row_axes])
    if is_real is None:
        return x
    return np.where(np.expand_dims(is_real, tuple(range(row_axes, x.ndim))), x, np.nan)


def _pieces(
    view: View, roles: tuple[Role, ...], inputs: Inputs, indices: Indices
) -> Iterator[tuple[Piece, Inputs]]:
    """Splits a view that joins several weights into those, each with the inputs that it meets."""
    stacked = roles.count(Role.STACK)
    if isinstance(view, Joined):
        dim, ends = view.key, np.cumsum(view.sizes)
        for part, start, end in zip(view.parts, ends - view.sizes, ends):
            own = inputs
            if roles[dim] == Role.CONTRACT:
                own = [x.take(range(start, end), dim - stacked + 2) for x in inputs]
            elif roles[dim] == Role.STACK:
                numbers = np.arange(len(inputs)).reshape(view.shape[:stacked])
                own = [inputs[i] for i in numbers.take(range(start, end), dim).flat]
            yield from _pieces(part, roles, own, indices)
    elif isinstance(view, Choice):
        yield from _pieces(view.parts[int(indices[view.key])], roles, inputs, indices)
    else:
        yield view, inputs


def _by_matrix(
    leaf: int, weight: Weight, placement: Placement, inputs: Inputs, indices: Indices
) -> Iterator[Read]:
    """Sorts inputs by the stored matrix that they meet, and puts them in its order of depth."""
    count, depth, _ = weight.layout.matrices_shape
    offsets = np.unique(placement.by_role[Role.OUTPUT][:, Role.STACK])
    numbers = placement.by_role[Role.STACK][:, Role.STACK, None] + offsets
    numbers += int(placement.first_matrix(indices))
    if placement.gathered:
        numbers, is_missing = placement.resolve(numbers, count, indices)
        numbers = np.where(is_missing, -1, numbers)
    places = placement.rows
    for number in np.unique(numbers[numbers >= 0]).tolist():
        parts = [inputs[i] for i in np.flatnonzero((numbers == number).any(1))]
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        rows = rows.reshape(*rows.shape[:2], len(places))
        if not np.array_equal(places, np.arange(depth)):
            given, rows = rows, np.zeros((*rows.shape[:2], depth), np.float32)
            rows[..., places] = given
        yield Read(MatrixId(leaf, number), rows)
