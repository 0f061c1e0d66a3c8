"""The tuned matmul: rounds activations, then shares panels of rows and runs of columns out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.kernels.cpu.after import Epilogue, Outputs, cast, with_unit
from jaxquant.kernels.cpu.before import Addresses, Prologue
from jaxquant.kernels.cpu.functions import FLOATS, LANES
from jaxquant.kernels.cpu.panel import PANEL_BYTES, IntegerProduct
from jaxquant.kernels.cpu.sweep import Sweep
from jaxquant.kernels.decoding import Tiles, whole_tiles
from jaxquant.kernels.operands import Operands, Settings, as_floats, has_after
from jaxquant.native.codegen import Value, ceil_div, f32, i32, i64
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for, task_count

# Rounding fewer values is not worth a task.
ROUNDING_TASK = 2**13


class Job(NamedTuple):
    """Each batch's rows are cut into `panels`, and its columns into `runs`."""

    x: Value
    matrix: Value
    weights: Tiles
    out: Outputs
    depth: Value
    panels: Value
    runs: Value

    def matrix_of(self, batch: Value) -> Value:
        return (self.matrix + batch * 4).load(i32).to(i64)

    def part(self, task: Value) -> tuple[Value, Value, Value]:
        """A task's batch, panel and run."""
        return task // self.runs // self.panels, task // self.runs % self.panels, task % self.runs


class Rounding(NamedTuple):
    """Where each batch's rounded rows go, and what happens to them on the way."""

    before: Addresses
    scratch: Value
    batch_bytes: Value
    all_rows: Value

    def grid(self, batch: Value) -> list[Value]:
        return [(part + batch * 4).load(f32) for part in self.before.grid or ()]


@dataclass(frozen=True)
class MatmulKernel(Kernel):
    """Its sums go to the floats of the result, where the epilogue then finds them in the cache."""

    epilogue: Epilogue
    has_after: bool

    @staticmethod
    def ending(operands: Operands, settings: Settings) -> tuple[Epilogue, bool]:
        after = with_unit(operands)
        epilogue = replace(Epilogue.of(after, settings), as_float=True)
        return epilogue, has_after(operands._replace(after=after), settings)

    def launch(
        self, operands: Operands, settings: Settings, *more: Any, scratch: Sequence[Any] = ()
    ) -> list[Array]:
        assert operands.weights
        inputs = as_floats(operands.x), operands.matrix, whole_tiles(operands.weights)
        after = Epilogue.arrays(with_unit(operands), settings)
        types = self.epilogue.results(operands, settings)
        results = self.call([*types, *scratch], inputs, after, more)
        return cast(results[settings.dtype is None : len(types)], settings)

    def read(self, call: Call, has_zero_points: bool) -> tuple[Job, Value]:
        """A job that is not yet cut up, and the number of batches."""
        (x, matrix), weights = call.arguments(2), Tiles.read(call, has_zero_points)
        (out, _), (batches, _, depth), one = (
            self.epilogue.read(call, 3),
            x.shape(3),
            call.f.value(1),
        )
        return Job(x.data, matrix.data, weights, out, depth, one, one), batches

    def finish(self, out: Outputs, first: Value, end: Value, left: Value, right: Value) -> None:
        """Runs the epilogue on a block of the sums. Rows are numbered through all batches."""
        if not self.has_after:
            return
        with first.f.loop(first, end) as number:
            row = self.epilogue.row(out, number)

            def some(column: Value, mask: Value | None) -> None:
                at = number * out.columns + column
                sums = (out.floats + at * 4).load(FLOATS, mask)
                self.epilogue.finisher(out, row, column, mask)(sums, at)

            first.f.over_lanes(left, first.f.minimum(right, out.columns), LANES, some)


@dataclass(frozen=True)
class Matmul(MatmulKernel):
    """If the codes are offset, one more block of rounded rows holds a row of zeros."""

    prologue: Prologue
    product: IntegerProduct

    def __call__(self, operands: Operands, settings: Settings) -> list[Array]:
        batch, rows, depth = operands.x.shape
        blocks = ceil_div(rows, self.product.block_rows) + self.product.records.is_offset
        scratch = jax.ShapeDtypeStruct((batch, blocks * self.product.block_bytes(depth)), jnp.uint8)
        return self.launch(operands, settings, operands.before, scratch=[scratch])

    def link(self) -> None:
        super().link()
        Sweep(self.product).load()

    def write_body(self, call: Call) -> None:
        f, product = call.f, self.product
        (job, batches), (scratch,) = self.read(call, not product.symmetric), call.results(1)
        rows, columns, (_, batch_bytes) = job.out.rows, job.out.columns, scratch.shape(2)
        before = call.addresses(self.prologue.tree)
        rounding = Rounding(before, scratch.data, batch_bytes, batches * rows)
        panels = f.minimum(ceil_div(batch_bytes, PANEL_BYTES), ceil_div(rows, product.block_rows))
        tasks = task_count(call, batches * rows * job.depth * columns)
        runs = f.minimum(ceil_div(tasks, batches * panels), ceil_div(columns, product.step_columns))
        both = job._replace(panels=panels, runs=runs), rounding

        if product.records.is_offset:
            with f.loop(0, batches) as batch:
                out, grid = self._zero_row(job, rounding, batch), rounding.grid(batch)
                product.records.write_zero_row(job.depth, out, product.span_bytes, grid)
        count = ceil_div(rounding.all_rows, ceil_div(ROUNDING_TASK, job.depth))
        parallel_for(call, self.round_task, both, count, tasks > 1)
        parallel_for(call, self.multiply_task, both, batches * panels * runs, tasks > 1)

    def round_task(self, both: tuple[Job, Rounding], task: Value) -> None:
        f, product, (job, rounding) = task.f, self.product, both
        count = ceil_div(ROUNDING_TASK, job.depth)
        with f.loop(task * count, f.minimum((task + 1) * count, rounding.all_rows)) as row:
            batch, x = row // job.out.rows, job.x + row * job.depth * 4
            x = self.prologue.prepared(rounding.before, x, job.depth, batch, job.matrix_of(batch))
            panel = rounding.scratch + batch * rounding.batch_bytes
            out = product.record(panel, job.depth, row % job.out.rows)
            product.records.write_row(x, job.depth, out, product.span_bytes, rounding.grid(batch))

    def multiply_task(self, both: tuple[Job, Rounding], task: Value) -> None:
        f, product, (job, rounding) = task.f, self.product, both
        (batch, panel, run), out = job.part(task), job.out
        height, width = product.block_rows, product.step_columns
        first, end = (
            ceil_div(out.rows, height) * i // job.panels * height for i in (panel, panel + 1)
        )
        left, right = (ceil_div(out.columns, width) * i // job.runs * width for i in (run, run + 1))
        end, above = f.minimum(end, out.rows), batch * out.rows
        rows = rounding.scratch + batch * rounding.batch_bytes
        arrays = rows, self._zero_row(job, rounding, batch), out.floats + above * out.columns * 4
        block = (first, end), (left, f.minimum(right, out.columns))
        Sweep(product).call(
            job.weights, job.matrix_of(batch), job.depth, *arrays, out.columns, *block
        )
        self.finish(out, above + first, above + end, left, right)

    def _zero_row(self, job: Job, rounding: Rounding, batch: Value) -> Value:
        end = rounding.scratch + (batch + 1) * rounding.batch_bytes
        return end + (0 - self.product.block_bytes(job.depth))
