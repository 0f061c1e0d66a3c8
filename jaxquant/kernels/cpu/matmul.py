"""The tuned matmul: rounds activations, then shares panels of rows and runs of tiles out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.matrices_cpu import load_scales
from jaxquant.arrays.packing import QUAD, TILE
from jaxquant.kernels.cpu import activations as rounding
from jaxquant.kernels.cpu import isa
from jaxquant.kernels.cpu.block import LINE_BYTES, Block, pack_depth, packed_bytes
from jaxquant.native.codegen import (
    Value,
    Variable,
    ceil_div,
    f32,
    i8,
    i32,
    i64,
    vector,
)
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for, task_count

# Longer spans of 16-bit codes could overflow an int32 sum, and would save little.
LONGEST_SPAN = 256
# How many float activations share the scale of their digits.
DIGIT_GROUP = 64
# A panel of rounded rows stays in the L2 cache while the weights stream past it.
PANEL_BYTES = 192 * 1024
# Rounding fewer values is not worth a task.
ROUNDING_TASK = 2**13


def choose_matmul(
    weights: Matrices, activations: Spec | None, precise: bool, static: bool = False
) -> "Matmul | None":
    """The kernel for this processor, or None if there is none for these formats."""
    spec, depth = weights.spec, weights.depth
    if spec.levels.dot_dtype != jnp.int8:
        return None
    dot = isa.current().dot(spec.bits)
    weight_group = spec.group_size if spec.group_length(depth) < depth else None
    if activations is None:
        group: int | None = math.gcd(DIGIT_GROUP, weight_group or 0)
        largest_code = 2 ** (8 * dot.code_bytes - 1) - 1
        digits = ceil_div(3 if precise else 2, dot.code_bytes)
    elif activations.levels.dot_dtype == jnp.int8 and (static or activations.lowest_code):
        group = LONGEST_SPAN if static else activations.group_size
        largest_code, digits = activations.levels.zero - 1, 1
    else:
        return None
    span = math.gcd(LONGEST_SPAN, group or 0, weight_group or 0)
    if span % math.lcm(rounding.LANES, pack_depth(spec.bits)):
        return None
    sum_factor = -spec.levels.zero if spec.symmetric else 1
    clips_to = activations if static else None
    records = rounding.Records(dot, span, group, largest_code, digits, sum_factor, clips_to)
    return Matmul(records, spec.bits, weight_group, weights.scale.dtype.name, spec.symmetric)


@dataclass(frozen=True)
class Matmul(Kernel):
    """Rounded rows lie in blocks, `[batch, block, span, row, digit]`, one record each.

    If their codes are offset, one more block holds a row of zeros, whose result is subtracted.
    """

    records: rounding.Records
    bits: int
    weight_group: int | None
    scale_dtype: str
    symmetric: bool

    def __call__(self, x: Array, weights: Matrices, index: Array, grid: Array) -> Array:
        batch, rows, depth = x.shape
        blocks, spans = ceil_div(rows, self.block_rows), ceil_div(depth, self.records.span)
        results = (
            jax.ShapeDtypeStruct((batch, rows, weights.columns), jnp.float32),
            jax.ShapeDtypeStruct(
                (batch, blocks + self.records.is_offset, spans, self.span_bytes), jnp.uint8
            ),
        )
        return self.call(results, x, index, grid, *whole_tiles(weights))[0]

    @property
    def block_rows(self) -> int:
        return max(self.records.dot.rows // self.records.digits, 1)

    @property
    def span_bytes(self) -> int:
        return self.block_rows * self.records.digits * self.records.size

    @property
    def step_tiles(self) -> int:
        """How many tiles one register block covers."""
        return self.records.dot.lanes * self.records.dot.vectors // TILE

    def write_body(self, call: Call) -> None:
        p = _Problem(self, call)
        rows = p.batch * p.rows
        share = p.tasks > 1
        if self.records.is_offset:
            with p.f.loop(0, p.batch) as batch:
                out = p.records(batch, p.blocks * self.block_rows)
                self.records.write_zero_row(p.depth, out, self.span_bytes, p.grid + batch * 8)
        parallel_for(call, self.round_task, p, ceil_div(rows, p.rows_to_round), share)
        parallel_for(call, self.multiply_task, p, p.batch * p.panels * p.runs, share)

    def round_task(self, p: "_Problem", task: Value) -> None:
        first = task * p.rows_to_round
        with p.f.loop(first, p.f.minimum(first + p.rows_to_round, p.batch * p.rows)) as row:
            out = p.records(row // p.rows, row % p.rows)
            x, grid = p.x + row * p.depth * 4, p.grid + row // p.rows * 8
            self.records.write_row(x, p.depth, out, self.span_bytes, grid)

    def multiply_task(self, p: "_Problem", task: Value) -> None:
        f = p.f
        batch, panel, run = task // p.runs // p.panels, task // p.runs % p.panels, task % p.runs
        first_row, end_row = (
            p.blocks * i // p.panels * self.block_rows for i in (panel, panel + 1)
        )
        end_row = f.minimum(end_row, p.rows)
        with f.loop(p.steps * run // p.runs, p.steps * (run + 1) // p.runs) as step:
            row, tile = Variable(first_row), step * self.step_tiles
            offsets: Sequence[Any] = [0] * self.records.dot.vectors
            if self.records.is_offset:
                (offsets,) = self.multiply_block(p, batch, p.blocks * self.block_rows, 1, tile)
            # Whole blocks first, then ever smaller ones for the rows left over.
            for count in (self.block_rows >> i for i in range(self.block_rows.bit_length())):
                with f.loop_while(partial(lambda n, row: row.value + n <= end_row, count, row)):
                    totals = self.multiply_block(p, batch, row.value, count, tile)
                    totals = [[t - offset for t, offset in zip(each, offsets)] for each in totals]
                    self.store_block(p, batch, row.value, tile, totals)
                    row.value += count

    def multiply_block(
        self, p: "_Problem", batch: Value, row: Value, count: int, tile: Value
    ) -> list[list[Value]]:
        """The results of one register block, for `count` rows."""
        f, records, dot = p.f, self.records, self.records.dot
        floats = vector(f32, dot.lanes)
        first_tile = (p.index + batch * 4).load(i32).to(i64) * p.tiles
        # Past the last tile, a block repeats it and stores nothing.
        places = [
            (first_tile + f.minimum(tile + column // TILE, p.tiles - 1), column % TILE)
            for column in range(0, dot.lanes * dot.vectors, dot.lanes)
        ]
        codes = [p.codes + t * p.lines * LINE_BYTES + column * QUAD for t, column in places]
        grids = [t * p.groups * TILE + column for t, column in places]
        totals = [[Variable(f.value(0, floats)) for _ in places] for _ in range(count)]
        first_record = p.records(batch, row)

        def add_span(span: Value, depth: int | Value) -> None:
            start = first_record + span * self.span_bytes
            rows = [start + i * records.size for i in range(count * records.digits)]
            code_sums = [(record + rounding.SUM_AT).load(i32) for record in rows]
            block = Block(f, dot, self.bits, code_sums if self.symmetric else [0] * len(rows))
            block.accumulate(
                [record + rounding.CODES_AT for record in rows],
                [column + packed_bytes(span * records.span, self.bits) for column in codes],
                depth,
                prefetch=True,
            )
            group = span // (self.weight_group // records.span) if self.weight_group else 0
            for j, grid in enumerate(grids):
                at = grid + group * TILE
                for i, record in enumerate(rows):
                    sums = block.sums[i][j].value
                    if not self.symmetric:
                        zero_point = (p.zero_points + at).load(vector(i8, dot.lanes))
                        sums -= zero_point.to(i32, signed=False) * code_sums[i]
                    scale = (record + rounding.SCALE_AT).load(f32)
                    if self.weight_group:
                        scale = scale * self.load_scales(p.scales, at)
                    total = totals[i // records.digits][j]
                    total.value = f.multiply_add(sums.to(f32), scale, total.value)

        whole_spans, rest = p.depth // records.span, p.depth % records.span
        with f.loop(0, whole_spans) as span:
            add_span(span, records.span)
        with f.when(rest > 0):
            add_span(whole_spans, ceil_div(rest, pack_depth(self.bits)) * pack_depth(self.bits))

        scales = [1 if self.weight_group else self.load_scales(p.scales, grid) for grid in grids]
        return [[total.value * scale for total, scale in zip(each, scales)] for each in totals]

    def store_block(
        self, p: "_Problem", batch: Value, row: Value, tile: Value, totals: list[list[Value]]
    ) -> None:
        f, lanes = p.f, self.records.dot.lanes

        def store(is_whole: bool) -> None:
            for j, by_row in enumerate(zip(*totals)):
                column = tile * TILE + j * lanes
                mask = None if is_whole else f.first_lanes(p.columns - column, lanes)
                for i, total in enumerate(by_row):
                    (p.y + ((batch * p.rows + row + i) * p.columns + column) * 4).store(total, mask)

        is_whole = (tile + self.step_tiles) * TILE <= p.columns
        f.either(is_whole, partial(store, True), partial(store, False))

    def load_scales(self, scales: Value, at: Value) -> Value:
        return load_scales(scales, at, self.scale_dtype, self.records.dot.lanes)


class _Problem:
    """A call's operands and sizes, and how its work is cut into tasks."""

    def __init__(self, kernel: Matmul, call: Call) -> None:
        self.f, self.kernel = call.f, kernel
        x, index, grid, codes, scales, *zero_points = call.arguments(5 if kernel.symmetric else 6)
        y, scratch = call.results(2)
        self.x, self.index, self.y, self.scratch = x.data, index.data, y.data, scratch.data
        self.grid, self.codes, self.scales = grid.data, codes.data, scales.data
        self.zero_points = (zero_points or [scales])[0].data
        self.batch, self.rows, self.depth = x.shape(3)
        _, self.tiles, self.lines = codes.shape(3)
        self.groups, self.columns = scales.shape(3)[2], y.shape(3)[2]
        self.blocks, self.spans = ceil_div(self.rows, kernel.block_rows), scratch.shape(3)[2]

        f, block_bytes = call.f, self.spans * kernel.span_bytes
        self.rows_to_round = ceil_div(ROUNDING_TASK, self.depth)
        self.steps = ceil_div(self.tiles, kernel.step_tiles)
        self.panels = f.minimum(ceil_div(self.blocks * block_bytes, PANEL_BYTES), self.blocks)
        self.tasks = task_count(call, self.batch * self.rows * self.depth * self.columns)
        self.runs = f.minimum(ceil_div(self.tasks, self.batch * self.panels), self.steps)

    def records(self, batch: Value, row: Value) -> Value:
        """The first record of a row."""
        kernel = self.kernel
        block = batch * (self.blocks + int(kernel.records.is_offset)) + row // kernel.block_rows
        within = row % kernel.block_rows * (kernel.records.digits * kernel.records.size)
        return self.scratch + (block * self.spans * kernel.span_bytes + within)


def whole_tiles(weights: Matrices) -> Sequence[Array]:
    """The arrays of `weights`, with a scale for each column and a lone narrow tile padded."""
    count, tiles, _, line_bytes = weights.codes.shape
    width = line_bytes // QUAD
    parts = [weights.codes] + [
        jnp.broadcast_to(part, (count, tiles, part.shape[2], width))
        for part in jax.tree.leaves((weights.scale, weights.zero_point))
    ]
    if width == TILE:
        return parts
    return [jnp.pad(p, [(0, 0)] * 3 + [(0, p.shape[3] // width * (TILE - width))]) for p in parts]
