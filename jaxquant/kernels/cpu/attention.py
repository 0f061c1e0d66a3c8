"""Multiplies float32 vectors by matrices that lie inside a float or int8 cache."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant.kernels.attention import Heads
from jaxquant.native.codegen import Value, Variable, f32, i8, i16, i32, i64, vector
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for, task_count

LANES = 8
FLOATS = vector(f32, LANES)
# This many of a matrix's vectors stay in the L1 cache while each row of `x` meets them.
BAND = 64


class Job(NamedTuple):
    """Each matrix meets `rows` rows of `x`, of which there are `all_rows`.

    Attributes:
        scaled: How many values of the cache share a scale.
    """

    x: Value
    y: Value
    cache: Value
    scales: Value
    starts: Value
    length: Value
    stride: Value
    scaled: Value
    rows: Value
    all_rows: Value
    tasks: Value


def attend(
    product: Array, x: Array, cache: Array, scale: Array | None, heads: Heads
) -> list[Array]:
    depth, count = heads.width if heads.sums_width else heads.length, len(heads.starts)
    vectors = x.astype(jnp.float32).transpose(heads.x_order).reshape(count, -1, depth)
    geometry = np.array([heads.length, heads.stride, cache.shape[-1], *heads.starts], np.int32)
    shape = (*vectors.shape[:2], heads.length if heads.sums_width else heads.width)
    kernel = Attention(heads.sums_width, heads.width, cache.dtype.name)
    (y,) = kernel.call([jax.ShapeDtypeStruct(shape, jnp.float32)], vectors, geometry, cache, scale)
    return [(y.mT if heads.rows_last else y).reshape(product.shape).astype(product.dtype)]


@dataclass(frozen=True)
class Attention(Kernel):
    sums_width: bool
    width: int
    dtype: str

    def write_body(self, call: Call) -> None:
        (x, geometry, *cache), (y,) = call.arguments(3 + (self.dtype == "int8")), call.results(1)
        length, stride, scaled = ((geometry.data + 4 * i).load(i32).to(i64) for i in range(3))
        count, rows = x.shape(2)
        tasks = call.f.minimum(task_count(call, count * rows * length * self.width), count * rows)
        arrays = x.data, y.data, cache[0].data, cache[-1].data, geometry.data + 12
        job = Job(*arrays, length, stride, scaled, rows, count * rows, tasks)
        parallel_for(call, self.task, job, tasks, tasks > 1)

    def task(self, job: Job, task: Value) -> None:
        f = task.f
        first, end = (job.all_rows * i // job.tasks for i in (task, task + 1))
        with (
            f.loop(first // job.rows, (end - 1) // job.rows + 1) as matrix,
            f.loop(0, job.length, BAND) as top,
            f.loop(
                f.maximum(first, matrix * job.rows), f.minimum(end, (matrix + 1) * job.rows)
            ) as row,
        ):
            start = (job.starts + matrix * 4).load(i32).to(i64)
            band = top, f.minimum(top + BAND, job.length)
            (self._along if self.sums_width else self._across)(job, start, row, band)

    def _along(self, job: Job, start: Value, row: Value, band: tuple[Value, Value]) -> None:
        """One output for each vector of the band."""
        f, x = row.f, job.x + row * (self.width * 4)

        def some(first: Value, mask: Value | None) -> None:
            # Past the last vector, a block repeats it.
            steps = [i if mask is None else f.minimum(i, band[1] - 1 - first) for i in range(LANES)]
            sums = [Variable(f.value(0, FLOATS)) for _ in steps]

            def add(at: Value, within: Value | None) -> None:
                values = (x + at * 4).load(FLOATS, within)
                for total, step in zip(sums, steps):
                    key = self._load(job, start + (first + step) * job.stride + at, within)
                    total.value = f.multiply_add(values, key, total.value)

            f.over_lanes(0, self.width, LANES, add)
            y = _sum_each([total.value for total in sums])
            if self.dtype == "int8":
                scale = partial(self._scale, job, start)
                y *= f.join([scale(first + step) for step in steps])
            (job.y + (row * job.length + first) * 4).store(y, mask)

        f.over_lanes(*band, LANES, some)

    def _across(self, job: Job, start: Value, row: Value, band: tuple[Value, Value]) -> None:
        """Adds the band's vectors, each times its value in `x`, to the outputs."""
        f, x, y = row.f, job.x + row * job.length * 4, job.y + row * (self.width * 4)
        for first in range(0, self.width, LANES * LANES):
            places = range(first, min(first + LANES * LANES, self.width), LANES)
            left = [self.width - at for at in places]
            masks = [f.first_lanes(f.value(n), LANES) if n < LANES else None for n in left]
            sums = [Variable(f.value(0, FLOATS)) for _ in places]
            with f.loop(*band) as number:
                weight = (x + number * 4).load(f32)
                if self.dtype == "int8":
                    weight *= self._scale(job, start, number)
                for total, at, mask in zip(sums, places, masks):
                    value = self._load(job, start + number * job.stride + at, mask)
                    total.value = f.multiply_add(value, weight, total.value)
            for total, at, mask in zip(sums, places, masks):
                before = f.select(band[0] > 0, (y + at * 4).load(FLOATS, mask), 0)
                (y + at * 4).store(before + total.value, mask)

    def _load(self, job: Job, position: Value, mask: Value | None) -> Value:
        if self.dtype == "int8":
            return (job.cache + position).load(vector(i8, LANES), mask).to(i32).to(f32)
        if self.dtype == "bfloat16":
            return ((job.cache + position * 2).load(vector(i16, LANES), mask).to(i32) << 16).view(
                f32
            )
        return (job.cache + position * 4).load(FLOATS, mask)

    def _scale(self, job: Job, start: Value, number: Value) -> Value:
        return (job.scales + (start // job.scaled + number * (job.stride // job.scaled)) * 4).load(
            f32
        )


def _sum_each(vectors: list[Value]) -> Value:
    """A vector of the sums of as many vectors as they have lanes."""
    even, odd = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
    while len(vectors) > 1:
        vectors = [a.pick(even, b) + a.pick(odd, b) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]
