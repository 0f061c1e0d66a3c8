"""Transposes float32 matrices in blocks. XLA fuses a transpose into a loop ten times slower."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array

from jaxquant.native.codegen import Value, ceil_div, f32, vector
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for

SIDE = 8
# A task writes this many rows of the result, so that it reads whole cache lines.
BAND = 32


class Job(NamedTuple):
    x: Value
    y: Value
    rows: Value
    columns: Value


@dataclass(frozen=True)
class Transpose(Kernel):
    """For matrices of at least `SIDE` rows and columns. A last block overlaps the one before."""

    def __call__(self, x: Array) -> list[Array]:
        count, rows, columns = x.shape
        return self.call([jax.ShapeDtypeStruct((count, columns, rows), x.dtype)], x)

    def write_body(self, call: Call) -> None:
        (x,), (y,) = call.arguments(1), call.results(1)
        count, rows, columns = x.shape(3)
        tasks = count * ceil_div(columns, BAND)
        parallel_for(call, self.task, Job(x.data, y.data, rows, columns), tasks, tasks > 1)

    def task(self, job: Job, task: Value) -> None:
        f, bands = task.f, ceil_div(job.columns, BAND)
        start, first = task // bands * job.rows * job.columns, task % bands * BAND
        with (
            f.loop(0, job.rows, SIDE) as row,
            f.loop(first, f.minimum(first + BAND, job.columns), SIDE) as column,
        ):
            row, column = f.minimum(row, job.rows - SIDE), f.minimum(column, job.columns - SIDE)
            sources = [job.x + (start + (row + i) * job.columns + column) * 4 for i in range(SIDE)]
            block = [source.load(vector(f32, SIDE)) for source in sources]
            for i, values in enumerate(transposed(block)):
                (job.y + (start + (column + i) * job.rows + row) * 4).store(values)


def transposed(block: list[Value]) -> list[Value]:
    """A square of vectors, by perfect shuffles: three of them for eight vectors."""
    side = len(block)
    order = [i + half for i in range(side) for half in (0, side)]
    for _ in range(side.bit_length() - 1):
        pairs = zip(block[: side // 2], block[side // 2 :])
        block = [a.pick(half, b) for a, b in pairs for half in (order[:side], order[side:])]
    return block
