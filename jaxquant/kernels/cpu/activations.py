"""Rounds float activations to the integer codes that the inner loop reads.

A row is cut into spans, over each of which neither its scale nor the weights' changes. A span
becomes one record: a float32 scale, an int32 multiple of the sum of its codes, then the codes.

Activations that the recipe leaves float become one or more digits, each with a record of its own:
a digit rounds what the one before left over.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxquant.arrays import Spec
from jaxquant.arrays.rounding import SMALLEST_SCALE
from jaxquant.kernels.cpu import spills
from jaxquant.kernels.cpu.isa import Dot
from jaxquant.native.codegen import Value, Variable, f32, i8, i16, i32, vector

SCALE_AT, SUM_AT, CODES_AT = 0, 4, 8
# The inner loop reads whole packs of weights, so zeros follow a row up to a multiple of this.
LONGEST_PACK = 32
LANES = 16
FLOATS = vector(f32, LANES)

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
    # Whether no scale changes along a row, so that its first record's scale and sum are for all.
    sums_whole_row: bool
    # For a static grid, the format whose codes it clips to.
    static: Spec | None = None

    @property
    def is_offset(self) -> bool:
        """Whether codes are centred on their midpoint, since less the zero point they overflow."""
        return self.static is not None and not self.static.symmetric and self.dot.code_bytes == 1

    @property
    def size(self) -> int:
        return CODES_AT + self.span * self.dot.code_bytes + self.dot.spills * spills.room(self.span)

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
                scale = scale_for(largest, self.largest_code)
            self._round(x, start, start + length, end, scale, grid, out, stride)

        whole = f.value(0)
        if self.group:
            whole = depth // self.group * self.group
            with f.loop(0, whole, self.group) as start:
                write_group(start, self.group, None)
        with f.when(whole < depth):
            write_group(whole, depth - whole, depth)
        if self.dot.spills:
            spills.Spills(out + CODES_AT, self.span, stride).write(depth)

    def write_codes(self, x: Value, centre: Value, depth: Value, out: Value, stride: int) -> None:
        """Takes uint8 codes, less `centre`, with a scale of one. It reads 32 bytes past them."""
        f, lanes = x.f, min(LONGEST_PACK, self.span)

        def codes(at: Value, mask: Value | None) -> list[Value]:
            found = (x + at).load(vector(i8, lanes))
            found = found if mask is None else f.select(mask, found, centre.to(i8))
            if self.dot.code_bytes == 1:
                return [found - centre.to(i8)]
            return [found.to(i16, signed=False) - centre.to(i16)]

        self._write(codes, lanes, f.value(0), depth, depth, f.value(1, f32), out, stride)

    def write_zero_row(self, depth: Value, out: Value, stride: int, grid: StaticGrid) -> None:
        self._round(None, out.f.value(0), depth, depth, grid[0], grid, out, stride)

    def _round(
        self,
        x: Value | None,
        start: Value,
        stop: Value,
        end: Value | None,
        scale: Value,
        grid: StaticGrid,
        out: Value,
        stride: int,
    ) -> None:
        """Rounds floats that share a scale, or zeros."""
        f, inverse = out.f, 1 / scale

        def digits(at: Value, mask: Value | None) -> list[Value]:
            rest = f.value(0, FLOATS) if x is None else (x + at * 4).load(FLOATS, mask) * inverse
            centre: Any = ROUNDER_BITS
            if self.static:
                _, zero_point = grid
                ends = self.static.lowest_code, 2**self.static.bits - 1
                rest = f.minimum(f.maximum(rest, ends[0] - zero_point), ends[1] - zero_point)
                if self.is_offset:
                    centre += self.static.levels.zero - f.emit("fptosi", zero_point, i32)
            found = []
            for _ in range(self.digits):
                shifted = rest + ROUNDER
                found.append(shifted.view(i32) - centre)
                rest = (rest - (shifted - ROUNDER)) * (2 * self.largest_code)
            return found

        self._write(digits, LANES, start, stop, end, scale, out, stride)

    def _write(
        self,
        digits: Callable[[Value, Value | None], list[Value]],
        lanes: int,
        start: Value,
        stop: Value,
        end: Value | None,
        scale: Value,
        out: Value,
        stride: int,
    ) -> None:
        """Writes the records from `start` to `stop`. With an `end`, the last may be partly filled.

        `digits(at, mask)` gives each digit's codes for so many lanes.
        """
        f, code_type = out.f, (i8, i16)[self.dot.code_bytes - 1]
        sums = [Variable(f.value(0, vector(i32, lanes))) for _ in range(self.digits)]

        def write(at: Value, mask: Value | None) -> None:
            place = out + (at // self.span * stride + at % self.span * self.dot.code_bytes)
            for digit, (codes, total) in enumerate(zip(digits(at, mask), sums)):
                codes = codes if mask is None else f.select(mask, codes, 0)
                total.value += codes.to(i32)
                (place + (digit * self.size + CODES_AT)).store(
                    self.dot.arrange(codes.to(code_type))
                )

        def write_sums(first: Value, last: Value) -> None:
            _over(first, last, end, lanes, min(LONGEST_PACK, self.span), write)
            for digit, total in enumerate(sums):
                record = out + (first // self.span * stride + digit * self.size)
                (record + SCALE_AT).store(scale * (2 * self.largest_code) ** -digit)
                (record + SUM_AT).store(total.value.reduce("add") * self.sum_factor)
                total.value = f.value(0, total.value.type)

        if self.sums_whole_row:
            write_sums(start, stop)
        else:
            with f.loop(start, stop, self.span) as first:
                write_sums(first, first + self.span)


def scale_for(largest: Value, largest_code: int) -> Value:
    return largest.f.maximum(SMALLEST_SCALE, largest * (1 / largest_code))


def largest_in_row(x: Value, start: Value, length: int | Value, end: Value | None) -> Value:
    # As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale.
    largest = Variable(x.f.value(0, vector(i32, LANES)))

    def widen(at: Value, mask: Value | None) -> None:
        bits = (x + at * 4).load(vector(i32, LANES), mask)
        largest.value = x.f.maximum(largest.value, bits & 0x7FFFFFFF)

    _over(start, start + length, end, LANES, LANES, widen)
    return largest.value.reduce("smax").view(f32)


def _over(
    start: Value,
    stop: Value,
    end: Value | None,
    lanes: int,
    multiple: int,
    write: Callable[..., None],
) -> None:
    """Calls `write(first, mask)` for each vector. At a row's `end`, masks fill a `multiple`."""
    f = start.f
    whole = stop if end is None else start + (f.minimum(stop, end) - start) // multiple * multiple
    with f.loop(start, whole, lanes) as at:
        write(at, None)
    if end is not None:
        with f.when(whole < f.minimum(stop, end)), f.loop(whole, whole + multiple, lanes) as at:
            write(at, f.first_lanes(end - at, lanes))
