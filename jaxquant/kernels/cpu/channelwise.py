"""Depthwise convolutions and pooling, which combine a window within each channel."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxquant.kernels.cpu.epilogue import BYTES, FLOATS, LANES, LayerKernel
from jaxquant.native.codegen import Value, ceil_div, f32, i8, i32
from jaxquant.native.ffi import Call
from jaxquant.native.threads import parallel_for, task_count

MOST_TAPS, MOST_CHANNELS = 64, 8192
# One tap of one channel costs about as much as this many integer products.
TAP_COST = 4

# For each line of a window, the address of the pixel at each offset along it.
Taps = list[dict[int, Value]]


@dataclass(frozen=True)
class Channelwise(LayerKernel):
    operation: str
    size: tuple[int, ...]
    # Along a line: the distance between windows, and between a window's taps.
    stride: int
    step: int

    @property
    def pixels_at_once(self) -> int:
        """Neighbouring windows share the work of reading their inputs and weights."""
        return 4 if 1 < self.size[0] * self.size[1] <= 25 else 1

    def __call__(self, o: Any, window: Any, results: Any) -> Any:
        if o.weights is None:
            return self.launch(o, window, results)
        # A multiplier makes each input channel feed several outputs in a row.
        multiplier = o.weights.columns // window.groups
        if multiplier > 1:
            image = jnp.repeat(o.x[0] if self.ends.is_coded else o.x, multiplier, axis=3)
            o = o._replace(x=o.x._replace(codes=image) if self.ends.is_coded else image)
        return self.launch(o, window, results, o.weights.take(o.index[None]).dequantize())

    def write_body(self, call: Call) -> None:
        p, weights = self.read_operands(call, self.operation == "conv")
        if weights:
            p.weights = weights[0].data
        p.pixels = p.examples * p.out_height * p.out_width
        p.tasks = task_count(call, p.pixels * p.columns * (self.size[0] * self.size[1] * TAP_COST))
        parallel_for(call, self.task, p, p.tasks, p.tasks > 1)

    def task(self, p: Any, task: Value) -> None:
        f, pixels = p.f, p.out_height * p.out_width
        first, end = (p.pixels * i // p.tasks for i in (task, task + 1))
        # Taps outside the image read this pixel, which changes nothing.
        outside = f.allocate(i8, (MOST_CHANNELS + LANES) * self.item_bytes)
        with f.loop(first // pixels, ceil_div(end, pixels)) as example:
            terms = self.example_terms(p, example)
            is_max, zero = self.operation == "max", None
            if self.ends.is_coded:
                zero = f.emit("fptosi", terms["x_zero"], i32)
                f.fill(outside, f.value(0, i32) if is_max else zero, p.channels)
            else:
                with f.loop(0, p.channels, LANES) as channel:
                    (outside + channel * 4).store(f.value(-float("inf") if is_max else 0, FLOATS))
            start, stop = f.maximum(first, example * pixels), f.minimum(end, (example + 1) * pixels)
            with f.loop(start // p.out_width, ceil_div(stop, p.out_width)) as line:
                top = (line - example * p.out_height) * p.stride_y - p.top
                line_start = line * p.out_width
                line_end = f.minimum(stop, line_start + p.out_width)
                with f.loop(f.maximum(start, line_start), line_end, self.pixels_at_once) as pixel:
                    left = (pixel - line_start) * self.stride - p.left
                    taps = self._taps(p, example, top, left, outside)

                    def write(channel: Value, mask: Value | None) -> None:
                        finish = self.finisher(p, terms, channel, mask)
                        ys = self._combine(p, taps, channel, mask, zero)
                        # Pixels past the end go where the last one then overwrites them.
                        for i, y in reversed(list(enumerate(ys))):
                            finish(y, f.minimum(pixel + i, line_end - 1) * p.columns + channel)

                    f.over_lanes(f.value(0), p.channels, LANES, write)

    def _offsets(self, pixel: int) -> range:
        """Where along a line a pixel's taps lie."""
        first = pixel * self.stride
        return range(first, first + self.size[1] * self.step, self.step)

    def _taps(self, p: Any, example: Value, top: Value, left: Value, outside: Value) -> Taps:
        def address(y: Value, x: Value) -> Value:
            pixel = p.x + ((example * p.height + y) * p.width + x) * p.channels * self.item_bytes
            return p.f.select((y >= 0) & (y < p.height) & (x >= 0) & (x < p.width), pixel, outside)

        offsets = sorted({x for i in range(self.pixels_at_once) for x in self._offsets(i)})
        lines = (top + i * p.step_y for i in range(self.size[0]))
        return [{x: address(y, left + x) for x in offsets} for y in lines]

    def _combine(self, p: Any, taps: Taps, channel: Value, mask: Any, zero: Any) -> list[Value]:
        """The result for each of the pixels."""
        f, is_coded, is_max = p.f, self.ends.is_coded, self.operation == "max"
        ys: list[Any] = [None] * self.pixels_at_once

        def centred(x: Value) -> Value:
            return (x.to(i32, signed=False) - zero).to(f32) if is_coded else x

        for row, line in enumerate(taps):
            for offset, tap in line.items():
                x = (tap + channel * self.item_bytes).load(BYTES if is_coded else FLOATS, mask)
                x = x if is_max else centred(x)
                for i, y in enumerate(ys):
                    if offset not in self._offsets(i):
                        continue
                    if self.operation == "conv":
                        number = row * self.size[1] + self._offsets(i).index(offset)
                        w = (p.weights + (number * p.columns + channel) * 4).load(FLOATS, mask)
                        ys[i] = x * w if y is None else f.multiply_add(x, w, y)
                    elif y is None:
                        ys[i] = x
                    else:
                        largest = "umax" if is_coded else "maximum"
                        ys[i] = f.intrinsic(largest, x.type, x, y) if is_max else x + y
        return list(map(centred, ys)) if is_max else ys
