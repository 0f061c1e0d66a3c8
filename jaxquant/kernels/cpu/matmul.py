"""The tuned matmul: rounds activations, then shares panels of rows and runs of columns out.

One call multiplies its inputs by one matrix or by several siblings. A task takes the same share of
each, so it has made a gate's columns by the time that it needs them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.kernels.cpu.before import LONGEST_ROW, Addresses, Prologue
from jaxquant.kernels.cpu.matmul_ending import Ending, Job
from jaxquant.kernels.cpu.panel import PANEL_BYTES, IntegerProduct
from jaxquant.kernels.cpu.sweep import Sweep
from jaxquant.kernels.operands import Operands, Settings, as_floats
from jaxquant.kernels.siblings import with_gate
from jaxquant.native.codegen import Value, ceil_div, f32
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for, task_count

# Rounding fewer values is not worth a task.
ROUNDING_TASK = 2**13


class Part(NamedTuple):
    """What comes before and after one matrix. Each has its own basis, so each rounds for itself."""

    ending: Ending
    prologue: Prologue
    gate: int | None


class Rounding(NamedTuple):
    """Where each batch's rounded rows go, and what happens to them on the way."""

    before: Addresses
    scratch: Value
    batch_bytes: Value
    all_rows: Value

    def grid(self, batch: Value) -> list[Value]:
        return [(part + batch * 4).load(f32) for part in self.before.grid or ()]


Jobs = list[tuple[Job, Rounding]]


@dataclass(frozen=True)
class Matmul(Kernel):
    """If the codes are offset, one more block of rounded rows holds a row of zeros."""

    parts: tuple[Part, ...]
    product: IntegerProduct

    def __call__(self, operands: Sequence[Operands], settings: Sequence[Settings]) -> list[Array]:
        x, each = as_floats(operands[0].x), [*zip(self.parts, operands, settings)]
        batch, rows, depth = x.shape
        blocks = ceil_div(rows, self.product.block_rows) + self.product.records.is_offset
        shape = len(each), batch, blocks * self.product.block_bytes(depth)
        types = [part.ending.types(own, how) for part, own, how in each]
        arrays = [(part.ending.arrays(own, how), own.before) for part, own, how in each]
        all_types = [jax.ShapeDtypeStruct(shape, jnp.uint8), *jax.tree.leaves(types)]
        results, wanted = iter(self.call(all_types, x, arrays)[1:]), []
        for (part, _, how), own in zip(each, types):
            wanted += part.ending.wanted([*islice(results, len(own))], how)
        return wanted

    def link(self) -> None:
        super().link()
        Sweep(self.product).load()

    def write_body(self, call: Call) -> None:
        f, product, (x,), (scratch,) = call.f, self.product, call.arguments(1), call.results(1)
        (batches, rows, depth), (*_, batch_bytes) = x.shape(3), scratch.shape(3)
        jobs: Jobs = []
        for number, part in enumerate(self.parts):
            job = part.ending.read(call, x, not product.symmetric)
            after = with_gate(job.out.after, part.gate, [earlier.out.floats for earlier, _ in jobs])
            rounded = scratch.data + number * batches * batch_bytes
            rounding = Rounding(
                call.addresses(part.prologue.tree), rounded, batch_bytes, batches * rows
            )
            jobs.append((job._replace(out=job.out._replace(after=after)), rounding))
        columns = sum((job.out.columns for job, _ in jobs), f.value(0))
        panels = f.minimum(ceil_div(batch_bytes, PANEL_BYTES), ceil_div(rows, product.block_rows))
        tasks = task_count(call, batches * rows * depth * columns)
        runs = f.minimum(ceil_div(tasks, batches * panels), ceil_div(columns, product.step_columns))
        jobs = [(job._replace(panels=panels, runs=runs), rounding) for job, rounding in jobs]

        for job, rounding in jobs if product.records.is_offset else ():
            with f.loop(0, batches) as batch:
                out, grid = self._zero_row(job, rounding, batch), rounding.grid(batch)
                product.records.write_zero_row(depth, out, product.span_bytes, grid)
        count = ceil_div(batches * rows, ceil_div(ROUNDING_TASK, depth))
        parallel_for(call, self.round_task, jobs, count, tasks > 1)
        parallel_for(call, self.multiply_task, jobs, batches * panels * runs, tasks > 1)

    def round_task(self, jobs: Jobs, task: Value) -> None:
        f, product, (job, rounding) = task.f, self.product, jobs[0]
        count, prepared = ceil_div(ROUNDING_TASK, job.depth), f.allocate(f32, LONGEST_ROW)
        with f.loop(task * count, f.minimum((task + 1) * count, rounding.all_rows)) as row:
            batch, x = row // job.out.rows, job.x + row * job.depth * 4
            for part, (job, rounding) in zip(self.parts, jobs):
                matrix = job.matrix_of(batch)
                own = part.prologue.prepared(rounding.before, x, job.depth, batch, matrix, prepared)
                panel = rounding.scratch + batch * rounding.batch_bytes
                out = product.record(panel, job.depth, row % job.out.rows)
                product.records.write_row(
                    own, job.depth, out, product.span_bytes, rounding.grid(batch)
                )

    def multiply_task(self, jobs: Jobs, task: Value) -> None:
        for part, (job, rounding) in zip(self.parts, jobs):
            self._multiply(part.ending, job, rounding, task)

    def _multiply(self, ending: Ending, job: Job, rounding: Rounding, task: Value) -> None:
        f, product = task.f, self.product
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
        ending.finish(out, above + first, above + end, left, right)

    def _zero_row(self, job: Job, rounding: Rounding, batch: Value) -> Value:
        end = rounding.scratch + (batch + 1) * rounding.batch_bytes
        return end + (0 - self.product.block_bytes(job.depth))
