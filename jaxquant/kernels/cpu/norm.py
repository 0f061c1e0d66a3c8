"""A norm by itself. XLA takes four passes over the rows, and hands each to its threads anew."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.kernels.cpu.before import Addresses, Prologue, fits_prologue
from jaxquant.kernels.operands import Before, as_floats
from jaxquant.kernels.program import Program
from jaxquant.native.codegen import Value
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for, task_count

# Norming one value costs about as much as this many integer products.
VALUE_COST = 32


def can_norm(written: Array, x: Array, by_channel: tuple[Array, ...], program: Program) -> bool:
    return fits_prologue(x, Before(by_channel))


def norm(written: Array, x: Array, by_channel: tuple[Array, ...], program: Program) -> list[Array]:
    rows, before = as_floats(x).reshape(-1, x.shape[-1]), Before(by_channel)
    result = jax.ShapeDtypeStruct(rows.shape, jnp.float32)
    (y,) = Norm(Prologue.of(before, program)).call([result], rows, before)
    return [y.reshape(written.shape).astype(written.dtype)]


class Job(NamedTuple):
    x: Value
    before: Addresses
    y: Value
    rows: Value
    depth: Value
    tasks: Value


@dataclass(frozen=True)
class Norm(Kernel):
    prologue: Prologue

    def write_body(self, call: Call) -> None:
        (x,), before, (y,) = call.arguments(1), call.addresses(self.prologue.tree), call.results(1)
        rows, depth = x.shape(2)
        tasks = call.f.minimum(task_count(call, rows * depth * VALUE_COST), rows)
        parallel_for(
            call, self.task, Job(x.data, before, y.data, rows, depth, tasks), tasks, tasks > 1
        )

    def task(self, job: Job, task: Value) -> None:
        first = task.f.value(0)
        with task.f.loop(*(job.rows * i // job.tasks for i in (task, task + 1))) as row:
            x, y = (array + row * job.depth * 4 for array in (job.x, job.y))
            self.prologue.prepared(job.before, x, job.depth, first, first, y)
