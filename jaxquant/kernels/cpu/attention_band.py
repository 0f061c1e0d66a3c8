"""Attention's inner loops: a panel of queries meets one band of keys and values after another.

Each row keeps a running softmax, as in FlashAttention (Dao et al., 2022). Its state is the highest
score so far, the sum of the exponentials relative to that, and the values weighted by those.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from jaxquant.kernels.attention import Source
from jaxquant.kernels.cpu.activations import FLOATS, LANES
from jaxquant.kernels.cpu.functions import evaluate, small_exp
from jaxquant.kernels.cpu.transpose import transposed
from jaxquant.kernels.decoding import widen_floats
from jaxquant.kernels.program import Program
from jaxquant.native.codegen import (
    Function,
    Value,
    Variable,
    ceil_div,
    f32,
    i8,
    i32,
    integer,
    vector,
)

BAND = 64
# A panel's rows share the work of reading a band. A block's sums stay in registers.
PANEL_ROWS, BLOCK_ROWS = 96, 6
# A head with at most this many rows is one block.
FEW_ROWS = 8
LINE_BYTES = VECTOR_BYTES = LANES * 4
PEAK_AT, TOTAL_AT, SUMS_AT = (i * VECTOR_BYTES for i in range(3))
LOWEST = float(np.finfo(np.float32).min)

# Where a head's first key or value lies in its source, and how far apart they are.
Vectors = tuple[Value, Value]


@dataclass(frozen=True)
class Reader:
    """Reads a source's elements, `step` apart, as float32.

    Attributes:
        scaled: How many int8 codes share a scale, or zero if there are no codes.
    """

    dtype: str
    step: int
    scaled: int

    @classmethod
    def of(cls, source: Source, step: int) -> "Reader":
        scaled = 0 if source.scale is None else source.array.shape[-1]
        return cls(source.array.dtype.name, step, scaled)

    @property
    def size(self) -> int:
        return np.dtype(self.dtype).itemsize

    def load(
        self, source: Any, start: Value, first: Any, mask: Value | None, lanes: int = LANES
    ) -> Value:
        """Elements from the `first`, counted from position `start` of the array."""
        kind = vector(integer(8 * self.size), lanes)
        address = source.array + (start + first * self.step) * self.size
        stored = address.load_apart(kind, self.step * self.size, mask)
        if self.scaled:
            return stored.to(i32).to(f32) * (source.scale + start // self.scaled * 4).load(f32)
        return widen_floats(stored, "uint8" if self.dtype == "bool" else self.dtype)


class Stack(NamedTuple):
    """A task's floats. Keys are `[feature, key]`, values `[key, feature]`, and the rest by row."""

    queries: Value
    keys: Value
    values: Value
    scores: Value
    shrinks: Value
    states: Value


class Row(NamedTuple):
    """The keys that a row sees, and where its terms start."""

    first: Value
    end: Value
    terms: Sequence[Value]


@dataclass(frozen=True)
class Band:
    """The formats of an `AttentionLayout`, and the loops that run it.

    Attributes:
        result_step: How far apart the result's features lie.
        registers: How many sums of 16 floats the registers hold.
        few_rows: How many rows a head has, if they are one block. Nothing is then copied.
    """

    readers: tuple[Reader, ...]
    scores: Program
    weights: Program
    is_safe: bool
    depth: int
    width: int
    result_step: int
    registers: int
    few_rows: int

    @property
    def block_rows(self) -> int:
        return self.few_rows or BLOCK_ROWS

    @property
    def query_bytes(self) -> int:
        return ceil_div(self.depth, LANES) * VECTOR_BYTES

    @property
    def value_bytes(self) -> int:
        return ceil_div(self.width, LANES) * VECTOR_BYTES

    @property
    def state_bytes(self) -> int:
        return SUMS_AT + self.value_bytes

    def allocate(self, f: Function) -> Stack:
        by_band = BAND * self.query_bytes, BAND * self.value_bytes
        by_block = self.block_rows * BAND * 4, self.block_rows * VECTOR_BYTES
        sizes = PANEL_ROWS * self.query_bytes, *by_band, *by_block, PANEL_ROWS * self.state_bytes
        return Stack(*(f.allocate(i8, size) for size in sizes))

    def terms(
        self, sources: Sequence[Any], starts: Sequence[Value], key: Value, mask: Value | None
    ) -> list[Value]:
        each = zip(self.readers[3:], sources[3:], starts)
        return [reader.load(source, start, key, mask) for reader, source, start in each]

    def score(self, product: Value, terms: Sequence[Value]) -> Value:
        return evaluate(self.scores, [product, *terms])

    def start_row(self, stack: Stack, row: Value, queries: Any, at: Value, bias: Value) -> None:
        """Only where even the highest `bias` is minus infinity does the softmax give NaN."""
        f, state = row.f, stack.states + row * self.state_bytes
        for first, mask in _pieces(f, self.depth):
            query = self.readers[0].load(queries, at, first, mask)
            (stack.queries + (row * self.query_bytes + first * 4)).store(query)
        (state + PEAK_AT).store(
            f.value(LOWEST if self.is_safe else f.minimum(bias, LOWEST), FLOATS)
        )
        for offset in range(TOTAL_AT, self.state_bytes, VECTOR_BYTES):
            (state + offset).store(f.value(0, FLOATS))

    def add(
        self,
        stack: Stack,
        sources: Sequence[Any],
        vectors: Sequence[Vectors],
        keys: tuple[Value, Value],
        rows: Value,
        describe: Callable[[Value], Row],
    ) -> None:
        """Adds the band of `keys` to the states of those of the `rows` that see any of it.

        Rows past those must fill the last block.
        """
        f, (first, end) = rows.f, keys

        def read_value(key: Value, feature: Value | int, mask: Value | None) -> Value:
            start, stride = vectors[1]
            return self.readers[2].load(sources[2], start + (first + key) * stride, feature, mask)

        def values(key: Value, feature: Value) -> Value:
            if not self.few_rows:
                return (stack.values + (key * self.value_bytes + feature * 4)).load(FLOATS)
            mask = f.first_lanes(self.width - feature, LANES) if self.width % LANES else None
            return read_value(key, feature, mask)

        def transposed_keys(feature: Value, key: Value) -> Value:
            return (stack.keys + (feature * BAND + key) * 4).load(FLOATS)

        def prefetch(side: int, base: Value, step: Value) -> None:
            """With few rows memory sets the pace, so each product fetches for the next one."""
            (start, stride), reader = vectors[side], self.readers[1 + side]
            address = sources[1 + side].array + (start + (base + step) * stride) * reader.size
            for offset in range(0, (self.depth, self.width)[side] * reader.size, LINE_BYTES):
                (address + offset).prefetch(level=2)

        def block(top: Value) -> None:
            count = self.block_rows
            own = [describe(top + i) for i in range(count)]
            seen_end = f.minimum(reduce(f.maximum, (row.end for row in own)), end)
            with f.when((reduce(f.minimum, (row.first for row in own)) < end) & (seen_end > first)):
                states = stack.states + top * self.state_bytes
                queries = stack.queries + top * self.query_bytes, self.query_bytes
                scores, sums = (stack.scores, BAND * 4), (states + SUMS_AT, self.state_bytes)
                if self.few_rows:
                    self._dot_keys(stack, sources[1], vectors[0], keys, partial(prefetch, 1, first))
                else:
                    self._product(queries, transposed_keys, (self.depth, BAND), scores)
                with f.loop(0, count) as i:
                    row = stack, i, states + i * self.state_bytes, sources, describe(top + i).terms
                    ways = (partial(self._softmax, *row, first, stop) for stop in (None, seen_end))
                    f.either(first + BAND <= seen_end, *ways)
                sizes = seen_end - first, self.width
                ahead = partial(prefetch, 0, end) if self.few_rows else None
                self._product(scores, values, sizes, sums, ahead, stack.shrinks)

        if self.few_rows:
            block(f.value(0))
            return
        self._read_keys(stack, sources[1], vectors[0], keys)
        with f.loop(0, end - first) as key:
            for feature, mask in _pieces(f, self.width):
                place = stack.values + (key * self.value_bytes + feature * 4)
                place.store(read_value(key, feature, mask))
        with f.loop(0, rows, BLOCK_ROWS) as top:
            block(top)

    def store(self, states: Value, parts: Value, y: Value, at: Value) -> None:
        """Writes a row's result at position `at`, from the states of its parts."""
        f, peak = y.f, Variable((states + PEAK_AT).load(FLOATS))
        offsets = range(TOTAL_AT, self.state_bytes, VECTOR_BYTES)
        total, *sums = running = [Variable((states + offset).load(FLOATS)) for offset in offsets]
        with f.loop(1, parts) as part:
            state = states + part * self.state_bytes
            old, own = peak.value, (state + PEAK_AT).load(FLOATS)
            peak.value = f.maximum(own, old)
            before, added = _shrink(old, peak.value), _shrink(own, peak.value)
            for each, offset in zip(running, offsets):
                each.value = each.value * before + (state + offset).load(FLOATS) * added
        inverse = 1 / total.value.sum()
        for each, (first, mask) in zip(sums, _pieces(f, self.width)):
            # Where `weights` has zeroed a whole row, not even a NaN in its total counts.
            result = f.select(each.value.equals(0), 0, each.value * inverse)
            address = y + (at + first * self.result_step) * 4
            address.store_apart(result, self.result_step * 4, mask)

    def _read_keys(
        self, stack: Stack, source: Any, vectors: Vectors, keys: tuple[Value, Value]
    ) -> None:
        """Transposes square blocks that fit the registers. Past the end, the last key repeats."""
        f, (start, stride), (first, end) = stack.keys.f, vectors, keys
        side = LANES if self.registers > LANES // 2 else LANES // 2

        def transpose(feature: Value, mask: Value | None) -> None:
            starts = (start + f.minimum(key + i, end - 1) * stride for i in range(side))
            block = [self.readers[1].load(source, at, feature, mask, side) for at in starts]
            for i, column in enumerate(transposed(block)):
                (stack.keys + ((feature + i) * BAND + key - first) * 4).store(column)

        with f.loop(first, end, side) as key:
            f.over_lanes(0, self.depth, side, transpose)

    def _dot_keys(
        self,
        stack: Stack,
        source: Any,
        vectors: Vectors,
        keys: tuple[Value, Value],
        prefetch: Callable[[Value], None],
    ) -> None:
        """The scores of few rows, which would not make up for transposing the keys."""
        f, (start, stride), (first, end) = stack.keys.f, vectors, keys
        products = f.allocate(FLOATS, self.few_rows * BAND)
        with f.loop(0, ceil_div(end - first, LANES) * LANES) as key:
            prefetch(key)
            at, sums = start + f.minimum(first + key, end - 1) * stride, dict[int, Value]()
            for feature, mask in _pieces(f, self.depth):
                loaded = self.readers[1].load(source, at, feature, mask)
                for row in range(self.few_rows):
                    query = (stack.queries + (row * self.query_bytes + feature * 4)).load(FLOATS)
                    sums[row] = f.multiply_add(loaded, query, sums.get(row, -0.0))
            for row, total in sums.items():
                (products + (row * BAND + key) * VECTOR_BYTES).store(total)
        with f.loop(0, self.few_rows * BAND, BAND) as top, f.loop(0, end - first, LANES) as key:
            places = (products + (top + key + i) * VECTOR_BYTES for i in range(LANES))
            (stack.scores + (top + key) * 4).store(_sums([at.load(FLOATS) for at in places]))

    def _product(
        self,
        left: tuple[Value, int],
        right: Callable[[Value, Value], Value],
        sizes: tuple[Value | int, int],
        result: tuple[Value, int],
        prefetch: Callable[[Value], None] | None = None,
        shrinks: Value | None = None,
    ) -> None:
        """`result = result * shrinks + left @ right`, in one block's rows.

        `left` and `result` are an address and a stride. `right(row, column)` gives a vector of a
        matrix of these `sizes`.
        """
        f, depth, vectors = left[0].f, sizes[0], ceil_div(sizes[1], LANES)
        count = self.block_rows
        at_once = max(
            n for n in range(1, min(self.registers // count or 1, 4) + 1) if vectors % n == 0
        )
        with f.loop(0, vectors * LANES, at_once * LANES) as start:
            offsets = [start + j * LANES for j in range(at_once)]
            places = [
                [result[0] + (i * result[1] + at * 4) for at in offsets] for i in range(count)
            ]
            sums = [[Variable(f.value(0, FLOATS)) for _ in offsets] for _ in places]
            with f.loop(0, depth) as step:
                if prefetch:
                    prefetch(step)
                loaded = [right(step, at) for at in offsets]
                for i, row in enumerate(sums):
                    factor = (left[0] + i * left[1] + step * 4).load(f32)
                    for total, values in zip(row, loaded):
                        total.value = f.multiply_add(values, factor, total.value)
            for i, (row, row_places) in enumerate(zip(sums, places)):
                for total, place in zip(row, row_places):
                    if shrinks is not None:
                        shrink = (shrinks + i * VECTOR_BYTES).load(FLOATS)
                        total.value = f.multiply_add(place.load(FLOATS), shrink, total.value)
                    place.store(total.value)

    def _softmax(
        self,
        stack: Stack,
        row: Value,
        state: Value,
        sources: Sequence[Any],
        starts: Sequence[Value],
        first: Value,
        end: Value | None,
    ) -> None:
        """Turns a row's products into weights, and notes how much its earlier sums must shrink."""
        f, lanes = row.f, range(0, BAND, LANES)
        places = [stack.scores + (row * BAND + lane) * 4 for lane in lanes]
        masks = [
            None if end is None else f.first_lanes(end - first - lane, LANES) for lane in lanes
        ]
        terms = [
            self.terms(sources, starts, first + lane, mask) for lane, mask in zip(lanes, masks)
        ]

        def within(mask: Value | None, value: Value, otherwise: float) -> Value:
            return value if mask is None else f.select(mask, value, otherwise)

        scores = [
            within(mask, self.score(place.load(FLOATS), own), -math.inf)
            for place, own, mask in zip(places, terms, masks)
        ]
        old, total = (state + PEAK_AT).load(FLOATS), (state + TOTAL_AT).load(FLOATS)
        peak = f.maximum(reduce(f.maximum, scores).largest(), old)
        shrink = _shrink(old, peak)
        total *= shrink
        for score, place, own, mask in zip(scores, places, terms, masks):
            weight = within(mask, small_exp(score - peak), 0)
            total += weight
            place.store(evaluate(self.weights, [weight, *own]))
        (state + PEAK_AT).store(peak)
        (state + TOTAL_AT).store(total)
        (stack.shrinks + row * VECTOR_BYTES).store(shrink)


def _sums(vectors: Sequence[Value]) -> Value:
    """The vector whose lanes are the sums of as many vectors."""
    while (width := len(vectors)) > 1:
        # Each vector holds runs of `width` lanes, which are still to be summed.
        low = [lane for lane in range(2 * LANES) if lane % width < width // 2]
        high = [lane + width // 2 for lane in low]
        vectors = [a.pick(low, b) + a.pick(high, b) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


def _shrink(old: Value, peak: Value) -> Value:
    """The factor for sums relative to `old` to be so to `peak`. Both may be minus infinity."""
    return old.f.select(old.equals(peak), 1, small_exp(old - peak))


def _pieces(f: Function, count: int) -> list[tuple[int, Value | None]]:
    """The first lane of each vector of so many values, and the last one's mask."""
    firsts = range(0, count, LANES)
    left = (count - first for first in firsts)
    return [*zip(firsts, (None if n >= LANES else f.first_lanes(f.value(n), LANES) for n in left))]
