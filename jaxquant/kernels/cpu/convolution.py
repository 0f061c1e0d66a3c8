"""Convolutions, on the matmul's inner loop. Each task unfolds a few windows onto its own stack."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from jax import Array

from jaxquant.kernels.cpu.functions import FLOATS, LANES
from jaxquant.kernels.cpu.images import ImageKernel, Images
from jaxquant.kernels.cpu.panel import PANEL_BYTES, Columns, IntegerProduct, Totals
from jaxquant.kernels.decoding import Tiles, whole_tiles
from jaxquant.kernels.operands import After, Operands, Settings
from jaxquant.native.codegen import Value, Variable, ceil_div, f32, i8, i32, i64
from jaxquant.native.ffi import Call
from jaxquant.native.threads import parallel_for, task_count

MOST_ROWS = 128
# A window's elements, before they are rounded.
WINDOW_BYTES = 64 * 1024
# Byte codes are centred on this rather than on their zero point, so that they fit.
BYTE_CENTRE = 128


class Job(NamedTuple):
    """A row is an output pixel. Rows are cut into `panels`, and a part's columns into `runs`."""

    images: Images
    weights: Tiles
    matrix: Value
    rows: Value
    depth: Value
    panels: Value
    runs: Value


@dataclass(frozen=True)
class Convolution(ImageKernel):
    product: IntegerProduct

    def __call__(self, operands: Operands, after: After, settings: Settings) -> list[Array]:
        assert operands.weights
        return self.launch(
            operands, after, settings, operands.matrix, whole_tiles(operands.weights)
        )

    @staticmethod
    def fits(product: IntegerProduct, depth: int, is_coded: bool) -> bool:
        has_room = 2 * product.block_bytes(depth) <= PANEL_BYTES
        return has_room and (depth + 64) * (1 if is_coded else 4) <= WINDOW_BYTES

    @property
    def is_offset(self) -> bool:
        """If so, a row of ones gives the columns' sums, which make up for the zero point."""
        return self.is_coded and self.product.records.dot.code_bytes == 1

    def write_body(self, call: Call) -> None:
        f, product, images, (matrix,) = call.f, self.product, self.read(call), call.arguments(1)
        weights, window = Tiles.read(call, not product.symmetric), images.window
        rows = images.examples * images.out_height * images.out_width
        depth = window.taps_y * window.taps_x * images.channels // window.parts
        blocks = ceil_div(rows, product.block_rows)
        room = PANEL_BYTES // product.block_bytes(depth) - int(self.is_offset)
        panels = ceil_div(blocks, f.minimum(room, MOST_ROWS // product.block_rows))
        # Threads take rows where each gets several blocks, since columns unfold them all again.
        tasks = task_count(call, rows * depth * images.out.columns)
        threads = f.minimum(call.thread_count(), tasks)
        panels = f.maximum(panels, f.minimum(ceil_div(panels, threads) * threads, blocks // 2))
        runs = ceil_div(threads, panels * window.parts)
        job = Job(images, weights, matrix.data.load(i32).to(i64), rows, depth, panels, runs)
        parallel_for(call, self.task, job, panels * window.parts * runs, tasks > 1)

    def task(self, job: Job, task: Value) -> None:
        f, product, parts = task.f, self.product, job.images.window.parts
        height, width = product.block_rows, product.step_columns
        number, part, run = task // job.runs // parts, task // job.runs % parts, task % job.runs
        blocks = ceil_div(job.rows, height)
        first, end = (blocks * i // job.panels * height for i in (number, number + 1))
        count = f.minimum(end, job.rows) - first
        panel, sums = f.allocate(i8, PANEL_BYTES), f.allocate(f32, (MOST_ROWS + 1) * width)
        ones = product.record(panel, job.depth, end - first)
        self._unfold(job, panel, first, count, part, ones)

        def keep(row: Value, totals: Totals) -> None:
            for i, vectors in enumerate(totals):
                for j, total in enumerate(vectors):
                    (sums + ((row + i) * width + j * product.records.dot.lanes) * 4).store(total)

        # A part's columns need not fill the steps that they lie in.
        left, right = (job.images.out.columns // parts * i for i in (part, part + 1))
        steps = ceil_div(right, width) - left // width
        with f.loop(steps * run // job.runs, steps * (run + 1) // job.runs) as turn:
            step = Columns(job.weights, job.depth, job.matrix, (left // width + turn) * width)
            product.sweep(panel, f.value(0), count, step, keep)
            if self.is_offset:
                keep(f.value(MOST_ROWS), product.multiply(ones, 1, step))
            with f.loop(0, width, LANES) as offset:
                column = step.column + offset
                past_left = f.first_lanes(left - column, LANES) ^ 1
                mask = f.first_lanes(right - column, LANES) & past_left
                finish = partial(self._finish, job.images, sums + offset * 4, first, count, column)
                with f.when((column < right) & (column + LANES > left)):
                    is_whole = (column >= left) & (column + LANES <= right)
                    f.either(is_whole, partial(finish, None), partial(finish, mask))

    def _finish(
        self,
        images: Images,
        sums: Value,
        first: Value,
        count: Value,
        column: Value,
        mask: Value | None,
    ) -> None:
        f, out, pixels = first.f, images.out, images.out_height * images.out_width
        stride = self.product.step_columns * 4
        with f.loop(first // pixels, ceil_div(first + count, pixels)) as example:
            terms = self.epilogue.row(out, example)
            finish = self.epilogue.finisher(out, terms, column, mask, images.scale(example))
            start = f.maximum(example * pixels, first)
            if self.is_offset:
                column_sums = (sums + MOST_ROWS * stride).load(FLOATS)
                offset = column_sums * (BYTE_CENTRE - images.zero(example)).to(f32)
            with f.loop(start, f.minimum((example + 1) * pixels, first + count)) as row:
                y = (sums + (row - first) * stride).load(FLOATS)
                finish(y + offset if self.is_offset else y, row * out.columns + column)

    def _unfold(
        self, job: Job, panel: Value, first: Value, count: Value, part: Value, ones: Value
    ) -> None:
        """Rounds the windows of `count` output pixels into the panel."""
        f, product, images, window = first.f, self.product, job.images, job.images.window
        elements, stride = f.allocate(i8, WINDOW_BYTES), product.span_bytes
        tap_bytes = images.channels // window.parts * self.item_bytes
        is_dense = window.parts.equals(1) & window.step_x.equals(1)
        line, out_x = first // images.out_width, Variable(first % images.out_width)
        example, out_y = Variable(line // images.out_height), Variable(line % images.out_height)
        with f.loop(0, count) as row:
            zero, left = images.zero(example.value), out_x.value * window.stride_x - window.left
            # Where a row of the window lies whole in the image, it is one copy.
            is_whole = is_dense & (left >= 0) & (left + window.taps_x <= images.width)
            run = f.select(is_whole, window.taps_x, 1)
            with f.loop(0, window.taps_y) as tap_y, f.loop(0, window.taps_x, run) as tap_x:
                y = out_y.value * window.stride_y - window.top + tap_y * window.step_y
                x = left + tap_x * window.step_x
                pixel = (example.value * images.height + y) * images.width + x
                source = images.x + (pixel * images.channels * self.item_bytes + part * tap_bytes)
                target = elements + (tap_y * window.taps_x + tap_x) * tap_bytes
                f.either(
                    (y >= 0) & (y < images.height) & (x >= 0) & (x < images.width),
                    partial(f.copy, target, source, run * tap_bytes),
                    partial(f.fill, target, zero, run * tap_bytes),
                )
            record = product.record(panel, job.depth, row)
            if self.is_coded:
                centre = f.value(BYTE_CENTRE, i32) if self.is_offset else zero
                product.records.write_codes(elements, centre, job.depth, record, stride)
            else:
                product.records.write_row(elements, job.depth, record, stride)
            out_x.value += 1
            with f.when(out_x.value.equals(images.out_width)):
                out_x.value, out_y.value = f.value(0), out_y.value + 1
                with f.when(out_y.value.equals(images.out_height)):
                    out_y.value, example.value = f.value(0), example.value + 1
        if self.is_offset:
            f.fill(elements, f.value(BYTE_CENTRE + 1, i32), job.depth)
            centre = f.value(BYTE_CENTRE, i32)
            product.records.write_codes(elements, centre, job.depth, ones, stride)
