"""Multiplies float32 vectors by matrices that lie inside a float or int8 cache."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.native.codegen import Value, Variable, f32, i8, i16, i32, i64, vector
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for, task_count

LANES = 8
FLOATS = vector(f32, LANES)
# This many of a matrix's vectors stay in the L1 cache while each row of `x` meets them.
BAND = 64


@dataclass(frozen=True)
class Attention(Kernel):
    """`geometry` holds the length and stride of `Heads`, the cache's last size, then the starts."""

    sums_width: bool
    width: int
    dtype: str

    def __call__(self, x: Array, geometry: Any, *cache: Array, outputs: int) -> Array:
        result = jax.ShapeDtypeStruct((*x.shape[:2], outputs), jnp.float32)
        return self.call([result], x, geometry, *cache)[0]

    def write_body(self, call: Call) -> None:
        (x, geometry, *cache), (y,) = call.arguments(3 + (self.dtype == "int8")), call.results(1)
        p = SimpleNamespace(x=x.data, y=y.data, cache=cache[0].data, scales=cache[-1].data)
        p.length, p.stride, p.scaled = ((geometry.data + 4 * i).load(i32).to(i64) for i in range(3))
        count, p.rows = x.shape(2)
        p.starts, p.count = geometry.data + 12, count * p.rows
        p.tasks = call.f.minimum(task_count(call, p.count * p.length * self.width), p.count)
        parallel_for(call, self.task, p, p.tasks, p.tasks > 1)

    def task(self, p: Any, task: Value) -> None:
        f = p.f
        first, end = (p.count * i // p.tasks for i in (task, task + 1))
        with (
            f.loop(first // p.rows, (end - 1) // p.rows + 1) as matrix,
            f.loop(0, p.length, BAND) as top,
            f.loop(f.maximum(first, matrix * p.rows), f.minimum(end, (matrix + 1) * p.rows)) as row,
        ):
            start = (p.starts + matrix * 4).load(i32).to(i64)
            band = top, f.minimum(top + BAND, p.length)
            (self._along if self.sums_width else self._across)(p, start, row, band)

    def _along(self, p: Any, start: Value, row: Value, band: tuple[Value, Value]) -> None:
        """One output for each vector of the band."""
        f, x = p.f, p.x + row * (self.width * 4)

        def some(first: Value, mask: Value | None) -> None:
            # Past the last vector, a block repeats it.
            steps = [i if mask is None else f.minimum(i, band[1] - 1 - first) for i in range(LANES)]
            sums = [Variable(f.value(0, FLOATS)) for _ in steps]

            def add(at: Value, within: Value | None) -> None:
                values = (x + at * 4).load(FLOATS, within)
                for total, step in zip(sums, steps):
                    key = self._load(p, start + (first + step) * p.stride + at, within)
                    total.value = f.multiply_add(values, key, total.value)

            f.over_lanes(0, self.width, LANES, add)
            y = _sum_each([total.value for total in sums])
            if self.dtype == "int8":
                scale = partial(self._scale, p, start)
                y *= f.join([scale(first + step) for step in steps])
            (p.y + (row * p.length + first) * 4).store(y, mask)

        f.over_lanes(*band, LANES, some)

    def _across(self, p: Any, start: Value, row: Value, band: tuple[Value, Value]) -> None:
        """Adds the band's vectors, each times its value in `x`, to the outputs."""
        f, x, y = p.f, p.x + row * p.length * 4, p.y + row * (self.width * 4)
        for first in range(0, self.width, LANES * LANES):
            places = range(first, min(first + LANES * LANES, self.width), LANES)
            left = [self.width - at for at in places]
            masks = [f.first_lanes(f.value(n), LANES) if n < LANES else None for n in left]
            sums = [Variable(f.value(0, FLOATS)) for _ in places]
            with f.loop(*band) as number:
                weight = (x + number * 4).load(f32)
                if self.dtype == "int8":
                    weight *= self._scale(p, start, number)
                for total, at, mask in zip(sums, places, masks):
                    value = self._load(p, start + number * p.stride + at, mask)
                    total.value = f.multiply_add(value, weight, total.value)
            for total, at, mask in zip(sums, places, masks):
                before = f.select(band[0] > 0, (y + at * 4).load(FLOATS, mask), 0)
                (y + at * 4).store(before + total.value, mask)

    def _load(self, p: Any, position: Value, mask: Value | None) -> Value:
        if self.dtype == "int8":
            return (p.cache + position).load(vector(i8, LANES), mask).to(i32).to(f32)
        if self.dtype == "bfloat16":
            return ((p.cache + position * 2).load(vector(i16, LANES), mask).to(i32) << 16).view(f32)
        return (p.cache + position * 4).load(FLOATS, mask)

    def _scale(self, p: Any, start: Value, number: Value) -> Value:
        return (p.scales + (start // p.scaled + number * (p.stride // p.scaled)) * 4).load(f32)


def _sum_each(vectors: list[Value]) -> Value:
    """A vector of the sums of as many vectors as they have lanes."""
    even, odd = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
    while len(vectors) > 1:
        vectors = [a.pick(even, b) + a.pick(odd, b) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]
