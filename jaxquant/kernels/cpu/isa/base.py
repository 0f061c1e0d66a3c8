"""What a kernel needs from an instruction set: one integer dot product."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from jaxquant.native.codegen import Value, f32, i8, i16, i32


@dataclass(frozen=True)
class Dot:
    """Multiplies quads of unsigned weight codes by one quad of signed activation codes.

    A register holds the quads of `lanes` columns, and the sums of as many. This base class uses
    byte activations and int32 sums.
    """

    lanes: ClassVar[int]
    # The sums that stay in registers: this many rows of activations by vectors of columns.
    rows: ClassVar[int]
    vectors: ClassVar[int]
    # The width of an activation code.
    code_bytes: ClassVar[int] = 1
    # What `weights` takes from each code.
    weight_offset: ClassVar[int] = 0

    def weights(self, quads: Value) -> Sequence[Value]:
        """Prepares weight bytes: one operand for each 32 bits of an activation quad."""
        return [quads]

    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        """For each byte of `codes`, that one of sixteen bytes."""
        choices = [codes.f.value(byte, codes.type) for byte in table]
        for bit in range(4):
            is_set = (codes & 1 << bit).differs(0)
            choices = [codes.f.select(is_set, b, a) for a, b in zip(choices[::2], choices[1::2])]
        return choices[0]

    def arrange(self, codes: Value) -> Value:
        """Puts a vector of activation codes in the order that `weights` implies."""
        return codes

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        """Adds products to running sums. All three are vectors of int32."""
        raise NotImplementedError

    # Whether `add` keeps narrower sums, which `widen` must turn to int32 every 32 products.
    is_narrow: ClassVar[bool] = False

    def widen(self, sums: Value) -> Value:
        return sums

    def as_floats(self, sums: Value) -> Value:
        return sums.to(f32)


@dataclass(frozen=True)
class ShuffleDot(Dot):
    """For x86, which looks bytes up in one instruction."""

    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        name = {8: "avx2.pshuf.b", 16: "avx512.pshuf.b.512"}[self.lanes]
        repeated = Value(codes.f, codes.type(list(table) * (self.lanes // 4)))
        return codes.f.call(f"llvm.x86.{name}", codes.type, repeated, codes)


@dataclass(frozen=True)
class WordDot(Dot):
    """A dot of 16-bit pairs, where bytes have no instruction or theirs would saturate."""

    code_bytes = 2

    def weights(self, quads: Value) -> Sequence[Value]:
        words = quads.view(i16)
        return [(words & 0xFF).view(i32), (words >> 8).view(i32)]

    def arrange(self, codes: Value) -> Value:
        return codes.pick([i + j for i in range(0, codes.type.count, 4) for j in (0, 2, 1, 3)])


@dataclass(frozen=True)
class FloatDot(Dot):
    """Multiplies 8-bit float weights by float32 activations, whose bits it takes as int32.

    A weight becomes the float16 with its bits, so one with a short exponent is `unit` too small.
    """

    code_bytes = 4
    exponent_bits: int = 4

    @property
    def unit(self) -> float:
        return 2.0 ** (16 - 2 ** (self.exponent_bits - 1))

    def weights(self, quads: Value) -> Sequence[Value]:
        count, spare = 4 * self.lanes, 5 - self.exponent_bits
        by_depth = quads.view(i8).pick([i for first in range(4) for i in range(first, count, 4)])
        halves = by_depth.to(i16) << 8 - spare & 0xFFFF - (spare << 14)
        starts = range(0, count, self.lanes)
        return [halves.pick(range(i, i + self.lanes)).from_float16().view(i32) for i in starts]

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        return sums.f.multiply_add(*(x.view(f32) for x in (weights, activations, sums))).view(i32)

    def as_floats(self, sums: Value) -> Value:
        return sums.view(f32)


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: frozenset[str]
    # For weights of up to 4 bits, and of up to 8.
    short_dot: Dot
    byte_dot: Dot
    # None where the processor may be unable to widen a float16.
    float_dot: FloatDot | None = None

    def dot(self, weight_bits: int) -> Dot:
        return self.short_dot if weight_bits <= 4 else self.byte_dot
