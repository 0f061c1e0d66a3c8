"""CPU kernels to quantize and dequantize `Matrices`, which training does in every step."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.arrays.matrices import Matrices, quantized_types
from jaxquant.arrays.packing import TILED, Packing
from jaxquant.arrays.rounding import (
    ERROR_RESOLUTION,
    NOISE_BITS,
    SMALLEST_SCALE,
    noise_bits,
    search_factors,
)
from jaxquant.arrays.spec import Spec
from jaxquant.arrays.tiles import LINE_BYTES, QUAD, TILE, pack_depth, pack_shape, recut
from jaxquant.kernels.decoding import TileDecoder, Tiles, whole_tiles
from jaxquant.native.codegen import Value, Variable, ceil_div, f32, i16, i32, vector
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import SMALLEST_PASS, Kernel
from jaxquant.native.threads import parallel_for

FLOATS, INTS = vector(f32, TILE), vector(i32, TILE)
# A task takes this many tiles, so that it reads long runs of each row.
TASK_TILES = 16
TASK_ROWS = 128


class Job(NamedTuple):
    """`floats` is `[matrix, depth, column]`."""

    floats: Value
    weights: Tiles
    depth: Value
    columns: Value
    seed: Value | None = None


def can_quantize(w: Array, seed: Array | None, spec: Spec, packing: Packing) -> bool:
    is_plain = spec.symmetric and not (spec.learn or spec.per_tensor)
    # A search's sums of squares are exact in float32 for groups up to this size.
    is_plain &= not spec.search or 0 < (spec.group_size or 0) <= 1024
    fits = is_plain and spec.has_whole_packs and spec.levels.fits_int8 and packing == TILED
    fits = fits and spec.scale_dtype != jnp.float16
    return fits and w.shape[2] >= TILE and w.size >= SMALLEST_PASS


def quantize(w: Array, seed: Array | None, spec: Spec, packing: Packing) -> list[Array]:
    results = quantized_types(w, seed, spec, packing)
    return Quantize(spec, seed is not None).call(results, w, seed)


def can_dequantize(m: Matrices, wait: Array | None) -> bool:
    fits = m.packing == TILED and m.spec.has_whole_packs and m.columns >= TILE
    return fits and m.count * m.depth * m.columns >= SMALLEST_PASS


def dequantize(m: Matrices, wait: Array | None) -> list[Array]:
    if m.unit is not None:
        m = replace(m, scale=m.scale.astype(jnp.float32) * m.unit, unit=None)
    result = jax.ShapeDtypeStruct((m.count, m.depth, m.columns), jnp.float32)
    return Dequantize(TileDecoder.of(m)).call([result], whole_tiles(m), wait)


@dataclass(frozen=True)
class Dequantize(Kernel):
    decoder: TileDecoder

    def write_body(self, call: Call) -> None:
        weights, (out,) = Tiles.read(call, bool(self.decoder.zero_point_dtype)), call.results(1)
        count, depth, columns = out.shape(3)
        tasks = count * ceil_div(depth, TASK_ROWS)
        parallel_for(call, self.task, Job(out.data, weights, depth, columns), tasks, tasks > 1)

    def task(self, job: Job, task: Value) -> None:
        f, bands = task.f, ceil_div(job.depth, TASK_ROWS)
        matrix, top = task // bands, task % bands * TASK_ROWS
        with (
            f.loop(
                top, f.minimum(top + TASK_ROWS, job.depth), pack_depth(self.decoder.spec.bits)
            ) as row,
            f.loop(0, job.weights.tiles) as number,
        ):
            values = self.decoder.values(job.weights, matrix * job.weights.tiles + number, row)
            out = job.floats + ((matrix * job.depth + row) * job.columns + number * TILE) * 4

            def store(is_whole: bool) -> None:
                for i, value in enumerate(values):
                    room = f.select(row + i < job.depth, job.columns - number * TILE, 0)
                    mask = None if is_whole else f.first_lanes(room, TILE)
                    (out + i * job.columns * 4).store(value, mask)

            is_whole = (row + len(values) <= job.depth) & ((number + 1) * TILE <= job.columns)
            f.either(is_whole, partial(store, True), partial(store, False))


@dataclass(frozen=True)
class Quantize(Kernel):
    spec: Spec
    stochastic: bool

    def write_body(self, call: Call) -> None:
        (w, *seed), (codes, scales) = call.arguments(1 + self.stochastic), call.results(2)
        (count, depth, columns), (_, tiles, lines) = w.shape(3), codes.shape(3)
        weights = Tiles(codes.data, scales.data, scales.data, tiles, lines, scales.shape(3)[2])
        job = Job(w.data, weights, depth, columns, seed[0].data.load(i32) if seed else None)
        tasks = count * ceil_div(tiles, TASK_TILES)
        parallel_for(call, self.task, job, tasks, tasks > 1)

    def task(self, job: Job, task: Value) -> None:
        f = task.f
        chunks = ceil_div(job.weights.tiles, TASK_TILES)
        matrix, first = task // chunks, task % chunks * (TASK_TILES * TILE)
        end = f.minimum(first + TASK_TILES * TILE, job.columns)
        # For each column: its largest magnitude, and the reciprocal of its scale.
        peaks, inverses = (f.allocate(FLOATS, TASK_TILES) + first * -4 for _ in range(2))
        length = self.spec.group_size or job.depth
        quads, lines = pack_shape(self.spec.bits)

        def position(row: Value, column: Value) -> Value:
            return (matrix * job.depth + row) * job.columns + column

        def tile(column: Value) -> Value:
            return matrix * job.weights.tiles + column // TILE

        with f.loop(0, job.weights.groups) as group:
            top, bottom = group * length, f.minimum((group + 1) * length, job.depth)
            with f.loop(first, end, TILE) as column:
                (peaks + column * 4).store(f.value(0, INTS))
            with f.loop(top, bottom) as row:

                def widen(column: Value, mask: Value | None) -> None:
                    # As integers, magnitudes keep their order and NaN is the largest.
                    bits = (job.floats + position(row, column) * 4).load(INTS, mask) & 0x7FFFFFFF
                    largest = peaks + column * 4
                    largest.store(f.maximum(largest.load(INTS), bits))

                f.over_lanes(first, end, TILE, widen)
            with f.loop(first, end, TILE) as column:
                peak = (peaks + column * 4).load(FLOATS)
                if self.spec.search:
                    rows = (job.floats + position(top, column) * 4, job.columns * 4, bottom - top)
                    scale = self._search(peak, *rows, f.first_lanes(end - column, TILE))
                else:
                    scale = self._storable(peak * (1 / self.spec.levels.largest))
                at = (tile(column) * job.weights.groups + group) * TILE
                stored = (scale.view(i32) >> 16).to(i16) if self.spec.group_size else scale
                (job.weights.scales + at * (2 if self.spec.group_size else 4)).store(stored)
                (inverses + column * 4).store(1 / scale)
            with f.loop(top, bottom, quads * QUAD) as row:

                def pack(column: Value, mask: Value | None, is_whole: bool) -> None:
                    inverse = (inverses + column * 4).load(FLOATS)
                    codes = []
                    for i in range(quads * QUAD):
                        live = mask
                        if not is_whole:
                            live = f.first_lanes(f.select(row + i < bottom, end - column, 0), TILE)
                        code = self._round(job, position(row + i, column), live, inverse)
                        codes.append(code if is_whole else f.select(row + i < bottom, code, 0))
                    out = (
                        job.weights.codes
                        + (tile(column) * job.weights.lines + row // (quads * QUAD) * lines)
                        * LINE_BYTES
                    )
                    by_byte = [recut(codes[i::QUAD], self.spec.bits, 8) for i in range(QUAD)]
                    for line, quad in enumerate(zip(*by_byte)):
                        (out + line * LINE_BYTES).store(recut(quad, 8, 32)[0])

                f.either(
                    row + quads * QUAD <= bottom,
                    lambda: f.over_lanes(first, end, TILE, partial(pack, is_whole=True)),
                    lambda: f.over_lanes(first, end, TILE, partial(pack, is_whole=False)),
                )

    def _storable(self, scale: Value) -> Value:
        scale = scale.f.maximum(SMALLEST_SCALE, scale)
        if self.spec.group_size is None:
            return scale
        bits = scale.f.select(scale.equals(scale), scale.view(i32) + 0xFFFF, scale.view(i32))
        return (bits >> 16 << 16).view(f32)

    def _search(self, peak: Value, first: Value, stride: Value, count: Value, mask: Value) -> Value:
        """`fit_grid`'s choice for a group of `count` rows."""
        f, factors, lowest = peak.f, search_factors(self.spec), Variable(peak * 0)
        with f.loop(0, count) as row:
            lowest.value = f.minimum(lowest.value, (first + row * stride).load(FLOATS, mask))
        sign = f.select(peak > 0 - lowest.value, f.value(-1, FLOATS), 1)
        scales = [self._storable(peak * (1 / self.spec.levels.zero) * x) * sign for x in factors]
        inverses, errors = [1 / x for x in scales], [Variable(f.value(0, FLOATS)) for _ in factors]
        with f.loop(0, count) as row:
            values = (first + row * stride).load(FLOATS, mask)
            for inverse, error in zip(inverses, errors):
                steps = values * inverse
                level = self._clip(steps.apply("roundeven")) * ERROR_RESOLUTION
                miss = (steps * ERROR_RESOLUTION).apply("roundeven") - level
                error.value = f.multiply_add(miss, miss, error.value)
        best, least = scales[0], f.value(math.inf, FLOATS)
        for scale, factor, error in zip(scales, factors, errors):
            total = error.value * factor**2
            best, least = f.select(total < least, scale, best), f.minimum(total, least)
        return best

    def _clip(self, whole: Value) -> Value:
        levels = self.spec.levels
        return whole.f.maximum(
            whole.f.minimum(whole, levels.largest), self.spec.lowest_code - levels.zero
        )

    def _round(self, job: Job, at: Value, mask: Value | None, inverse: Value) -> Value:
        f, levels = at.f, self.spec.levels
        steps = (job.floats + at * 4).load(FLOATS, mask) * inverse
        if self.stochastic:
            noise = (
                noise_bits(f.lane_numbers(TILE) + at.to(i32), job.seed).to(f32) * 2.0**-NOISE_BITS
            )
            whole = (steps + noise).apply("floor")
        else:
            whole = steps.apply("roundeven")
        return f.emit("fptosi", self._clip(whole), INTS) + levels.zero
