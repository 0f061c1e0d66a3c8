"""AVX2, whose byte multiply saturates at 16 bits and so needs short weights or `spills`.

The multiply and its add are one piece of assembly, or LLVM would reorder the adds and spill.
"""

from dataclasses import dataclass

from llvmlite import ir

from jaxquant.kernels.cpu.isa.base import Dot, InstructionSet, ShuffleDot, WordDot
from jaxquant.native.codegen import Value, i16


def _multiply_then_add(multiply: str, add: str, sums: Value, a: Value, b: Value) -> Value:
    code = f"{multiply} $4, $3, $1\n{add} $1, $0, $0"
    both = sums.f.assembly(code, "=x,=&x,0,x,x", ir.LiteralStructType([sums.type] * 2), sums, a, b)
    return sums.f.emit("extract_value", both, 0)


@dataclass(frozen=True)
class Avx2ShortDot(Dot):
    """32 products fill two int16 sums to at most 16 * 15 * 128, which fits."""

    lanes, rows, vectors = 8, 5, 2

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        return _multiply_then_add("vpmaddubsw", "vpaddw", sums, weights, activations)

    def begin(self, sums: Value, weights: Value, activations: Value) -> Value:
        return sums.f.assembly("vpmaddubsw $2, $1, $0", "=x,x,x", sums.type, weights, activations)

    def end(self, before: Value, sums: Value) -> Value:
        pairs = sums.view(i16)
        ones = sums.f.value(1, pairs.type)
        return before + sums.f.call("llvm.x86.avx2.pmadd.wd", sums.type, pairs, ones)


@dataclass(frozen=True)
class Avx2WordDot(WordDot, ShuffleDot):
    lanes, rows, vectors = 8, 5, 2

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        return _multiply_then_add("vpmaddwd", "vpaddd", sums, weights, activations)


@dataclass(frozen=True)
class Avx2SpillingDot(Dot):
    lanes, rows, vectors, spills = 8, 5, 2, True

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        pairs = sums.f.assembly("vpmaddubsw $2, $1, $0", "=x,x,x", sums.type, weights, activations)
        return _multiply_then_add(
            "vpmaddwd", "vpaddd", sums, pairs, sums.f.value(0x10001, sums.type)
        )


AVX2 = InstructionSet(
    "avx2",
    frozenset({"avx2", "fma"}),
    Avx2ShortDot(),
    Avx2WordDot(),
    spilling_dot=Avx2SpillingDot(),
)
