"""For any processor: generic 128-bit vectors, which LLVM maps to what there is."""

from dataclasses import dataclass

from jaxquant.kernels.cpu.isa.base import InstructionSet, WordDot
from jaxquant.native.codegen import Value, i16, i32


@dataclass(frozen=True)
class PortableDot(WordDot):
    lanes, rows, vectors = 4, 2, 4

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        products = weights.view(i16).to(i32) * activations.view(i16).to(i32)
        even, odd = (products.pick(range(start, 2 * self.lanes, 2)) for start in (0, 1))
        return sums + (even + odd)


PORTABLE = InstructionSet("portable", frozenset(), PortableDot(), PortableDot())
