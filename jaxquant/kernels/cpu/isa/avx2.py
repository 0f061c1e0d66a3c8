"""AVX2, whose byte multiply saturates at 16 bits and so serves only short weights.

The multiply and its add are one piece of assembly, or LLVM would reorder the adds and spill.
"""

from dataclasses import dataclass

from llvmlite import ir

from jaxquant.kernels.cpu.isa.base import Dot, FloatDot, InstructionSet, ShuffleDot, WordDot
from jaxquant.native.codegen import Value, i16


def _multiply_then_add(multiply: str, add: str, sums: Value, a: Value, b: Value) -> Value:
    code = f"{multiply} $4, $3, $1\n{add} $1, $0, $0"
    both = sums.f.assembly(code, "=x,=&x,0,x,x", ir.LiteralStructType([sums.type] * 2), sums, a, b)
    return sums.f.emit("extract_value", both, 0)


@dataclass(frozen=True)
class Avx2ShortDot(Dot):
    """32 products fill two int16 sums to at most 16 * 15 * 128, which fits."""

    lanes, rows, vectors = 8, 4, 2
    is_narrow = True

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        return _multiply_then_add("vpmaddubsw", "vpaddw", sums, weights, activations)

    def widen(self, sums: Value) -> Value:
        pairs = sums.view(i16)
        return sums.f.call("llvm.x86.avx2.pmadd.wd", sums.type, pairs, sums.f.value(1, pairs.type))


@dataclass(frozen=True)
class Avx2WordDot(WordDot, ShuffleDot):
    lanes, rows, vectors = 8, 4, 2

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        return _multiply_then_add("vpmaddwd", "vpaddd", sums, weights, activations)


@dataclass(frozen=True)
class Avx2FloatDot(FloatDot):
    lanes, rows, vectors = 8, 4, 2


AVX2 = InstructionSet(
    "avx2", frozenset({"avx2", "f16c", "fma"}), Avx2ShortDot(), Avx2WordDot(), Avx2FloatDot()
)
