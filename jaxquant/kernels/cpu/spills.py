"""Keeps a byte multiply exact although it adds neighbouring products in 16 bits, as AVX2's does.

Weight codes are at most 255, so a pair cannot saturate if its two activation codes sum to at most
128 either way. In a rotated row only about three quads in a hundred have a pair that does. Such a
quad *spills* its first and last code to a list, which is multiplied after the rest of the row.

An entry is those two bytes, then the quad's number in 16 bits. Each record has room for one entry
for each of its quads, and the list runs on from one record's room to the next one's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from jaxquant.arrays.tiles import QUAD
from jaxquant.native.codegen import Value, Variable, i1, i8, i16, i32, i64, integer, vector

LARGEST_PAIR = 128
COUNT_BYTES = ENTRY_BYTES = 4
# The two codes of a quad that stay.
MIDDLE = 0x00FFFF00


def room(span: int) -> int:
    """The bytes that follow a record's codes."""
    return COUNT_BYTES + span // QUAD * ENTRY_BYTES


class Spills(NamedTuple):
    """The list of a row whose `codes` lie in spans, `stride` bytes apart."""

    codes: Value
    span: int
    stride: int

    def write(self, depth: Value) -> None:
        """Takes the spills out of the codes."""
        f, quads, count = depth.f, self.span // QUAD, Variable(depth.f.value(0))
        with f.loop(0, depth, self.span) as start:
            codes = self.codes + start // self.span * self.stride
            pairs = codes.load(vector(i16, 2 * quads))
            sums = f.emit("ashr", *f.unify(pairs << 8, 8)) + f.emit("ashr", *f.unify(pairs, 8))
            is_large = ((sums > LARGEST_PAIR) | (sums < -LARGEST_PAIR)).to(i16).view(i32).differs(0)
            is_large &= f.first_lanes((depth - start + (QUAD - 1)) // QUAD, quads)
            left = Variable(f.emit("bitcast", is_large, integer(quads)))
            with f.loop_while(lambda: left.value.differs(0)):
                at = f.intrinsic("cttz", left.value.type, left.value, f.value(1, i1)).to(i64)
                quad, entry = codes + at * QUAD, self._entry(count.value)
                entry.store(f.join([quad.load(i8), (quad + 3).load(i8)]))
                (entry + 2).store((start // QUAD + at).to(i16))
                quad.store(quad.load(i32) & MIDDLE)
                left.value &= left.value - 1
                count.value += 1
        (self.codes + self.span).store(count.value.to(i32))

    @contextmanager
    def each(self, lanes: int) -> Iterator[tuple[Value, Value]]:
        """A loop over the quads' numbers, and their spilled codes in each of so many lanes."""
        with self.codes.f.loop(0, (self.codes + self.span).load(i32).to(i64)) as position:
            entry = self._entry(position)
            codes = entry.load(i16).splat(2 * lanes).view(i32) & ~MIDDLE
            yield (entry + 2).load(i16).to(i64), codes

    def _entry(self, position: Value) -> Value:
        record, within = position // (self.span // QUAD), position % (self.span // QUAD)
        return self.codes + (
            record * self.stride + within * ENTRY_BYTES + (self.span + COUNT_BYTES)
        )
