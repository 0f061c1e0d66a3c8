"""Attention on a CPU: which rows share keys, which keys they see, and how threads share them."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.kernels.attention import AttentionLayout, Source
from jaxquant.kernels.cpu import isa
from jaxquant.kernels.cpu.activations import FLOATS, LANES
from jaxquant.kernels.cpu.attention_band import BAND, FEW_ROWS, PANEL_ROWS, Band, Reader, Row
from jaxquant.kernels.cpu.attention_geometry import (
    KEY,
    OFFSETS,
    OFFSETS_BYTES,
    QUERY,
    RESULT,
    SPAN,
    TERMS,
    VALUE,
    Arrangement,
    Geometry,
    lane_of,
)
from jaxquant.kernels.cpu.panel import FLOAT_COST
from jaxquant.native.codegen import Value, Variable, ceil_div, f32, i8, i32, i64, vector
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for, task_count

WIDEST_HEAD = 256
# A key is hidden if its bias is so far below its row's best that no real score makes up for it.
HIDING_GAP = 1e8
# With fewer panels than this, their keys are cut into parts too, so that all threads have work.
FEWEST_TASKS = 16
# A part is worth its own sums if it has this many keys.
SHORTEST_PART = 8 * BAND
# Reading a key costs about as much as this many rows.
READING_ROWS = 8

# A span is the first key that a row sees, the end of those, and the highest of their biases.
SPAN_BYTES = 12


def can_attend(_: Any, sources: list[Source], layout: AttentionLayout, **settings: Any) -> bool:
    """Keys or values whose features lie apart are gathered, which only many rows make up for."""
    _, key, value, *_ = layout.sources
    sharing = math.prod(
        n for n, *strides in zip(layout.rows, key.rows, value.rows) if not any(strides)
    )
    is_quick = key.feature == value.feature == 1 or sharing >= PANEL_ROWS
    fits = max(layout.depth, layout.width) <= WIDEST_HEAD and QUERY + len(sources) <= OFFSETS.count
    sizes = settings["result"].size, *(source.array.size for source in sources)
    return is_quick and fits and max(sizes) < 2**31


def attend(
    _: Any, sources: list[Source], layout: AttentionLayout, result: Any, **settings: Any
) -> list[Array]:
    table, heads, rows, spans = Arrangement.of(layout)
    steps = [place.feature for place in layout.sources[:3]]
    steps += [place.key for place in layout.sources[3:]]
    readers = tuple(map(Reader.of, sources, steps))
    sizes = layout.depth, layout.width, layout.result.feature, isa.current().float_rows
    few_rows = rows if rows <= FEW_ROWS else 0
    band = Band(readers, layout.scores, layout.weights, layout.is_safe, *sizes, few_rows)
    panels = heads * ceil_div(rows, PANEL_ROWS)
    parts = max(min(FEWEST_TASKS // panels, layout.length // SHORTEST_PART), 1)
    types = [
        jax.ShapeDtypeStruct(result.shape, jnp.float32),
        jax.ShapeDtypeStruct((spans, SPAN_BYTES), jnp.uint8),
        jax.ShapeDtypeStruct((heads, rows * (parts > 1), parts, band.state_bytes), jnp.uint8),
    ]
    y, _, _ = Attention(band).call(types, table, sources)
    return [y.astype(result.dtype)]


class Job(NamedTuple):
    """A head's `rows` share its keys. They are cut into panels, and a panel's keys into `parts`.

    Attributes:
        sources: A `Source` of addresses for each.
        states: The sums of each row's parts, if there are several.
    """

    geometry: Geometry
    sources: list[Any]
    y: Value
    spans: Value
    span_count: Value
    states: Value
    rows: Value
    length: Value
    parts: Value
    tasks: Value


@dataclass(frozen=True)
class Attention(Kernel):
    """First finds the span of keys that each row of the masks lets through. It reads no others."""

    band: Band

    def write_body(self, call: Call) -> None:
        f, band, (table,) = call.f, self.band, call.arguments(1)
        form = [Source(0, 0 if reader.scaled else None) for reader in band.readers]  # type: ignore
        sources, (y, spans, states) = call.addresses(jax.tree.structure(form)), call.results(3)
        geometry = Geometry(table.data, *table.shape(1))
        (span_count,), (heads, _, most_parts) = spans.shape(1), states.shape(3)
        rows, length = geometry.rows, geometry.length
        tasks = f.minimum(task_count(call, span_count * length * FLOAT_COST), span_count)
        arrays = geometry, sources, y.data, spans.data, span_count, states.data
        job = Job(*arrays, rows, length, most_parts, tasks)
        parallel_for(call, self.span_task, job, tasks, tasks > 1)

        longest = Variable(f.value(0))
        with f.loop(0, span_count) as number:
            first, end = _read_span(spans.data + number * SPAN_BYTES)
            longest.value = f.maximum(longest.value, end - first)
        parts = f.maximum(f.minimum(most_parts, longest.value // SHORTEST_PART), 1)
        job = job._replace(parts=parts)
        work = heads * (rows + READING_ROWS) * longest.value * (band.depth + band.width)
        count = heads * ceil_div(rows, PANEL_ROWS) * job.parts
        parallel_for(call, self.panel_task, job, count, task_count(call, work * FLOAT_COST) > 1)
        with f.when(job.parts > 1), f.loop(0, heads * rows) as row:
            own = job.states + row * job.parts * band.state_bytes
            band.store(own, job.parts, job.y, job.geometry.offsets(row).lanes()[RESULT].to(i64))

    def span_task(self, job: Job, task: Value) -> None:
        f = task.f
        with f.loop(*(job.span_count * i // job.tasks for i in (task, task + 1))) as number:
            offsets = [
                at.to(i64) for at in job.geometry.offsets(number, of_span=True).lanes()[TERMS:]
            ]

            def bias(key: Value, mask: Value | None) -> Value:
                terms = self.band.terms(job.sources, offsets, key, mask)
                value = self.band.score(f.value(0, FLOATS), terms)
                return value if mask is None else f.select(mask, value, -math.inf)

            highest = Variable(f.value(-math.inf, FLOATS))
            first, end = Variable(job.length), Variable(f.value(0))

            def find_highest(key: Value, mask: Value | None) -> None:
                highest.value = f.maximum(bias(key, mask), highest.value)

            def find_ends(key: Value, mask: Value | None) -> None:
                with f.when((bias(key, mask) < top - HIDING_GAP).reduce("and") ^ 1):
                    first.value = f.minimum(first.value, key)
                    end.value = f.minimum(key + LANES, job.length)

            f.over_lanes(0, job.length, LANES, find_highest)
            top = highest.value.largest()
            f.over_lanes(0, job.length, LANES, find_ends)
            for i, field in enumerate((first.value.to(i32), end.value.to(i32), top)):
                (job.spans + (number * SPAN_BYTES + 4 * i)).store(field)

    def panel_task(self, job: Job, task: Value) -> None:
        f, band, panels = task.f, self.band, ceil_div(job.rows, PANEL_ROWS)
        # Under a causal mask the last rows see most keys, so they go first.
        head, panel = task // job.parts // panels, panels - 1 - task // job.parts % panels
        top, part = head * job.rows + panel * PANEL_ROWS, task % job.parts
        count = f.minimum(job.rows - panel * PANEL_ROWS, PANEL_ROWS)
        stack, offsets = band.allocate(f), f.allocate(OFFSETS, PANEL_ROWS)

        offset = partial(lane_of, offsets)

        def describe(row: Value) -> Row:
            terms = [offset(row, lane) for lane in range(TERMS, QUERY + len(job.sources))]
            return Row(*_read_span(job.spans + offset(row, SPAN) * SPAN_BYTES), terms)

        first, end = Variable(job.length), Variable(f.value(0))
        # The last row repeats to fill its block.
        with f.loop(0, ceil_div(count, band.block_rows) * band.block_rows) as row:
            (offsets + row * OFFSETS_BYTES).store(
                job.geometry.offsets(top + f.minimum(row, count - 1))
            )
            own, highest = describe(row), job.spans + (offset(row, SPAN) * SPAN_BYTES + 8)
            first.value = f.minimum(first.value, own.first)
            end.value = f.maximum(end.value, own.end)
            band.start_row(stack, row, job.sources[0], offset(row, QUERY), highest.load(f32))

        bands = ceil_div(end.value - first.value, BAND)
        start, stop = (first.value + bands * i // job.parts * BAND for i in (part, part + 1))
        vectors = [
            (offset(f.value(0), lane), job.geometry.key_stride(lane)) for lane in (KEY, VALUE)
        ]
        with f.loop(start, stop, BAND) as key:
            keys = key, f.minimum(key + BAND, end.value)
            band.add(stack, job.sources, vectors, keys, count, describe)

        with f.loop(0, count) as row:
            state = stack.states + row * band.state_bytes
            kept = job.states + ((top + row) * job.parts + part) * band.state_bytes
            f.either(
                job.parts > 1,
                lambda: kept.store(state.load(vector(i8, band.state_bytes))),
                lambda: band.store(state, f.value(1), job.y, offset(row, RESULT)),
            )


def _read_span(span: Value) -> tuple[Value, Value]:
    return span.load(i32).to(i64), (span + 4).load(i32).to(i64)
