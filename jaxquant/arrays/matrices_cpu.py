"""CPU kernels to quantize and dequantize `Matrices`, which training does in every step."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from jaxquant.arrays.decoding import Decoder, read_weights
from jaxquant.arrays.packing import LINE_BYTES, QUAD, TILE, pack_depth, pack_shape, recut
from jaxquant.arrays.rounding import NOISE_BITS, SMALLEST_SCALE, noise_bits
from jaxquant.arrays.spec import Spec
from jaxquant.native.codegen import Function, Value, ceil_div, f32, i16, i32, vector
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel
from jaxquant.native.threads import parallel_for

FLOATS, INTS = vector(f32, TILE), vector(i32, TILE)
# A task takes this many tiles, so that it reads long runs of each row.
TASK_TILES = 16
TASK_ROWS = 128


def choose_quantize(spec: Spec, columns: int, stochastic: bool) -> "Quantize | None":
    is_plain = spec.symmetric and not (spec.search or spec.learn or spec.per_tensor)
    fits = is_plain and spec.has_whole_packs and spec.levels.fits_int8 and columns >= TILE
    return Quantize(spec, stochastic) if fits else None


@dataclass(frozen=True)
class Dequantize(Kernel):
    decoder: Decoder

    def write_body(self, call: Call) -> None:
        (_, *weights), (out,) = call.arguments(1 + self.decoder.operand_count), call.results(1)
        p = SimpleNamespace(out=out.data)
        read_weights(p, weights)
        count, p.depth, p.columns = out.shape(3)
        tasks = count * ceil_div(p.depth, TASK_ROWS)
        parallel_for(call, self.task, p, tasks, tasks > 1)

    def task(self, p: Any, task: Value) -> None:
        f, bands = p.f, ceil_div(p.depth, TASK_ROWS)
        matrix, top = task // bands, task % bands * TASK_ROWS
        with (
            f.loop(
                top, f.minimum(top + TASK_ROWS, p.depth), pack_depth(self.decoder.spec.bits)
            ) as row,
            f.loop(0, p.tiles) as number,
        ):
            values = self.decoder.values(p, matrix * p.tiles + number, row)
            out = p.out + ((matrix * p.depth + row) * p.columns + number * TILE) * 4

            def store(is_whole: bool) -> None:
                for i, value in enumerate(values):
                    room = f.select(row + i < p.depth, p.columns - number * TILE, 0)
                    mask = None if is_whole else f.first_lanes(room, TILE)
                    (out + i * p.columns * 4).store(value, mask)

            is_whole = (row + len(values) <= p.depth) & ((number + 1) * TILE <= p.columns)
            f.either(is_whole, partial(store, True), partial(store, False))


@dataclass(frozen=True)
class Quantize(Kernel):
    spec: Spec
    stochastic: bool

    def write_body(self, call: Call) -> None:
        w, seed = call.arguments(2)
        codes, scales = call.results(2)
        count, depth, columns = w.shape(3)
        _, tiles, lines = codes.shape(3)
        p = SimpleNamespace(
            w=w.data, codes=codes.data, scales=scales.data, seed=seed.data.load(i32)
        )
        p.groups = scales.shape(3)[2]
        p.depth, p.columns, p.tiles, p.lines = depth, columns, tiles, lines
        tasks = count * ceil_div(tiles, TASK_TILES)
        parallel_for(call, self.task, p, tasks, tasks > 1)

    def task(self, p: Any, task: Value) -> None:
        f: Function = p.f
        chunks = ceil_div(p.tiles, TASK_TILES)
        matrix, first = task // chunks, task % chunks * (TASK_TILES * TILE)
        end = f.minimum(first + TASK_TILES * TILE, p.columns)
        # For each column: its largest magnitude, and the reciprocal of its scale.
        peaks, inverses = (f.allocate(FLOATS, TASK_TILES) + first * -4 for _ in range(2))
        length = self.spec.group_size or p.depth
        quads, lines = pack_shape(self.spec.bits)

        def position(row: Value, column: Value) -> Value:
            return (matrix * p.depth + row) * p.columns + column

        def tile(column: Value) -> Value:
            return matrix * p.tiles + column // TILE

        with f.loop(0, p.groups) as group:
            top, bottom = group * length, f.minimum((group + 1) * length, p.depth)
            with f.loop(first, end, TILE) as column:
                (peaks + column * 4).store(f.value(0, INTS))
            with f.loop(top, bottom) as row:

                def widen(column: Value, mask: Value | None) -> None:
                    # As integers, magnitudes keep their order and NaN is the largest.
                    bits = (p.w + position(row, column) * 4).load(INTS, mask) & 0x7FFFFFFF
                    largest = peaks + column * 4
                    largest.store(f.maximum(largest.load(INTS), bits))

                f.over_lanes(first, end, TILE, widen)
            with f.loop(first, end, TILE) as column:
                at = (tile(column) * p.groups + group) * TILE
                scale = self._store_scale(p, (peaks + column * 4).load(FLOATS), at)
                (inverses + column * 4).store(1 / scale)
            with f.loop(top, bottom, quads * QUAD) as row:

                def pack(column: Value, mask: Value | None, is_whole: bool) -> None:
                    inverse = (inverses + column * 4).load(FLOATS)
                    codes = []
                    for i in range(quads * QUAD):
                        live = mask
                        if not is_whole:
                            live = f.first_lanes(f.select(row + i < bottom, end - column, 0), TILE)
                        code = self._round(p, position(row + i, column), live, inverse)
                        codes.append(code if is_whole else f.select(row + i < bottom, code, 0))
                    out = (
                        p.codes
                        + (tile(column) * p.lines + row // (quads * QUAD) * lines) * LINE_BYTES
                    )
                    by_byte = [recut(codes[i::QUAD], self.spec.bits, 8) for i in range(QUAD)]
                    for line, quad in enumerate(zip(*by_byte)):
                        (out + line * LINE_BYTES).store(recut(quad, 8, 32)[0])

                f.either(
                    row + quads * QUAD <= bottom,
                    lambda: f.over_lanes(first, end, TILE, partial(pack, is_whole=True)),
                    lambda: f.over_lanes(first, end, TILE, partial(pack, is_whole=False)),
                )

    def _store_scale(self, p: Any, largest: Value, at: Value) -> Value:
        scale = p.f.maximum(SMALLEST_SCALE, largest * (1 / self.spec.levels.largest))
        if self.spec.group_size is None:
            (p.scales + at * 4).store(scale)
            return scale
        short = p.f.select(scale.equals(scale), scale.view(i32) + 0xFFFF, scale.view(i32)) >> 16
        (p.scales + at * 2).store(short.to(i16))
        return (short << 16).view(f32)

    def _round(self, p: Any, at: Value, mask: Value | None, inverse: Value) -> Value:
        f, levels = p.f, self.spec.levels
        steps = (p.w + at * 4).load(FLOATS, mask) * inverse
        if self.stochastic:
            noise = noise_bits(f.lane_numbers(TILE) + at.to(i32), p.seed).to(f32) * 2.0**-NOISE_BITS
            whole = (steps + noise).apply("floor")
        else:
            whole = steps.apply("roundeven")
        whole = f.maximum(f.minimum(whole, levels.largest), -levels.largest)
        return f.emit("fptosi", whole, INTS) + levels.zero
