"""The Hadamard rotation by butterflies, since XLA's product costs as much as a small layer."""

from dataclasses import dataclass

import jax
from jax import Array

from jaxquant.native.codegen import Value, ceil_div, f32, vector
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for

# A block stays in registers.
LARGEST_BLOCK = 256
TASK_BYTES = 2**18


def write_rotation(source: Value, target: Value, start: Value, stop: Value, block: int) -> None:
    """Rotates the floats between two offsets in bytes, which may stay in their place."""
    f, lanes, kind = source.f, range(block), vector(f32, block)
    with f.loop(start, stop, block * 4) as at:
        values = (source + at).load(kind) * block**-0.5
        for bit in (1 << i for i in range(block.bit_length() - 1)):
            signs = Value(f, kind([-1.0 if lane & bit else 1.0 for lane in lanes]))
            values = f.multiply_add(values, signs, values.pick([lane ^ bit for lane in lanes]))
        (target + at).store(values)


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
