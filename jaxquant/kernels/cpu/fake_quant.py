"""`fake_quant` and its gradient as single passes over memory. XLA takes up to ten times as long."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.native.codegen import Value, Variable, f32, i32, i64, vector
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for

LANES = 16
FLOATS = vector(f32, LANES)
# Shorter runs of one channel, or cycles of channels, would waste most of each vector.
SHORTEST_RUN = 256
SMALLEST_TASK, MOST_TASKS = 2**15, 32


def round_(x: Array, *grid: Array, divides: bool) -> list[Array]:
    table, run = _tabulate(x, grid)
    results = [jax.ShapeDtypeStruct((x.size,), x.dtype)]
    (y,) = _Round(run > 0, divides).call(results, table, x.ravel(), jnp.int32(run))
    return [y.reshape(x.shape)]


def route(x: Array, g: Array, lower: Array, upper: Array) -> list[Array]:
    table, run = _tabulate(x, (lower, upper))
    # Each task has its own sums, which should stay small beside `x`.
    tasks = min(max(x.size // max(SMALLEST_TASK, 32 * table.shape[1]), 1), MOST_TASKS)
    results = [jax.ShapeDtypeStruct(shape, x.dtype) for shape in (x.shape, (tasks, *table.shape))]
    dx, sums = _Route(run > 0).call(results, g, table, x.ravel(), jnp.int32(run))
    by_channel = sums.sum(0).reshape(2, -1, lower.size, 1 if run else _inner_size(x, lower))
    return [dx, *by_channel.sum((1, 3)).reshape(2, *lower.shape)]


def _inner_size(x: Array, values: Array) -> int:
    return x.size if values.size == 1 else math.prod(x.shape[x.ndim - values.ndim + 1 :])


def _tabulate(x: Array, parameters: Sequence[Array]) -> tuple[Array, int]:
    """A table `[parameter, column]` that the flat `x` cycles through, and the length of a run.

    With long runs of one channel, a column serves a whole run. Otherwise it serves one element,
    and the length is zero.
    """
    table, inner = jnp.stack([each.ravel() for each in parameters]), _inner_size(x, parameters[0])
    if inner >= SHORTEST_RUN:
        return table, min(inner, 2**30) if table.shape[1] == 1 else inner
    table = jnp.repeat(table, inner, axis=1)
    return jnp.tile(table, math.ceil(SHORTEST_RUN / table.shape[1])), 0


class Job(NamedTuple):
    """`period` is the length of a run, or of a cycle through the table's columns."""

    table: Value
    x: Value
    columns: Value
    size: Value
    period: Value
    tasks: Value
    # The result; and for the gradient, what comes in and each task's sums for the bounds.
    y: Value
    g: Value
    sums: Value


@dataclass(frozen=True)
class _Pass(Kernel):
    """Cuts the flat array into tasks, and those into segments within one run or cycle."""

    by_run: bool

    def write_segment(
        self, job: Job, task: Value, column: Value, start: Value, stop: Value
    ) -> None:
        raise NotImplementedError

    def write_pass(self, call: Call, tasks: Value, y: Value, g: Value, sums: Value) -> None:
        table, x, run = call.arguments(3)
        (_, columns), (size,) = table.shape(2), x.shape(1)
        period = run.data.load(i32).to(i64) if self.by_run else columns
        job = Job(table.data, x.data, columns, size, period, tasks, y, g, sums)
        parallel_for(call, self.task, job, tasks, tasks > 1)

    def task(self, job: Job, task: Value) -> None:
        start, end = Variable(job.size * task // job.tasks), job.size * (task + 1) // job.tasks
        with task.f.loop_while(lambda: start.value < end):
            run, within = start.value // job.period, start.value % job.period
            stop = task.f.minimum(start.value - within + job.period, end)
            self.write_segment(
                job, task, run % job.columns if self.by_run else within, start.value, stop
            )
            start.value = stop

    def read(
        self, job: Job, count: int, column: Value, offset: Value, mask: Value | None
    ) -> list[Value]:
        """The parameters of the elements from `offset` into a segment."""
        rows = [job.table + (row * job.columns + column) * 4 for row in range(count)]
        if self.by_run:
            return [row.load(f32).splat(LANES) for row in rows]
        return [(row + offset * 4).load(FLOATS, mask) for row in rows]


@dataclass(frozen=True)
class _Round(_Pass):
    divides: bool

    def write_body(self, call: Call) -> None:
        (y,) = call.results(1)
        tasks = call.f.minimum(y.shape(1)[0] // SMALLEST_TASK + 1, MOST_TASKS)
        self.write_pass(call, tasks, y.data, y.data, y.data)

    def write_segment(
        self, job: Job, task: Value, column: Value, start: Value, stop: Value
    ) -> None:
        f = task.f

        def write(at: Value, mask: Value | None) -> None:
            lower, upper, step, zero, scale = self.read(job, 5, column, at - start, mask)
            x = (job.x + at * 4).load(FLOATS, mask)
            shifted = f.minimum(upper, f.maximum(lower, x)) - lower
            steps = shifted / step if self.divides else shifted * step
            (job.y + at * 4).store(((steps - zero) + 0.5).apply("floor") * scale, mask)

        f.over_lanes(start, stop, LANES, write)


@dataclass(frozen=True)
class _Route(_Pass):
    def write_body(self, call: Call) -> None:
        (g,), (dx, sums) = call.arguments(1), call.results(2)
        self.write_pass(call, sums.shape(1)[0], dx.data, g.data, sums.data)

    def task(self, job: Job, task: Value) -> None:
        with task.f.loop(task * 2 * job.columns, (task + 1) * 2 * job.columns) as i:
            (job.sums + i * 4).store(task.f.value(0, f32))
        super().task(job, task)

    def write_segment(
        self, job: Job, task: Value, column: Value, start: Value, stop: Value
    ) -> None:
        f = task.f
        sums = [job.sums + ((task * 2 + side) * job.columns + column) * 4 for side in (0, 1)]
        running = [Variable(f.value(0, FLOATS)) for _ in sums]

        def write(at: Value, mask: Value | None) -> None:
            lower, upper = self.read(job, 2, column, at - start, mask)
            x, g = ((array + at * 4).load(FLOATS, mask) for array in (job.x, job.g))
            below, above = x < lower, x > upper
            (job.y + at * 4).store(f.select(below | above, 0, g), mask)
            for side, total, address in zip((below, above), running, sums):
                if self.by_run:
                    total.value += f.select(side, g, 0)
                else:
                    address += (at - start) * 4
                    address.store(address.load(FLOATS, mask) + f.select(side, g, 0), mask)

        f.over_lanes(start, stop, LANES, write)
        for total, address in zip(running, sums) if self.by_run else ():
            address.store(address.load(f32) + total.value.sum())
