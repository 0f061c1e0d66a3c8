"""Arm's NEON with the dot-product extension, whose `sdot` takes signed bytes on both sides."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxquant.kernels.cpu.isa.base import Dot, FloatDot, InstructionSet
from jaxquant.native.codegen import Value, i8


@dataclass(frozen=True)
class NeonShortDot(Dot):
    """For codes that are small enough to be signed as they are."""

    lanes, rows, vectors = 4, 4, 4

    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        entries = Value(codes.f, codes.type(list(table)))
        return codes.f.call("llvm.aarch64.neon.tbl1.v16i8", codes.type, entries, codes)

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return sums.f.call(name, sums.type, sums, weights.view(i8), activations.view(i8))


@dataclass(frozen=True)
class NeonByteDot(NeonShortDot):
    weight_offset = 128

    def weights(self, quads: Value) -> Sequence[Value]:
        return [quads ^ 0x80808080]


@dataclass(frozen=True)
class NeonFloatDot(FloatDot):
    lanes, rows, vectors = 4, 4, 4


NEON = InstructionSet("neon", frozenset({"dotprod"}), NeonShortDot(), NeonByteDot(), NeonFloatDot())
