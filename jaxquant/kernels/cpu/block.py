"""The inner loop: a register block of integer sums, over packed weights."""

from collections.abc import Sequence
from typing import Any

from jaxquant.arrays.tiles import LINE_BYTES, QUAD, TILE, pack_depth, pack_shape, recut
from jaxquant.kernels.cpu.isa import Dot
from jaxquant.kernels.cpu.spills import Spills
from jaxquant.native.codegen import Function, Value, Variable, i8, i32, vector

# The depth that is unrolled, and after which a narrow dot's sums are widened.
UNROLLED_DEPTH = 32

PREFETCH_BYTES = 2048


def packed_bytes(depth: Any, bits: int) -> Any:
    """The bytes that a whole number of packs takes in one tile."""
    return depth * (TILE * bits // 8)


class Block:
    """int32 sums for some rows of activations by `dot.vectors` vectors of columns."""

    def __init__(
        self, f: Function, dot: Dot, bits: int, initial: Sequence[Any], table: Sequence[int]
    ) -> None:
        """Each row starts from its scalar in `initial`. A `table` says what the codes stand for."""
        self.f, self.dot, self.bits, self.table = f, dot, bits, table
        self.ints = vector(i32, dot.lanes)
        self.sums = [
            [Variable(f.value(start, self.ints)) for _ in range(dot.vectors)] for start in initial
        ]

    def accumulate(
        self, rows: Sequence[Value], weights: Sequence[Value], depth: int | Value
    ) -> None:
        """Adds `depth` products, a whole number of packs, to each sum.

        `rows` points to each row's codes, and `weights` to each vector's part of a line.
        """
        if isinstance(depth, int) and depth <= UNROLLED_DEPTH:
            self._unrolled(rows, weights, 0, depth, prefetch=True)
            return
        whole = depth // UNROLLED_DEPTH * UNROLLED_DEPTH
        with self.f.loop(0, whole, UNROLLED_DEPTH) as start:
            self._unrolled(rows, weights, start, UNROLLED_DEPTH, prefetch=True)
        with self.f.loop(whole, depth, pack_depth(self.bits)) as start:
            self._unrolled(rows, weights, start, pack_depth(self.bits), prefetch=False)

    def add_spills(self, rows: Sequence[Spills], weights: Sequence[Value]) -> None:
        """Adds the products that `accumulate` did not find among each row's codes."""
        for spills, cells in zip(rows, self.sums):
            with spills.each(self.dot.lanes) as (quad, codes):
                for cell, column in zip(cells, weights):
                    line = (column + quad * LINE_BYTES).load(self.ints)
                    cell.value = self.dot.add(cell.value, line, codes)

    def _unrolled(
        self,
        rows: Sequence[Value],
        weights: Sequence[Value],
        start: Any,
        depth: int,
        prefetch: bool,
    ) -> None:
        dot = self.dot
        rows = [row + start * dot.code_bytes for row in rows]
        weights = [column + packed_bytes(start, self.bits) for column in weights]
        sums = [[cell.value for cell in row] for row in self.sums]
        for first in range(0, depth, pack_depth(self.bits)):
            packs = [column + packed_bytes(first, self.bits) for column in weights]
            for pack in packs[:: TILE // dot.lanes] if prefetch else ():
                for line in range(pack_shape(self.bits)[1]):
                    (pack + (PREFETCH_BYTES + line * LINE_BYTES)).prefetch()
            # Each step pairs 32 bits of every row with one operand for every vector.
            for step, operands in enumerate(zip(*map(self._operands, packs))):
                add = dot.add if first or step else dot.begin
                for row, row_sums in zip(rows, sums):
                    codes = (row + (first * dot.code_bytes + 4 * step)).load(i32).splat(dot.lanes)
                    row_sums[:] = [add(s, w, codes) for s, w in zip(row_sums, operands)]
        for cells, row_sums in zip(self.sums, sums):
            for cell, new in zip(cells, row_sums):
                cell.value = dot.end(cell.value, new)

    def _operands(self, pack: Value) -> list[Value]:
        line_type = vector(i8, self.dot.lanes * QUAD)
        lines = [(pack + i * LINE_BYTES).load(line_type) for i in range(pack_shape(self.bits)[1])]
        quads = recut(lines, 8, self.bits)
        if self.table:
            quads = [self.dot.look_up(self.table, quad) for quad in quads]
        return [operand for quad in quads for operand in self.dot.weights(quad.view(i32))]
