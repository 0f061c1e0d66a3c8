"""The Hadamard rotation as a CPU kernel, since XLA's product costs as much as a small layer."""

from dataclasses import dataclass

import jax
from jax import Array

from jaxquant.native.codegen import Value, f32, vector
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel


@dataclass(frozen=True)
class Rotate(Kernel):
    block: int

    def __call__(self, x: Array) -> list[Array]:
        flat = x.reshape(-1)
        (y,) = self.call([jax.ShapeDtypeStruct(flat.shape, flat.dtype)], flat)
        return [y.reshape(x.shape)]

    def write_body(self, call: Call) -> None:
        f, (x,), (y,) = call.f, call.arguments(1), call.results(1)
        lanes, kind = range(self.block), vector(f32, self.block)
        with f.loop(0, x.shape(1)[0] * 4, self.block * 4) as at:
            values = (x.data + at).load(kind) * self.block**-0.5
            for bit in (1 << i for i in range(self.block.bit_length() - 1)):
                signs = Value(f, kind([-1.0 if lane & bit else 1.0 for lane in lanes]))
                values = f.multiply_add(values, signs, values.pick([lane ^ bit for lane in lanes]))
            (y.data + at).store(values)
