"""Rounds float activations to the integer codes that the inner loop reads.

A row is cut into spans, over each of which neither its scale nor the weights' changes. A span
becomes one record: a float32 scale, an int32 multiple of the sum of its codes, then the codes.

Activations that the recipe leaves float become one or more digits, each with a record of its own:
a digit rounds what the one before left over.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxquant.arrays import Spec
from jaxquant.arrays.rounding import SMALLEST_SCALE
from jaxquant.kernels.cpu.isa import Dot
from jaxquant.native.codegen import Value, Variable, f32, i8, i16, i32, vector

SCALE_AT, SUM_AT, CODES_AT = 0, 4, 8
LANES = 16

# Adding this to a small float rounds it half to even, and leaves the integer in its low bits.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))

# The scale and the zero point, or nothing if each group finds its own.
StaticGrid = Sequence[Value]


@dataclass(frozen=True)
class Records:
    """The format of rounded activations."""

    dot: Dot
    span: int
    # How many values share a scale: a multiple of the span, or None for a whole row.
    group: int | None
    largest_code: int
    digits: int
    sum_factor: int
    # For a static grid, the format whose codes it clips to.
    static: Spec | None = None

    @property
    def is_offset(self) -> bool:
        """Whether codes are centred on their midpoint, since less the zero point they overflow."""
        return self.static is not None and not self.static.symmetric and self.dot.code_bytes == 1

    @property
    def size(self) -> int:
        return CODES_AT + self.span * self.dot.code_bytes

    def write_row(
        self, x: Value, depth: Value, out: Value, stride: int, grid: StaticGrid = ()
    ) -> None:
        """Rounds the floats at `x`. One span's records lie `stride` bytes after the last's."""
        f = x.f

        def write_group(start: Value, length: int | Value, end: Value | None) -> None:
            largest = largest_in_row(x, start, length, end)
            if self.static:
                scale = f.select(largest.equals(largest), grid[0], largest)
            else:
                scale = f.maximum(SMALLEST_SCALE, largest * (1 / self.largest_code))
            with f.loop(start, start + length, self.span) as first:
                self._write_span(x, first, end, scale, grid, out + first // self.span * stride)

        whole = f.value(0)
        if self.group:
            whole = depth // self.group * self.group
            with f.loop(0, whole, self.group) as start:
                write_group(start, self.group, None)
        with f.when(whole < depth):
            write_group(whole, depth - whole, depth)

    def write_codes(self, x: Value, centre: Value, depth: Value, out: Value, stride: int) -> None:
        """Takes uint8 codes, less `centre`, with a scale of one. It writes 32 bytes past them."""
        f = x.f
        (x + depth).store(centre.to(i8).splat(32))
        with f.loop(0, depth, self.span) as start:
            record, total = (
                out + start // self.span * stride,
                Variable(f.value(0, vector(i16, LANES))),
            )
            with f.loop(0, f.minimum((depth - start + 31) // 32 * 32, self.span), LANES) as offset:
                codes = (x + (start + offset)).load(vector(i8, LANES)).to(
                    i16, signed=False
                ) - centre.to(i16)
                total.value += codes
                narrow = codes.to(i8) if self.dot.code_bytes == 1 else codes
                (record + (CODES_AT + offset * self.dot.code_bytes)).store(self.dot.arrange(narrow))
            (record + SCALE_AT).store(f.value(1, f32))
            (record + SUM_AT).store(total.value.to(i32).reduce("add") * self.sum_factor)

    def write_zero_row(self, depth: Value, out: Value, stride: int, grid: StaticGrid) -> None:
        with out.f.loop(0, depth, self.span) as first:
            at = out + first // self.span * stride
            self._write_span(out, first, out.f.value(0), grid[0], grid, at)

    def _write_span(
        self, x: Value, start: Value, end: Value | None, scale: Value, grid: StaticGrid, out: Value
    ) -> None:
        f = x.f
        code_type, base = (i8, i16)[self.dot.code_bytes - 1], 2 * self.largest_code
        inverse = 1 / scale
        sums = [Variable(f.value(0, vector(i32, LANES))) for _ in range(self.digits)]
        with f.loop(0, self.span, LANES) as offset:
            rest = _load(x, start + offset, end) * inverse
            centre: Any = ROUNDER_BITS
            if self.static:
                _, zero_point = grid
                low, high = (
                    self.static.lowest_code - zero_point,
                    2**self.static.bits - 1 - zero_point,
                )
                rest = f.minimum(f.maximum(rest, low), high)
                if self.is_offset:
                    centre += self.static.levels.zero - f.emit("fptosi", zero_point, i32)
            for digit, total in enumerate(sums):
                shifted = rest + ROUNDER
                codes = shifted.view(i32) - centre
                total.value += codes
                codes_at = out + (digit * self.size + CODES_AT) + offset * self.dot.code_bytes
                codes_at.store(self.dot.arrange(codes.to(code_type)))
                rest = (rest - (shifted - ROUNDER)) * base
        for digit, total in enumerate(sums):
            record = out + digit * self.size
            (record + SCALE_AT).store(scale * (1 / base**digit))
            (record + SUM_AT).store(total.value.reduce("add") * self.sum_factor)


def largest_in_row(x: Value, start: Value, length: int | Value, end: Value | None) -> Value:
    # As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale.
    largest = Variable(x.f.value(0, vector(i32, LANES)))
    with x.f.loop(start, start + length, LANES) as first:
        largest.value = x.f.maximum(largest.value, _load(x, first, end).view(i32) & 0x7FFFFFFF)
    return largest.value.reduce("smax").view(f32)


def _load(x: Value, first: Value, end: Value | None) -> Value:
    """Floats from position `first`, and zeros from `end` on."""
    mask = None if end is None else x.f.first_lanes(end - first, LANES)
    return (x + first * 4).load(vector(f32, LANES), mask)
