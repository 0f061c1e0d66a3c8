"""Convolutions, on the matmul's inner loop. Each task unfolds a few windows onto its own stack."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from jaxquant.kernels.cpu.activations import FLOATS, LANES
from jaxquant.kernels.cpu.images import ImageKernel, Images
from jaxquant.kernels.cpu.panel import PANEL_BYTES, IntegerProduct
from jaxquant.kernels.cpu.sweep import Sweep
from jaxquant.kernels.cpu.unfolding import BYTE_CENTRE, Unfolding
from jaxquant.kernels.decoding import Tiles
from jaxquant.native.codegen import Value, ceil_div, f32, i8, i32, i64
from jaxquant.native.ffi import Call
from jaxquant.native.threads import parallel_for, task_count

# A panel's sums for one strip of columns stay in the L1 cache.
MOST_ROWS = 128
# A row of a strip's codes fills a cache line.
STRIP = 64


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

    @staticmethod
    def fits(product: IntegerProduct, depth: int, is_coded: bool) -> bool:
        has_room = 2 * product.block_bytes(depth) <= PANEL_BYTES
        return has_room and Unfolding(product, is_coded).fits(depth)

    @property
    def unfolding(self) -> Unfolding:
        return Unfolding(self.product, self.is_coded)

    def link(self) -> None:
        super().link()
        Sweep(self.product).load()

    def write_body(self, call: Call) -> None:
        f, product, images, (matrix,) = call.f, self.product, self.read(call), call.arguments(1)
        weights, window = Tiles.read(call, not product.symmetric), images.window
        rows, columns = images.examples * images.out_height * images.out_width, images.out.columns
        depth = window.taps_y * window.taps_x * images.channels // window.parts
        room = PANEL_BYTES // product.block_bytes(depth) * product.block_rows
        panels = ceil_div(rows, f.minimum(room, MOST_ROWS) - int(self.unfolding.is_offset))
        # Threads that share rows each unfold them, and those that share columns each read them.
        tasks = task_count(call, rows * depth * columns)
        threads = f.minimum(call.thread_count(), tasks)
        runs = f.select(
            rows < columns // window.parts, f.minimum(threads, ceil_div(columns, STRIP)), 1
        )
        sharing = ceil_div(threads, runs * window.parts)
        panels = f.minimum(ceil_div(panels, sharing) * sharing, rows)
        job = Job(images, weights, matrix.data.load(i32).to(i64), rows, depth, panels, runs)
        parallel_for(call, self.task, job, panels * window.parts * runs, tasks > 1)

    def task(self, job: Job, task: Value) -> None:
        f, parts, width = task.f, job.images.window.parts, self.product.step_columns
        number, part, run = task // job.runs // parts, task // job.runs % parts, task % job.runs
        first, end = (job.rows * i // job.panels for i in (number, number + 1))
        count = end - first
        panel, sums = f.allocate(i8, PANEL_BYTES), f.allocate(f32, MOST_ROWS * STRIP)
        self.unfolding.write(job.images, job.depth, part, first, count, panel)

        # A part's columns need not fill the strips that they lie in.
        left, right = (job.images.out.columns // parts * i for i in (part, part + 1))
        strips = ceil_div(right, STRIP) - left // STRIP
        with f.loop(strips * run // job.runs, strips * (run + 1) // job.runs) as turn:
            strip = (left // STRIP + turn) * STRIP
            start, stop = f.maximum(strip, left // width * width), f.minimum(strip + STRIP, right)
            rows, y = (0, count + int(self.unfolding.is_offset)), sums + strip * -4
            arrays, columns = (panel, panel, y), (start, stop)
            Sweep(self.product).call(
                job.weights, job.matrix, job.depth, *arrays, STRIP, rows, columns
            )
            finish = partial(self._finish, job.images, y, first, count)

            def by_vectors() -> None:
                with f.loop(start // LANES * LANES, stop, LANES) as column:
                    past_left = f.first_lanes(left - column, LANES) ^ 1
                    mask = f.first_lanes(right - column, LANES) & past_left
                    is_whole = (column >= left) & (column + LANES <= right)
                    f.either(is_whole, partial(finish, [column]), partial(finish, [column], mask))

            whole = partial(finish, [strip + lane for lane in range(0, STRIP, LANES)])
            f.either((strip >= left) & (strip + STRIP <= right), whole, by_vectors)

    def _finish(
        self,
        images: Images,
        sums: Value,
        first: Value,
        count: Value,
        columns: list[Value],
        mask: Value | None = None,
    ) -> None:
        """Runs the epilogue on the vectors that start at these `columns`, in all rows."""
        f, out, pixels = first.f, images.out, images.out_height * images.out_width

        def load(row: Value, column: Value) -> Value:
            return (sums + (row * STRIP + column) * 4).load(FLOATS)

        with f.loop(first // pixels, ceil_div(first + count, pixels)) as example:
            terms, step = self.epilogue.row(out, example), images.scale(example)
            centre = (BYTE_CENTRE - images.zero(example)).to(f32)
            offsets = [
                load(count, at) * centre if self.unfolding.is_offset else None for at in columns
            ]
            finishers = [
                self.epilogue.finisher(out, terms, at, mask, step, offset)
                for at, offset in zip(columns, offsets)
            ]
            with f.loop(
                f.maximum(example * pixels, first), f.minimum((example + 1) * pixels, first + count)
            ) as row:
                for column, finish in zip(columns, finishers):
                    finish(load(row - first, column), row * out.columns + column)
