"""The matmul's inner loops, which are slow to compile, and so are shared by all of its kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from llvmlite import ir

from jaxquant.kernels.cpu.panel import Columns, IntegerProduct, Totals
from jaxquant.kernels.decoding import Tiles
from jaxquant.native.codegen import Function, Value, i64, pointer, void
from jaxquant.native.kernel import Routine


@dataclass(frozen=True)
class Sweep(Routine):
    """Writes the sums of a block of rows and columns of one batch.

    If the codes are offset, the result of a row of zeros is subtracted.
    """

    product: IntegerProduct

    def call(
        self,
        weights: Tiles,
        matrix: Value,
        depth: Value,
        panel: Value,
        zero_row: Value,
        y: Value,
        stride: Value | int,
        rows: tuple[Value | int, Value],
        columns: tuple[Value, Value],
    ) -> None:
        """`rows` start at a block and `columns` at a step. `stride` is that of `y`, in floats."""
        y.f.call(
            self.name, void, *weights, panel, zero_row, y, depth, stride, matrix, *rows, *columns
        )

    def write(self, module: ir.Module) -> None:
        f = Function(module, self.name, ([pointer] * 3 + [i64] * 3) * 2 + [i64] * 4)
        weights, (rows, zero_row, y) = Tiles(*f.arguments[:6]), f.arguments[6:9]
        depth, stride, matrix, first, end, left, right = f.arguments[9:]
        product, width, dot = self.product, self.product.step_columns, self.product.records.dot
        with f.loop(left, right, width) as column:
            step = Columns(weights, depth, matrix, column)
            offsets: Sequence[Value | int] = [0] * dot.vectors
            if product.records.is_offset:
                (offsets,) = product.multiply(zero_row, 1, step)

            def store(row: Value, totals: Totals, is_whole: bool) -> None:
                for j, (offset, *by_row) in enumerate(zip(offsets, *totals)):
                    start = column + j * dot.lanes
                    mask = None if is_whole else f.first_lanes(right - start, dot.lanes)
                    for i, total in enumerate(by_row):
                        (y + ((row + i) * stride + start) * 4).store(total - offset, mask)

            def store_either(row: Value, totals: Totals) -> None:
                ways = (partial(store, row, totals, is_whole) for is_whole in (True, False))
                f.either(column + width <= right, *ways)

            product.sweep(rows, first, end, step, store_either)
        f.finish()
