"""`fake_quant` and its gradient as single passes over memory. XLA takes up to ten times as long."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.native.codegen import Function, Value, Variable, f32, i32, i64, vector
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for

LANES = 16
FLOATS = vector(f32, LANES)
# Shorter runs of one channel, or cycles of channels, would waste most of each vector.
SHORTEST_RUN = 256
SMALLEST_TASK, MOST_TASKS = 2**15, 32


def round_(divides: bool, x: Array, *grid: Array) -> list[Array]:
    table, run = _tabulate(x, grid)
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype)]
    return _Round(run > 0, divides).call(results, table, x.ravel(), jnp.int32(run))


def route(x: Array, g: Array, lower: Array, upper: Array) -> list[Array]:
    table, run = _tabulate(x, (lower, upper))
    # Each task has its own sums, which should stay small beside `x`.
    tasks = min(max(x.size // max(SMALLEST_TASK, 32 * table.shape[1]), 1), MOST_TASKS)
    results = [jax.ShapeDtypeStruct(shape, x.dtype) for shape in (x.shape, (tasks, *table.shape))]
    dx, sums = _Route(run > 0).call(results, table, x.ravel(), jnp.int32(run), g)
    by_channel = sums.sum(0).reshape(2, -1, lower.size, 1 if run else _inner_size(x, lower))
    return [dx, *by_channel.sum((1, 3)).reshape(2, *lower.shape)]


def _inner_size(x: Array, values: Array) -> int:
    return x.size if values.size == 1 else math.prod(x.shape[x.ndim - values.ndim + 1 :])


def _tabulate(x: Array, parameters: Sequence[Array]) -> tuple[Array, int]:
    """A table `[parameter, column]` that the flat `x` cycles through, and the length of a run.

    With long runs of one channel, a column serves a whole run. Otherwise it serves one element,
    and the length is zero.
    """
    table, inner = jnp.stack([p.ravel() for p in parameters]), _inner_size(x, parameters[0])
    if inner >= SHORTEST_RUN:
        return table, min(inner, 2**30) if table.shape[1] == 1 else inner
    table = jnp.repeat(table, inner, axis=1)
    return jnp.tile(table, math.ceil(SHORTEST_RUN / table.shape[1])), 0


@dataclass(frozen=True)
class _Pass(Kernel):
    """Cuts the flat array into tasks, and those into segments within one run or cycle."""

    by_run: bool

    def write_segment(self, p: Any, task: Value, column: Value, start: Value, stop: Value) -> None:
        raise NotImplementedError

    def write_pass(self, call: Call, tasks: Value, **pointers: Value) -> None:
        table, x, run = call.arguments(3)
        columns = table.shape(2)[1]
        sizes = {"columns": columns, "size": x.shape(1)[0], "tasks": tasks}
        period = run.data.load(i32).to(i64) if self.by_run else columns
        p = SimpleNamespace(table=table.data, x=x.data, period=period, **sizes, **pointers)
        parallel_for(call, self.task, p, tasks, tasks > 1)

    def task(self, p: Any, task: Value) -> None:
        start, end = Variable(p.size * task // p.tasks), p.size * (task + 1) // p.tasks
        with p.f.loop_while(lambda: start.value < end):
            run, within = start.value // p.period, start.value % p.period
            stop = p.f.minimum(start.value - within + p.period, end)
            self.write_segment(
                p, task, run % p.columns if self.by_run else within, start.value, stop
            )
            start.value = stop

    def read(self, p: Any, count: int, column: Value, offset: Value, mask: Any) -> list[Value]:
        """The parameters of the elements from `offset` into a segment."""
        rows = [p.table + (row * p.columns + column) * 4 for row in range(count)]
        if self.by_run:
            return [row.load(f32).splat(LANES) for row in rows]
        return [(row + offset * 4).load(FLOATS, mask) for row in rows]


@dataclass(frozen=True)
class _Round(_Pass):
    divides: bool

    def write_body(self, call: Call) -> None:
        size = call.arguments(2)[1].shape(1)[0]
        tasks = call.f.minimum(size // SMALLEST_TASK + 1, MOST_TASKS)
        self.write_pass(call, tasks, y=call.results(1)[0].data)

    def write_segment(self, p: Any, task: Value, column: Value, start: Value, stop: Value) -> None:
        f: Function = p.f

        def write(at: Value, mask: Value | None) -> None:
            lower, upper, step, zero, scale = self.read(p, 5, column, at - start, mask)
            x = (p.x + at * 4).load(FLOATS, mask)
            shifted = f.minimum(upper, f.maximum(lower, x)) - lower
            steps = shifted / step if self.divides else shifted * step
            (p.y + at * 4).store(((steps - zero) + 0.5).apply("floor") * scale, mask)

        f.over_lanes(start, stop, LANES, write)


@dataclass(frozen=True)
class _Route(_Pass):
    def write_body(self, call: Call) -> None:
        dx, sums = call.results(2)
        g = call.arguments(4)[3].data
        self.write_pass(call, sums.shape(1)[0], g=g, dx=dx.data, sums=sums.data)

    def task(self, p: Any, task: Value) -> None:
        with p.f.loop(task * 2 * p.columns, (task + 1) * 2 * p.columns) as i:
            (p.sums + i * 4).store(p.f.value(0, f32))
        super().task(p, task)

    def write_segment(self, p: Any, task: Value, column: Value, start: Value, stop: Value) -> None:
        f: Function = p.f
        sums = [p.sums + ((task * 2 + side) * p.columns + column) * 4 for side in (0, 1)]
        running = [Variable(f.value(0, FLOATS)) for _ in sums]

        def write(at: Value, mask: Value | None) -> None:
            lower, upper = self.read(p, 2, column, at - start, mask)
            x, g = ((array + at * 4).load(FLOATS, mask) for array in (p.x, p.g))
            below, above = x < lower, x > upper
            (p.dx + at * 4).store(f.select(below | above, 0, g), mask)
            for side, total, address in zip((below, above), running, sums):
                if self.by_run:
                    total.value += f.select(side, g, 0)
                else:
                    address += (at - start) * 4
                    address.store(address.load(FLOATS, mask) + f.select(side, g, 0), mask)

        f.over_lanes(start, stop, LANES, write)
        for total, address in zip(running, sums) if self.by_run else ():
            address.store(address.load(f32) + total.value.sum())
