"""What a kernel needs from an instruction set: one integer dot product."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from jaxquant.native.codegen import Value, i16, i32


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
    # Whether it is exact only once a row's large pairs have been moved to its `spills`.
    spills: ClassVar[bool] = False

    def weights(self, quads: Value) -> Sequence[Value]:
        """Prepares weight bytes: one operand for each 32 bits of an activation quad."""
        return [quads]

    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        """For each byte of `codes`, that one of sixteen bytes."""
        return codes.choose([codes.f.value(byte, codes.type) for byte in table])

    def arrange(self, codes: Value) -> Value:
        """Puts a vector of activation codes in the order that `weights` implies."""
        return codes

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        """Adds products to running sums. All three are vectors of int32."""
        raise NotImplementedError

    def begin(self, sums: Value, weights: Value, activations: Value) -> Value:
        """The first `add` of a run of up to 32 products, which may keep narrower sums."""
        return self.add(sums, weights, activations)

    def end(self, before: Value, sums: Value) -> Value:
        """The int32 sums after such a run, given those from before it."""
        return sums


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
class InstructionSet:
    name: str
    features: frozenset[str]
    # For weights of up to 4 bits, and of up to 8.
    short_dot: Dot
    byte_dot: Dot
    # How many sums of 16 floats the registers hold.
    float_rows: int = 6
    # A faster one than `byte_dot` for rows whose codes are mostly small, if there is one.
    spilling_dot: Dot | None = None

    def dot(self, weight_bits: int) -> Dot:
        return self.short_dot if weight_bits <= 4 else self.byte_dot
