"""The tuned matmul: rounds activations, then shares panels of rows and runs of columns out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import Grid, fake_quantize_rows
from jaxquant.kernels.cpu.product import PANEL_BYTES, Product, Totals
from jaxquant.native.codegen import Value, ceil_div, i32, i64
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for, task_count

# Rounding fewer values is not worth a task.
ROUNDING_TASK = 2**13


def choose_matmul(
    weights: Matrices, activations: Spec | None, precise: bool, static: bool = False
) -> "Matmul | None":
    if product := Product.choose(weights, activations, precise, static):
        return Matmul(product)
    product = Product.choose(weights, None, True, False) if activations else None
    return Matmul(product, activations, static) if product else None


@dataclass(frozen=True)
class Matmul(Kernel):
    """If the codes are offset, one more block holds a row of zeros, whose result is subtracted."""

    product: Product
    # A format that the kernel cannot round to. XLA does, and the kernel keeps all of each value.
    rounded_before: Spec | None = field(default=None, repr=False, compare=False)
    is_static: bool = field(default=False, repr=False, compare=False)

    def __call__(self, x: Array, weights: Matrices, index: Array, grid: Array) -> Array:
        batch, rows, depth = x.shape
        if self.rounded_before:
            x = fake_quantize_rows(
                x, self.rounded_before, Grid(*grid.T) if self.is_static else None
            )
        blocks = ceil_div(rows, self.product.block_rows) + self.product.records.is_offset
        results = (
            jax.ShapeDtypeStruct((batch, rows, weights.columns), jnp.float32),
            jax.ShapeDtypeStruct((batch, blocks * self.product.block_bytes(depth)), jnp.uint8),
        )
        y, _ = self.call(results, x, index, grid, *weights.whole_tiles())
        return y if weights.unit is None else y * weights.unit[index, 0]

    def write_body(self, call: Call) -> None:
        f, product = call.f, self.product
        x, index, grid, *weights = call.arguments(3 + product.operand_count)
        y, scratch = call.results(2)
        p = SimpleNamespace(x=x.data, index=index.data, grid=grid.data, y=y.data)
        product.read_weights(p, weights)
        (p.batch, p.rows, p.depth), p.columns = x.shape(3), y.shape(3)[2]
        p.scratch, p.batch_bytes = scratch.data, scratch.shape(2)[1]
        p.blocks, p.steps = (
            ceil_div(p.rows, product.block_rows),
            ceil_div(p.columns, product.step_columns),
        )
        p.panels = f.minimum(ceil_div(p.batch_bytes, PANEL_BYTES), p.blocks)
        tasks = task_count(call, p.batch * p.rows * p.depth * p.columns)
        p.runs = f.minimum(ceil_div(tasks, p.batch * p.panels), p.steps)
        p.rows_to_round = ceil_div(ROUNDING_TASK, p.depth)

        if product.records.is_offset:
            with f.loop(0, p.batch) as batch:
                out = self._zero_row(p, batch)
                product.records.write_zero_row(p.depth, out, product.span_bytes, p.grid + batch * 8)
        parallel_for(
            call, self.round_task, p, ceil_div(p.batch * p.rows, p.rows_to_round), tasks > 1
        )
        parallel_for(call, self.multiply_task, p, p.batch * p.panels * p.runs, tasks > 1)

    def round_task(self, p: Any, task: Value) -> None:
        first = task * p.rows_to_round
        with p.f.loop(first, p.f.minimum(first + p.rows_to_round, p.batch * p.rows)) as row:
            batch = row // p.rows
            out = self.product.record(p, p.scratch + batch * p.batch_bytes, row % p.rows)
            x, grid = p.x + row * p.depth * 4, p.grid + batch * 8
            self.product.records.write_row(x, p.depth, out, self.product.span_bytes, grid)

    def multiply_task(self, p: Any, task: Value) -> None:
        f, product, lanes = p.f, self.product, self.product.records.dot.lanes
        batch, panel, run = task // p.runs // p.panels, task // p.runs % p.panels, task % p.runs
        first, end = (p.blocks * i // p.panels * product.block_rows for i in (panel, panel + 1))
        with f.loop(p.steps * run // p.runs, p.steps * (run + 1) // p.runs) as step:
            column = step * product.step_columns
            at = (p.index + batch * 4).load(i32).to(i64), column
            offsets: Sequence[Any] = [0] * product.records.dot.vectors
            if product.records.is_offset:
                (offsets,) = product.multiply(p, self._zero_row(p, batch), 1, at)

            def store(row: Value, totals: Totals, is_whole: bool) -> None:
                for j, (offset, *by_row) in enumerate(zip(offsets, *totals)):
                    start = column + j * lanes
                    mask = None if is_whole else f.first_lanes(p.columns - start, lanes)
                    for i, total in enumerate(by_row):
                        out = p.y + ((batch * p.rows + row + i) * p.columns + start) * 4
                        out.store(total - offset, mask)

            def store_either(row: Value, totals: Totals) -> None:
                ways = (partial(store, row, totals, is_whole) for is_whole in (True, False))
                f.either(column + product.step_columns <= p.columns, *ways)

            rows = first, f.minimum(end, p.rows)
            product.sweep(p, p.scratch + batch * p.batch_bytes, rows, at, store_either)

    def _zero_row(self, p: Any, batch: Value) -> Value:
        return p.scratch + (batch * p.batch_bytes + p.blocks * self.product.block_bytes(p.depth))
