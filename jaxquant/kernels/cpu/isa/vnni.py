"""VNNI, whose `vpdpbusd` is the whole dot product, on 512-bit and on 256-bit registers.

It is written as assembly because the intrinsic's operand types differ between LLVM versions.
"""

from dataclasses import dataclass

from jaxquant.kernels.cpu.isa.avx2 import AVX2
from jaxquant.kernels.cpu.isa.base import FloatDot, InstructionSet, ShuffleDot
from jaxquant.native.codegen import Value


@dataclass(frozen=True)
class Avx512VnniDot(ShuffleDot):
    lanes, rows, vectors = 16, 8, 2

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        code = "vpdpbusd $3, $2, $0"
        return sums.f.assembly(code, "=v,0,v,v", sums.type, sums, weights, activations)


@dataclass(frozen=True)
class AvxVnniDot(ShuffleDot):
    lanes, rows, vectors = 8, 4, 2

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        code = "{vex} vpdpbusd $3, $2, $0"
        return sums.f.assembly(code, "=x,0,x,x", sums.type, sums, weights, activations)


@dataclass(frozen=True)
class Avx512FloatDot(FloatDot):
    lanes, rows, vectors = 16, 8, 2


AVX512_VNNI = InstructionSet(
    "avx512-vnni",
    frozenset({"avx512f", "avx512bw", "avx512vl", "avx512vnni"}),
    Avx512VnniDot(),
    Avx512VnniDot(),
    Avx512FloatDot(),
)
AVX_VNNI = InstructionSet(
    "avx-vnni", AVX2.features | {"avxvnni"}, AvxVnniDot(), AvxVnniDot(), AVX2.float_dot
)
