"""Tells the attention kernel where each row of its operands lies, whatever their shapes.

The table has one vector for the operands' starts, one for their strides from key to key, and one
for each axis of rows. Each lane belongs to one operand, so a row's offsets are a sum of vectors.
"""

from typing import NamedTuple

import numpy as np

from jaxquant.kernels.attention import AttentionLayout
from jaxquant.native.codegen import Value, Variable, i32, i64, size_of, vector

# The lanes. The first holds an axis's size. A span is the keys that one row of the masks shows.
SIZE, SPAN, RESULT, QUERY, KEY, VALUE, TERMS = range(7)
OFFSETS = vector(i32, 16)
OFFSETS_BYTES = size_of(OFFSETS)
STARTS, KEY_STRIDES, FIRST_AXIS = range(3)


class Arrangement(NamedTuple):
    """A layout's table, with its rows in the order in which the kernel numbers them.

    Attributes:
        heads: How many different sets of keys and values there are.
        rows: How many rows share each.
        spans: How many different rows the masks have.
    """

    table: np.ndarray
    heads: int
    rows: int
    spans: int

    @classmethod
    def of(cls, layout: AttentionLayout) -> "Arrangement":
        table = np.zeros((FIRST_AXIS + len(layout.rows), OFFSETS.count), np.int32)
        for lane, place in enumerate((layout.result, *layout.sources), RESULT):
            table[:, lane] = place.start, place.key, *place.rows
        axes = table[FIRST_AXIS:]
        axes[:, SIZE] = layout.rows
        # Rows that share their keys lie together, and among them those that share their masks.
        shares = [
            (not axis[KEY:TERMS].any(), not axis[TERMS:].any(), -axis[QUERY]) for axis in axes
        ]
        axes[:] = axes[sorted(range(len(axes)), key=shares.__getitem__)]
        heads = rows = spans = 1
        for axis in axes[::-1]:
            size, picks_keys = int(axis[SIZE]), axis[KEY:TERMS].any()
            heads, rows = (heads * size, rows) if picks_keys else (heads, rows * size)
            if axis[TERMS:].any():
                axis[SPAN], spans = spans, spans * size
        table[STARTS, SIZE], table[KEY_STRIDES, SIZE] = rows, layout.length
        return cls(table, heads, rows, spans)


class Geometry(NamedTuple):
    """An `Arrangement`'s table in a kernel, and how many vectors it has."""

    table: Value
    vectors: Value

    @property
    def rows(self) -> Value:
        return lane_of(self.table, STARTS, SIZE)

    @property
    def length(self) -> Value:
        return lane_of(self.table, KEY_STRIDES, SIZE)

    def key_stride(self, lane: int) -> Value:
        return lane_of(self.table, KEY_STRIDES, lane)

    def offsets(self, number: Value, of_span: bool = False) -> Value:
        """Where a row lies in each array, given its number or that of its span."""
        f = number.f
        total, rest = Variable(self.table.load(OFFSETS)), Variable(number.to(i32))
        with f.loop(0, self.vectors - FIRST_AXIS) as from_last:
            axis = (self.table + (self.vectors - 1 - from_last) * OFFSETS_BYTES).load(OFFSETS)
            size, span = axis.lanes()[:RESULT]
            size = f.select(span > 0, size, 1) if of_span else size
            total.value += axis * (rest.value % size)
            rest.value //= size
        return total.value


def lane_of(vectors: Value, number: Value | int, lane: int) -> Value:
    """One lane of one of the `OFFSETS` at an address."""
    return (vectors + (number * OFFSETS_BYTES + 4 * lane)).load(i32).to(i64)
