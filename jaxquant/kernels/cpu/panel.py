"""What matmul and convolution share: a panel of rounded rows times some tiles of weights.

A panel lies in blocks, `[block, span, row, digit]`, with one record of `activations` for each.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxquant.arrays import Spec
from jaxquant.arrays.formats import Table
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.tiles import LINE_BYTES, QUAD, TILE, pack_depth
from jaxquant.kernels import plain
from jaxquant.kernels.cpu import isa
from jaxquant.kernels.cpu.activations import CODES_AT, LANES, SCALE_AT, SUM_AT, Records
from jaxquant.kernels.cpu.block import Block, packed_bytes
from jaxquant.kernels.cpu.spills import Spills
from jaxquant.kernels.decoding import Tiles, load_floats
from jaxquant.native.codegen import Value, Variable, ceil_div, f32, i8, i32, vector

# Longer spans of 16-bit codes could overflow an int32 sum, and would save little.
LONGEST_SPAN = 256
# A float product costs about as much as this many of bytes.
FLOAT_COST = 4
# How many float activations share the scale of their digits.
DIGIT_GROUP = 64
# A panel stays in the L2 cache while the weights stream past it.
PANEL_BYTES = 288 * 1024

TABLE_ZERO = 128

# For each row, a vector of floats for each of a step's vectors of columns.
Totals = list[list[Value]]


class Columns(NamedTuple):
    """The columns of one register block: those of one matrix, from `column`."""

    weights: Tiles
    depth: Value
    matrix: Value
    column: Value


@dataclass(frozen=True)
class IntegerProduct:
    """The formats of a product of integer codes, and the loops that run it."""

    records: Records
    bits: int
    weight_group: int | None
    scale_dtype: str
    symmetric: bool
    has_float_zero_point: bool
    # The digits of the weights' levels: for each, a table from codes to bytes, and its unit.
    tables: tuple[tuple[tuple[int, ...], float], ...]

    @classmethod
    def choose(
        cls,
        weights: Matrices,
        activations: Spec | None,
        precise: bool,
        static: bool,
        may_spill: bool = False,
    ) -> "IntegerProduct | None":
        """The one for this processor, or None if there is none for these formats.

        `may_spill` says that most of each row's codes will be small.
        """
        spec, depth = weights.spec, weights.depth
        levels = spec.levels
        if isinstance(levels, Table):
            dot, zero, tables = (
                isa.current().dot(8),
                TABLE_ZERO,
                _as_digits(levels, 3 if precise else 2),
            )
        elif levels.fits_int8:
            dot, zero, tables = isa.current().dot(spec.bits), levels.zero, (((), 1.0),)
        else:
            return None
        weight_group = spec.group_size if spec.is_grouped(depth) else None
        if activations is None:
            group: int | None = math.gcd(DIGIT_GROUP, weight_group or 0)
            largest_code = 2 ** (8 * dot.code_bytes - 1) - 1
            digits = ceil_div(3 if precise else 2, dot.code_bytes)
        elif activations.levels.fits_int8 and (static or activations.lowest_code):
            group = None if static else activations.group_size
            largest_code, digits = activations.levels.zero - 1, 1
        else:
            return None
        span = math.gcd(LONGEST_SPAN, group or 0, weight_group or 0)
        if span % math.lcm(LANES, pack_depth(spec.bits)):
            return None
        sum_factor = dot.weight_offset - zero if spec.symmetric else 1
        clips_to = activations if static else None
        is_one_sum = not (group or weight_group or tables[1:]) and depth <= plain.LONGEST_SPAN
        if may_spill and is_one_sum and spec.bits == 8:
            dot = isa.current().spilling_dot or dot
        records = Records(dot, span, group, largest_code, digits, sum_factor, is_one_sum, clips_to)
        grid = weights.scale.dtype.name, spec.symmetric, weights.has_float_zero_point
        return cls(records, spec.bits, weight_group, *grid, tables)

    @property
    def cost(self) -> int:
        """How many products of bytes each product takes."""
        return self.records.digits * self.records.dot.code_bytes * len(self.tables)

    @property
    def block_rows(self) -> int:
        return max(self.records.dot.rows // self.records.digits, 1)

    @property
    def span_bytes(self) -> int:
        return self.block_rows * self.records.digits * self.records.size

    @property
    def step_columns(self) -> int:
        """How many columns one register block covers."""
        return self.records.dot.lanes * self.records.dot.vectors

    def block_bytes(self, depth: Any) -> Any:
        return ceil_div(depth, self.records.span) * self.span_bytes

    def record(self, panel: Value, depth: Value, row: Value) -> Value:
        """The first record of a row."""
        within = row % self.block_rows * (self.records.digits * self.records.size)
        return panel + (row // self.block_rows * self.block_bytes(depth) + within)

    def sweep(
        self,
        panel: Value,
        first: Value,
        end: Value,
        step: Columns,
        store: Callable[[Value, Totals], None],
    ) -> None:
        """Calls `store(row, totals)` for the rows from `first`, which starts a block."""

        def block(row: Value, count: int) -> None:
            store(row, self.multiply(self.record(panel, step.depth, row), count, step))

        panel.f.over_blocks(first, end, self.block_rows, block)

    def multiply(self, record: Value, count: int, step: Columns) -> Totals:
        """One register block: `count` rows by one step of columns."""
        f, records, dot, (w, whole_depth, matrix, first) = (
            record.f,
            self.records,
            self.records.dot,
            step,
        )
        # Past the last tile, a block repeats it.
        places = [
            (matrix * w.tiles + f.minimum(first // TILE + i // TILE, w.tiles - 1), i % TILE)
            for i in range(0, self.step_columns, dot.lanes)
        ]
        codes = [w.codes + tile * w.lines * LINE_BYTES + column * QUAD for tile, column in places]
        grids = [tile * w.groups * TILE + column for tile, column in places]
        zeros = f.value(0, vector(f32, dot.lanes))
        totals = [[Variable(zeros) for _ in places] for _ in range(count)]
        weight_scales = partial(load_floats, w.scales, dtype=self.scale_dtype, lanes=dot.lanes)

        def records_of(span: Value | int) -> list[Value]:
            start = record + span * self.span_bytes
            return [start + i * records.size for i in range(count * records.digits)]

        def accumulate(block: Block, span: Value, depth: int | Value) -> None:
            weights = [column + packed_bytes(span * records.span, self.bits) for column in codes]
            block.accumulate([row + CODES_AT for row in records_of(span)], weights, depth)

        def offsets(code_sums: list[Value]) -> list[Value]:
            """What each row's sums lack, since the weights' codes are not their levels."""
            return code_sums if self.symmetric else [s * dot.weight_offset for s in code_sums]

        def add_scaled(block: Block, code_sums: list[Value], span: Any, unit: float) -> None:
            group = span // (self.weight_group // records.span) if self.weight_group else 0
            for j, grid in enumerate(grid + group * TILE for grid in grids):
                for i, row in enumerate(records_of(span)):
                    sums, scale = block.sums[i][j].value, (row + SCALE_AT).load(f32) * unit
                    if self.has_float_zero_point:
                        zero_point = (w.zero_points + grid * 4).load(zeros.type)
                        sums = sums.to(f32) - zero_point * code_sums[i].to(f32)
                    elif not self.symmetric:
                        zero_point = (w.zero_points + grid).load(vector(i8, dot.lanes))
                        sums -= zero_point.to(i32, signed=False) * code_sums[i]
                    if self.weight_group:
                        scale *= weight_scales(grid)
                    total = totals[i // records.digits][j]
                    total.value = f.multiply_add(sums.to(f32), scale, total.value)

        def add_span(span: Value, depth: int | Value) -> None:
            for table, unit in self.tables:
                code_sums = [(row + SUM_AT).load(i32) for row in records_of(span)]
                block = Block(f, dot, self.bits, offsets(code_sums), table)
                accumulate(block, span, depth)
                add_scaled(block, code_sums, span, unit)

        pack = pack_depth(self.bits)
        packed_depth = ceil_div(whole_depth, pack) * pack
        if records.sums_whole_row:
            ((table, unit),), code_sums = (
                self.tables,
                [(r + SUM_AT).load(i32) for r in records_of(0)],
            )
            block = Block(f, dot, self.bits, offsets(code_sums), table)
            with f.loop(0, packed_depth, records.span) as start:
                accumulate(
                    block, start // records.span, f.minimum(packed_depth - start, records.span)
                )
            if dot.spills:
                lists = [Spills(r + CODES_AT, records.span, self.span_bytes) for r in records_of(0)]
                block.add_spills(lists, codes)
            add_scaled(block, code_sums, 0, unit)
        else:
            whole_spans, rest = packed_depth // records.span, packed_depth % records.span
            with f.loop(0, whole_spans) as span:
                add_span(span, records.span)
            with f.when(rest > 0):
                add_span(whole_spans, rest)
        scales = [1 if self.weight_group else weight_scales(grid) for grid in grids]
        return [[total.value * scale for total, scale in zip(row, scales)] for row in totals]


def _as_digits(levels: Table, most: int) -> tuple[tuple[tuple[int, ...], float], ...]:
    """Splits a table's levels into signed bytes. E2M1's and IQ4's are exact in one."""
    rest, unit = np.array(levels.values), levels.largest / 120
    unit = 1.0 if (rest == rest.round()).all() else unit
    digits: list[tuple[tuple[int, ...], float]] = []
    while len(digits) < most and abs(rest).max() > 1e-9:
        whole = np.round(rest / unit)
        digits.append((tuple((whole + TABLE_ZERO).astype(int).tolist()), unit))
        rest, unit = rest - whole * unit, unit / 254
    return tuple(digits)
