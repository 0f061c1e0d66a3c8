"""Exact 3 x 3 convolutions in a third of the multiplications, by Winograd's F(3 x 3, 3 x 3).

A patch of 5 x 5 pixels gives 3 x 3 outputs. Patches and filters are each transformed into 25
terms, whose products are summed over the channels and then transformed back. The terms need 16
bits, so this pays only on processors that multiply bytes as 16-bit words anyway.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from jaxquant.arrays.tiles import LINE_BYTES, QUAD, TILE
from jaxquant.kernels.cpu.activations import FLOATS, LANES
from jaxquant.kernels.cpu.after import BYTES
from jaxquant.kernels.cpu.images import ImageKernel, Images
from jaxquant.kernels.cpu.panel import IntegerProduct
from jaxquant.kernels.decoding import Tiles, load_floats
from jaxquant.kernels.operands import Operands, Settings, result_shape
from jaxquant.native.codegen import Value, Variable, ceil_div, f32, i8, i16, i32, i64, vector
from jaxquant.native.ffi import Call
from jaxquant.native.threads import parallel_for, task_count

# Along one axis, they evaluate polynomials at 0, 1, -1, 2 and infinity, and interpolate.
OF_PATCH = (
    (2, -1, -2, 1, 0),
    (0, 2, 1, -1, 0),
    (0, -2, 3, -1, 0),
    (0, -1, 0, 1, 0),
    (0, 2, -1, -2, 1),
)
OF_FILTER = (1, 0, 0), (1, 1, 1), (1, -1, 1), (1, 2, 4), (0, 0, 1)
OF_SUMS = (3, 3, 1, 1, 0), (0, 3, -1, 2, 0), (0, 3, 1, 4, 6)
# Both axes together give 36 times the result. Sums may wrap on the way: modulo 2**32, a product
# divides by 9, and a shift then divides by 4.
NINTH = pow(9, -1, 2**32)
SIDE, PATCH_SIDE = 3, 5
TERMS = PATCH_SIDE**2

# Four times a result still fits an int32, and a panel holds a block of patches.
MOST_CHANNELS = 1024
MOST_PATCHES, PANEL_BYTES = 60, 640 * 1024
# The filters are transformed for so many channels at a time, in every call.
CHUNK = 64
# That costs as much as multiplying this many patches, and a patch as much as this many pixels.
FILTER_COST, PATCH_COST = 2, 4
# One term of one tile of columns: a chunk of its filters, and a patch's sums. The spare line keeps
# the terms from meeting in one set of the cache.
CHUNK_BYTES, SUMS_BYTES = CHUNK * TILE * 2 + LINE_BYTES, TILE * 4


def is_faster(operands: Operands, settings: Settings, product: IntegerProduct) -> bool:
    """For a convolution of codes: whether `Winograd` can run it, in less time."""
    window, weights, channels = settings.window, operands.weights, operands.x.shape[-1]
    assert window and weights
    if (window.size, window.strides, window.dilation, window.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return False
    _, examples, height, width, _ = result_shape(operands, settings)
    patches = examples * ceil_div(height, SIDE) * ceil_div(width, SIDE)
    return (
        product.records.dot.code_bytes == 2
        and (product.bits, product.symmetric, product.weight_group) == (8, True, None)
        and channels % LANES == 0
        and channels <= MOST_CHANNELS
        and (patches + FILTER_COST) * PATCH_COST < examples * height * width
    )


class Job(NamedTuple):
    """The patches of all examples are cut into `panels`, and the tiles of columns into `runs`."""

    images: Images
    weights: Tiles
    matrix: Value
    across: Value
    per_example: Value
    panels: Value
    runs: Value

    def corner(self, patch: Value) -> tuple[Value, Value]:
        """The line and column of a patch's first output."""
        return patch % self.per_example // self.across * SIDE, patch % self.across * SIDE


class Panel(NamedTuple):
    """A task's `size` patches from the `first`, and the memory in which it works on them.

    Attributes:
        patches: int16 `[term, patch, channel]`.
        filters: int16 `[term, pair of channels, column, 2]`, for one chunk and tile.
        sums: int32 `[patch, term, column]`, for one tile.
    """

    first: Value
    size: Value
    patches: Value
    filters: Value
    sums: Value


@dataclass(frozen=True)
class Winograd(ImageKernel):
    product: IntegerProduct

    def write_body(self, call: Call) -> None:
        f, images, (matrix,) = call.f, self.read(call), call.arguments(1)
        weights, across = Tiles.read(call, False), ceil_div(images.out_width, SIDE)
        per_example, height = across * ceil_div(images.out_height, SIDE), self.product.block_rows
        patches = images.examples * per_example
        room = f.minimum(PANEL_BYTES // (images.channels * (TERMS * 2)), MOST_PATCHES)
        panels = ceil_div(patches, room // height * height)
        tasks = task_count(call, patches * TERMS * images.channels * images.out.columns)
        # Threads that share patches each transform them, which costs less than the filters do.
        threads = f.minimum(call.thread_count(), tasks)
        runs = f.minimum(ceil_div(tasks, panels), f.minimum(threads, weights.tiles))
        matrix_number = matrix.data.load(i32).to(i64)
        job = Job(images, weights, matrix_number, across, per_example, panels, runs)
        parallel_for(call, self.task, job, panels * runs, tasks > 1)

    def task(self, job: Job, task: Value) -> None:
        f, images, height = task.f, job.images, self.product.block_rows
        number, run, patches = task // job.runs, task % job.runs, images.examples * job.per_example
        first, end = (
            f.minimum(ceil_div(patches, height) * i // job.panels * height, patches)
            for i in (number, number + 1)
        )
        sizes = PANEL_BYTES, TERMS * CHUNK_BYTES, MOST_PATCHES * TERMS * SUMS_BYTES
        panel = Panel(first, end - first, *(f.allocate(i8, size) for size in sizes))
        self._transform_patches(job, panel)
        with f.loop(*(job.weights.tiles * i // job.runs for i in (run, run + 1))) as tile:
            f.fill(panel.sums, f.value(0, i32), panel.size * (TERMS * SUMS_BYTES))
            with f.loop(0, images.channels, CHUNK) as start:
                channels = start, f.minimum(start + CHUNK, images.channels)
                self._transform_filters(job, panel, tile, *channels)
                with f.loop(0, TERMS) as term:
                    block = partial(self._multiply, job, panel, term, *channels)
                    f.over_blocks(f.value(0), panel.size, height, block)
            self._transform_sums(job, panel, tile)
            finish, left = partial(self._finish, job, panel, tile * TILE), tile * TILE
            mask = f.first_lanes(images.out.columns - left, LANES)
            f.either(left + TILE <= images.out.columns, finish, partial(finish, mask))

    def _transform_patches(self, job: Job, panel: Panel) -> None:
        f, images, channels = panel.first.f, job.images, job.images.channels
        outside = f.allocate(i8, MOST_CHANNELS)  # The pixel that padding stands for.
        with f.loop(0, panel.size) as patch:
            example = (panel.first + patch) // job.per_example
            (top, left), zero = job.corner(panel.first + patch), images.zero(example)
            top, left = top - images.window.top, left - images.window.left
            f.fill(outside, zero, channels)
            pixels = [
                [images.pixel(example, top + y, left + x, outside, 1) for x in range(PATCH_SIDE)]
                for y in range(PATCH_SIDE)
            ]
            with f.loop(0, channels, LANES) as channel:

                def levels(pixel: Value) -> Value:
                    codes = self.product.records.dot.arrange((pixel + channel).load(BYTES))
                    return codes.to(i16, signed=False) - zero.to(i16)

                terms = _transform(OF_PATCH, [[*map(levels, line)] for line in pixels])
                for term, values in enumerate(terms):
                    at = (term * panel.size + patch) * channels + channel
                    (panel.patches + at * 2).store(values)

    def _transform_filters(
        self, job: Job, panel: Panel, tile: Value, start: Value, stop: Value
    ) -> None:
        f, w, dot = tile.f, job.weights, self.product.records.dot
        codes = w.codes + (job.matrix * w.tiles + tile) * w.lines * LINE_BYTES
        for pair in range(QUAD // 2):  # One at a time, since its nine taps fill the registers.
            with (
                f.loop(start, stop, QUAD) as channel,
                f.loop(0, LINE_BYTES, dot.lanes * QUAD) as part,
            ):
                levels = []
                for tap in range(SIDE**2):
                    line = codes + ((tap * job.images.channels + channel) * TILE + part)
                    if pair == 0:
                        (line + CHUNK * TILE).prefetch(2)
                    words = dot.weights(line.load(vector(i32, dot.lanes)))[pair]
                    levels.append(words.view(i16) - 128)
                out = panel.filters + ((channel - start + 2 * pair) * (TILE * 2) + part)
                for term, values in enumerate(_transform(OF_FILTER, _square(levels, SIDE))):
                    (out + term * CHUNK_BYTES).store(values)

    def _multiply(
        self, job: Job, panel: Panel, term: Value, start: Value, stop: Value, top: Value, count: int
    ) -> None:
        """Adds a chunk's products to one term's sums, for `count` patches from `top`."""
        f, dot, channels = term.f, self.product.records.dot, job.images.channels
        ints, parts = vector(i32, dot.lanes), range(0, SUMS_BYTES, dot.lanes * 4)
        filters, rows = panel.filters + term * CHUNK_BYTES, [top + i for i in range(count)]
        inputs = [panel.patches + ((term * panel.size + r) * channels + start) * 2 for r in rows]
        places = [[panel.sums + ((r * TERMS + term) * SUMS_BYTES + p) for p in parts] for r in rows]
        sums = [[Variable(place.load(ints)) for place in row] for row in places]
        with f.loop(0, stop - start, LANES) as first:
            for channel in (first + i for i in range(0, LANES, 2)):
                weights = [(filters + (channel * (TILE * 2) + part)).load(ints) for part in parts]
                for row, cells in zip(inputs, sums):
                    pair = (row + channel * 2).load(i32).splat(dot.lanes)
                    for cell, operand in zip(cells, weights):
                        cell.value = dot.add(cell.value, operand, pair)
        for row_places, cells in zip(places, sums):
            for place, cell in zip(row_places, cells):
                place.store(cell.value)

    def _transform_sums(self, job: Job, panel: Panel, tile: Value) -> None:
        """Puts each patch's nine outputs, as floats, in the place of its first nine terms."""
        f, w, lanes = tile.f, job.weights, self.product.records.dot.lanes
        with f.loop(0, panel.size) as patch, f.loop(0, TILE, lanes) as column:
            at = (job.matrix * w.tiles + tile) * TILE + column
            scale = load_floats(w.scales, at, self.product.scale_dtype, lanes)
            own = panel.sums + (patch * (TERMS * SUMS_BYTES) + column * 4)
            sums = [(own + term * SUMS_BYTES).load(vector(i32, lanes)) for term in range(TERMS)]
            for i, total in enumerate(_transform(OF_SUMS, _square(sums, PATCH_SIDE))):
                exact = f.emit("ashr", *f.unify(total * NINTH, 2))
                (own + i * SUMS_BYTES).store(exact.to(f32) * scale)

    def _finish(self, job: Job, panel: Panel, column: Value, mask: Value | None = None) -> None:
        f, images, end = column.f, job.images, panel.first + panel.size
        with f.loop(panel.first // job.per_example, ceil_div(end, job.per_example)) as example:
            row, step = self.epilogue.row(images.out, example), images.scale(example)
            finish = self.epilogue.finisher(images.out, row, column, mask, step)
            start, stop = (job.per_example * i for i in (example, example + 1))
            with f.loop(f.maximum(start, panel.first), f.minimum(stop, end)) as patch:
                top, left = job.corner(patch)
                own = panel.sums + (patch - panel.first) * (TERMS * SUMS_BYTES)
                with (
                    f.loop(0, f.minimum(images.out_height - top, SIDE)) as y,
                    f.loop(0, f.minimum(images.out_width - left, SIDE)) as x,
                ):
                    pixel = (example * images.out_height + top + y) * images.out_width + left + x
                    outputs = (own + (y * SIDE + x) * SUMS_BYTES).load(FLOATS)
                    finish(outputs, pixel * images.out.columns + column)


def _square(values: Sequence[Value], side: int) -> list[Sequence[Value]]:
    return [values[i : i + side] for i in range(0, side * side, side)]


def _transform(matrix: Sequence[Sequence[int]], square: list[Sequence[Value]]) -> Iterator[Value]:
    """`matrix @ square @ matrix.T`. Each value is made when it is taken, to spare registers."""

    def dot(row: Sequence[int], values: Sequence[Value]) -> Value:
        # Rows for 1 and -1 differ only in their odd places, so they share the sum of the others.
        places = sorted(range(len(row)), key=lambda i: i % 2)
        return reduce(operator.add, (values[i] * row[i] for i in places if row[i]))

    for left in matrix:
        line = [dot(left, column) for column in zip(*square)]
        yield from (dot(right, line) for right in matrix)
