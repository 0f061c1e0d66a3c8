"""Convolutions, on the matmul's inner loop. Each task unfolds a few windows onto its own stack."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxquant.arrays.decoding import read_weights
from jaxquant.kernels.cpu.epilogue import FLOATS, LANES, LayerKernel
from jaxquant.kernels.cpu.product import PANEL_BYTES, Product, Totals
from jaxquant.native.codegen import Value, Variable, ceil_div, f32, i8, i32, i64
from jaxquant.native.ffi import Call
from jaxquant.native.threads import parallel_for, task_count

MOST_ROWS = 128
# A window's elements, before they are rounded.
WINDOW_BYTES = 64 * 1024
# Byte codes are centred on this rather than on their zero point, so that they fit.
BYTE_CENTRE = 128


@dataclass(frozen=True)
class Convolution(LayerKernel):
    product: Product

    def __call__(self, operands: Any, window: Any, results: Any) -> Any:
        if (unit := operands.weights.unit) is not None:
            operands = operands._replace(
                affine=operands.affine.at[0].multiply(unit[operands.index, 0, 0])
            )
        return self.launch(
            operands, window, results, operands.index, *operands.weights.whole_tiles()
        )

    def fits(self, depth: int) -> bool:
        has_room = 2 * self.product.block_bytes(depth) <= PANEL_BYTES
        return has_room and (depth + 64) * self.item_bytes <= WINDOW_BYTES

    @property
    def is_offset(self) -> bool:
        """If so, a row of ones gives the columns' sums, which make up for the zero point."""
        return self.ends.is_coded and self.product.records.dot.code_bytes == 1

    def write_body(self, call: Call) -> None:
        f, product = call.f, self.product
        p, (index, *weights) = self.read_operands(call, 1 + product.operand_count)
        read_weights(p, weights)
        p.matrix, p.rows = index.data.load(i32).to(i64), p.examples * p.out_height * p.out_width
        p.depth = p.taps_y * p.taps_x * p.channels // p.parts
        p.blocks = ceil_div(p.rows, product.block_rows)
        room = PANEL_BYTES // product.block_bytes(p.depth) - int(self.is_offset)
        panels = ceil_div(p.blocks, f.minimum(room, MOST_ROWS // product.block_rows))
        # Threads take rows where each gets several blocks, since columns unfold them all again.
        tasks = task_count(call, p.rows * p.depth * p.columns)
        threads = f.minimum(call.thread_count(), tasks)
        even = f.minimum(ceil_div(panels, threads) * threads, p.blocks // 2)
        p.panels = f.maximum(panels, even)
        p.runs = ceil_div(threads, p.panels * p.parts)
        parallel_for(call, self.task, p, p.panels * p.parts * p.runs, tasks > 1)

    def task(self, p: Any, task: Value) -> None:
        f, product, step = p.f, self.product, self.product.step_columns
        number, part, run = task // p.runs // p.parts, task // p.runs % p.parts, task % p.runs
        first, end = (p.blocks * i // p.panels * product.block_rows for i in (number, number + 1))
        count = f.minimum(end, p.rows) - first
        panel, sums = f.allocate(i8, PANEL_BYTES), f.allocate(f32, (MOST_ROWS + 1) * step)
        ones = product.record(p, panel, end - first)
        self._unfold(p, panel, first, count, part, ones)

        def keep(row: Value, totals: Totals) -> None:
            for i, vectors in enumerate(totals):
                for j, total in enumerate(vectors):
                    (sums + ((row + i) * step + j * product.records.dot.lanes) * 4).store(total)

        # A part's columns need not fill the steps that they lie in.
        left, right = (p.columns // p.parts * i for i in (part, part + 1))
        steps = ceil_div(right, step) - left // step
        with f.loop(steps * run // p.runs, steps * (run + 1) // p.runs) as turn:
            at = p.matrix, (left // step + turn) * step
            product.sweep(p, panel, (f.value(0), count), at, keep)
            if self.is_offset:
                keep(f.value(MOST_ROWS), product.multiply(p, ones, 1, at))
            with f.loop(0, step, LANES) as offset:
                column = at[1] + offset
                mask = f.first_lanes(right - column, LANES) & (
                    f.first_lanes(left - column, LANES) ^ 1
                )
                finish = partial(self._finish_rows, p, sums + offset * 4, first, count, column)
                with f.when((column < right) & (column + LANES > left)):
                    is_whole = (column >= left) & (column + LANES <= right)
                    f.either(is_whole, partial(finish, None), partial(finish, mask))

    def _finish_rows(
        self, p: Any, sums: Value, first: Value, count: Value, column: Value, mask: Value | None
    ) -> None:
        f, pixels, stride = p.f, p.out_height * p.out_width, self.product.step_columns * 4
        with f.loop(first // pixels, ceil_div(first + count, pixels)) as example:
            terms = self.example_terms(p, example)
            finish = self.finisher(p, terms, column, mask)
            start, stop = (
                f.maximum(example * pixels, first),
                f.minimum((example + 1) * pixels, first + count),
            )
            if self.is_offset:
                offset = (sums + MOST_ROWS * stride).load(FLOATS) * (BYTE_CENTRE - terms["x_zero"])
            with f.loop(start, stop) as row:
                y = (sums + (row - first) * stride).load(FLOATS)
                finish(y + offset if self.is_offset else y, row * p.columns + column)

    def _unfold(
        self, p: Any, panel: Value, first: Value, count: Value, part: Value, ones: Value
    ) -> None:
        """Rounds the windows of `count` output pixels into the panel."""
        f, product, item = p.f, self.product, self.item_bytes
        window, stride = f.allocate(i8, WINDOW_BYTES), product.span_bytes
        tap_bytes = p.channels // p.parts * item
        is_dense = p.parts.equals(1) & p.step_x.equals(1)
        out_x, out_y = Variable(first % p.out_width), Variable(first // p.out_width % p.out_height)
        example = Variable(first // (p.out_width * p.out_height))
        with f.loop(0, count) as row:
            zero = f.value(0, i32)
            if self.ends.is_coded:
                zero = f.emit("fptosi", (p.x_grids + example.value * 8 + 4).load(f32), i32)
            left = out_x.value * p.stride_x - p.left
            # Where a row of the window lies whole in the image, it is one copy.
            run = f.select(is_dense & (left >= 0) & (left + p.taps_x <= p.width), p.taps_x, 1)
            with f.loop(0, p.taps_y) as tap_y, f.loop(0, p.taps_x, run) as tap_x:
                y = out_y.value * p.stride_y - p.top + tap_y * p.step_y
                x = left + tap_x * p.step_x
                pixel = (example.value * p.height + y) * p.width + x
                source = p.x + (pixel * p.channels * item + part * tap_bytes)
                target = window + (tap_y * p.taps_x + tap_x) * tap_bytes
                f.either(
                    (y >= 0) & (y < p.height) & (x >= 0) & (x < p.width),
                    partial(f.copy, target, source, run * tap_bytes),
                    partial(f.fill, target, zero, run * tap_bytes),
                )
            record = product.record(p, panel, row)
            if self.ends.is_coded:
                centre = f.value(BYTE_CENTRE, i32) if self.is_offset else zero
                product.records.write_codes(window, centre, p.depth, record, stride)
            else:
                product.records.write_row(window, p.depth, record, stride, window)
            out_x.value += 1
            with f.when(out_x.value.equals(p.out_width)):
                out_x.value, out_y.value = f.value(0), out_y.value + 1
                with f.when(out_y.value.equals(p.out_height)):
                    out_y.value, example.value = f.value(0), example.value + 1
        if self.is_offset:
            f.fill(window, f.value(BYTE_CENTRE + 1, i32), p.depth)
            product.records.write_codes(window, f.value(BYTE_CENTRE, i32), p.depth, ones, stride)
