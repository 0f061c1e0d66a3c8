"""A rotated product's inputs as it rounded them, which its weight's gradient needs.

XLA would make seven passes over them. Here each row stays in the cache throughout.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array

from jaxquant.arrays import Spec
from jaxquant.arrays.basis import Basis
from jaxquant.kernels.cpu.activations import FLOATS, LANES, largest_in_row, scale_for
from jaxquant.kernels.cpu.hadamard import can_rotate, write_rotation
from jaxquant.native.codegen import Value, ceil_div
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import SMALLEST_PASS, Kernel
from jaxquant.native.threads import parallel_for

TASK_ROWS = 32


def can_round(x: Array, basis: Basis, spec: Spec) -> bool:
    is_plain_int8 = spec == Spec("int8", group_size=spec.group_size)
    is_scaled = basis.scale is not None and basis.scale.shape == x.shape[::2]
    is_large = x.size >= SMALLEST_PASS and can_rotate(x, basis.block)
    return is_plain_int8 and is_scaled and is_large and basis.order is None and basis.block > 1


def round_in_basis(x: Array, basis: Basis, spec: Spec) -> list[Array]:
    assert basis.scale is not None
    scale, result = basis.scale.astype(x.dtype), jax.ShapeDtypeStruct(x.shape, x.dtype)
    return RoundInBasis(basis.block, spec).call([result], x, scale, 1 / scale)


class Job(NamedTuple):
    x: Value
    scale: Value
    inverse: Value
    y: Value
    all_rows: Value
    rows: Value
    depth: Value


@dataclass(frozen=True)
class RoundInBasis(Kernel):
    block: int
    spec: Spec

    def write_body(self, call: Call) -> None:
        (x, scale, inverse), (y,) = call.arguments(3), call.results(1)
        count, rows, depth = x.shape(3)
        job = Job(x.data, scale.data, inverse.data, y.data, count * rows, rows, depth)
        tasks = ceil_div(job.all_rows, TASK_ROWS)
        parallel_for(call, self.task, job, tasks, tasks > 1)

    def task(self, job: Job, task: Value) -> None:
        f, size = task.f, job.depth * 4
        with f.loop(task * TASK_ROWS, f.minimum((task + 1) * TASK_ROWS, job.all_rows)) as row:
            y, of_matrix = job.y + row * size, row // job.rows * size
            _multiply(job.x + row * size, job.scale + of_matrix, y, job.depth)
            write_rotation(y, y, f.value(0), size, self.block)
            length = self.spec.group_size or job.depth
            with f.loop(0, job.depth, length) as start:
                self._round(y, start, f.minimum(start + length, job.depth))
            write_rotation(y, y, f.value(0), size, self.block)
            _multiply(y, job.inverse + of_matrix, y, job.depth)

    def _round(self, row: Value, start: Value, stop: Value) -> None:
        largest = largest_in_row(row, start, stop - start, stop)
        step = scale_for(largest, self.spec.levels.zero - 1)
        inverse = 1 / step

        def write(at: Value, mask: Value | None) -> None:
            levels = ((row + at * 4).load(FLOATS, mask) * inverse).apply("roundeven")
            (row + at * 4).store(levels * step, mask)

        row.f.over_lanes(start, stop, LANES, write)


def _multiply(x: Value, factors: Value, y: Value, depth: Value) -> None:
    def write(at: Value, mask: Value | None) -> None:
        values, by = ((source + at * 4).load(FLOATS, mask) for source in (x, factors))
        (y + at * 4).store(values * by, mask)

    x.f.over_lanes(0, depth, LANES, write)
