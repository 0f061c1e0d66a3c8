"""The Hadamard rotation by butterflies, since XLA's product costs as much as a small layer."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array

from jaxquant.arrays.basis import EXACT_BITS
from jaxquant.native.codegen import Value, Variable, ceil_div, f32, i32, vector
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import SMALLEST_PASS, Kernel
from jaxquant.native.threads import parallel_for

# A block stays in registers.
LARGEST_BLOCK = 256
# Small blocks share a vector.
FEWEST_LANES = 16
TASK_BYTES, TASK_COLUMNS = 2**18, 256
STRIP = vector(f32, 32)


def write_rotation(source: Value, target: Value, start: Value, stop: Value, block: int) -> None:
    """Rotates the floats between two offsets in bytes, which may stay in their place."""
    f, lanes = source.f, range(max(block, FEWEST_LANES))
    kind = vector(f32, len(lanes))

    def rotate_some(first: Value, mask: Value | None) -> None:
        values = (source + first * 4).load(kind, mask) * block**-0.5
        for bit in (1 << i for i in range(block.bit_length() - 1)):
            signs = Value(f, kind([-1.0 if lane & bit else 1.0 for lane in lanes]))
            values = f.multiply_add(values, signs, values.pick([lane ^ bit for lane in lanes]))
        (target + first * 4).store(values, mask)

    if block < FEWEST_LANES:
        f.over_lanes(start // 4, stop // 4, FEWEST_LANES, rotate_some)
    else:
        with f.loop(start // 4, stop // 4, block) as first:
            rotate_some(first, None)


def can_rotate(x: Array, block: int) -> bool:
    return x.size > 0 and x.dtype == "float32" and block <= LARGEST_BLOCK


def rotate(x: Array, block: int) -> list[Array]:
    (y,) = Rotate(block).call([jax.ShapeDtypeStruct((x.size,), x.dtype)], x.ravel())
    return [y.reshape(x.shape)]


@dataclass(frozen=True)
class Rotate(Kernel):
    block: int

    def write_body(self, call: Call) -> None:
        (x,), (y,) = call.arguments(1), call.results(1)
        size = x.shape(1)[0] * 4
        tasks = ceil_div(size, TASK_BYTES)
        parallel_for(call, self.task, (x.data, y.data, size), tasks, tasks > 1)

    def task(self, job: tuple[Value, Value, Value], task: Value) -> None:
        x, y, size = job
        stop = task.f.minimum((task + 1) * TASK_BYTES, size)
        write_rotation(x, y, task * TASK_BYTES, stop, self.block)


class Job(NamedTuple):
    """`factors` has one for each of the `depth` rows of all matrices together."""

    w: Value
    factors: Value | None
    y: Value
    columns: Value


def can_rotate_down(w: Array, factors: Array | None, block: int) -> bool:
    return can_rotate(w, block) and w.size >= SMALLEST_PASS


def rotate_down(w: Array, factors: Array | None, block: int) -> list[Array]:
    result = jax.ShapeDtypeStruct(w.shape, w.dtype)
    return RotateDown(block, factors is not None).call([result], w, factors)


@dataclass(frozen=True)
class RotateDown(Kernel):
    """A task takes one block of rows, and works on a strip of its columns on the stack."""

    block: int
    is_exact: bool

    def write_body(self, call: Call) -> None:
        (w, *factors), (y,) = call.arguments(1 + self.is_exact), call.results(1)
        count, depth, columns = w.shape(3)
        tasks = count * depth // self.block * ceil_div(columns, TASK_COLUMNS)
        job = Job(w.data, factors[0].data if factors else None, y.data, columns)
        parallel_for(call, self.task, job, tasks, tasks > 1)

    def task(self, job: Job, task: Value) -> None:
        f, runs = task.f, ceil_div(job.columns, TASK_COLUMNS)
        top, left = task // runs * self.block, task % runs * TASK_COLUMNS
        strip, row_bytes = f.allocate(STRIP, self.block), STRIP.count * 4

        def rotate_strip(column: Value, mask: Value | None) -> None:
            def place(row: Value) -> Value:
                return ((top + row) * job.columns + column) * 4

            peak = Variable(f.value(0, vector(i32, STRIP.count)))
            with f.loop(0, self.block) as row:
                values = (job.w + place(row)).load(STRIP, mask)
                if job.factors is not None:
                    values *= (job.factors + (top + row) * 4).load(f32)
                    peak.value = f.maximum(peak.value, values.view(i32) & 0x7FFFFFFF)
                (strip + row * row_bytes).store(values)
            exponent = f.maximum((peak.value >> 23) + (1 - EXACT_BITS), 1)
            step = (exponent << 23).view(f32) if self.is_exact else f.value(1, STRIP)
            with f.loop(0, self.block * row_bytes if self.is_exact else 0, row_bytes) as at:
                steps = (strip + at).load(STRIP) * (254 - exponent << 23).view(f32)
                (strip + at).store(steps.apply("roundeven"))
            self._butterflies(strip, row_bytes)
            with f.loop(0, self.block) as row:
                sums = (strip + row * row_bytes).load(STRIP)
                (job.y + place(row)).store(sums * (step * self.block**-0.5), mask)

        f.over_lanes(left, f.minimum(left + TASK_COLUMNS, job.columns), STRIP.count, rotate_strip)

    def _butterflies(self, strip: Value, row_bytes: int) -> None:
        """Two stages at a time, while there are two left."""
        f, distance = strip.f, 1
        while distance < self.block:
            count = min(4, self.block // distance)
            with f.loop(0, self.block, count * distance) as start, f.loop(0, distance) as offset:
                places = [strip + (start + offset + i * distance) * row_bytes for i in range(count)]
                rows = [place.load(STRIP) for place in places]
                for _ in range(count // 2):
                    pairs = list(zip(rows[::2], rows[1::2]))
                    rows = [a + b for a, b in pairs] + [a - b for a, b in pairs]
                for place, values in zip(places, rows):
                    place.store(values)
            distance *= count
