"""The largest magnitude in each long row. XLA compiles five passes for each length."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.kernels.cpu.activations import largest_in_row
from jaxquant.native.codegen import Value, ceil_div, i32
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for

# A shorter row is better left to XLA, which can fuse it with what rounds it.
SHORTEST_ROW = 2**14
TASK_LENGTH = 2**16


def can_find(x: Array, axes: tuple[int, ...]) -> bool:
    return (
        axes == (x.ndim - 1,)
        and x.dtype == jnp.float32
        and x.size > 0
        and x.shape[-1] > SHORTEST_ROW
    )


def find(x: Array, axes: tuple[int, ...]) -> list[Array]:
    result = jax.ShapeDtypeStruct((*x.shape[:-1], 1), x.dtype)
    return LargestMagnitude().call([result], x.reshape(-1, x.shape[-1]))


class Job(NamedTuple):
    x: Value
    y: Value
    length: Value


@dataclass(frozen=True)
class LargestMagnitude(Kernel):
    def write_body(self, call: Call) -> None:
        (x,), (y,) = call.arguments(1), call.results(1)
        rows, length = x.shape(2)
        call.f.fill(y.data, call.f.value(0, i32), rows * 4)
        tasks = rows * ceil_div(length, TASK_LENGTH)
        parallel_for(
            call, self.task, Job(x.data, y.data, length), tasks, rows * length > TASK_LENGTH
        )

    def task(self, job: Job, task: Value) -> None:
        f, pieces = task.f, ceil_div(job.length, TASK_LENGTH)
        row, start = task // pieces, task % pieces * TASK_LENGTH
        largest = largest_in_row(job.x + row * job.length * 4, start, TASK_LENGTH, job.length)
        f.emit("atomic_rmw", "max", job.y + row * 4, largest.view(i32), "monotonic")
