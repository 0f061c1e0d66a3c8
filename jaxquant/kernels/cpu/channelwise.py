"""Depthwise convolutions and pooling, which combine a window within each channel."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax.numpy as jnp

from jaxquant.kernels.cpu.epilogue import BYTES, FLOATS, LANES, LayerKernel
from jaxquant.native.codegen import Value, ceil_div, f32, i8, i32
from jaxquant.native.ffi import Call
from jaxquant.native.threads import parallel_for, task_count

MOST_TAPS, MOST_CHANNELS = 64, 8192
# One tap of one channel costs about as much as this many integer products.
TAP_COST = 4


@dataclass(frozen=True)
class Channelwise(LayerKernel):
    operation: str
    size: tuple[int, ...]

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
                with f.loop(
                    f.maximum(start, line_start), f.minimum(stop, line_start + p.out_width)
                ) as pixel:
                    left = (pixel - line_start) * p.stride_x - p.left
                    taps = self._taps(p, example, top, left, outside)

                    def write(channel: Value, mask: Value | None) -> None:
                        y = self._combine(p, taps, channel, mask, zero)
                        at = pixel * p.columns + channel
                        self.finish(p, y, at, mask, self.channel_terms(p, channel, mask), terms)

                    f.over_lanes(f.value(0), p.channels, LANES, write)

    def _taps(self, p: Any, example: Value, top: Value, left: Value, outside: Value) -> list[Value]:
        taps = []
        for y in (top + i * p.step_y for i in range(self.size[0])):
            for x in (left + i * p.step_x for i in range(self.size[1])):
                pixel = (
                    p.x + ((example * p.height + y) * p.width + x) * p.channels * self.item_bytes
                )
                is_inside = (y >= 0) & (y < p.height) & (x >= 0) & (x < p.width)
                taps.append(p.f.select(is_inside, pixel, outside))
        return taps

    def _combine(self, p: Any, taps: list[Value], channel: Value, mask: Any, zero: Any) -> Value:
        f, is_coded = p.f, self.ends.is_coded
        values = [
            (tap + channel * self.item_bytes).load(BYTES if is_coded else FLOATS, mask)
            for tap in taps
        ]
        if self.operation == "max":
            largest = "umax" if is_coded else "maximum"
            values = [reduce(lambda a, b: f.intrinsic(largest, a.type, a, b), values)]
        if is_coded:
            values = [(codes.to(i32, signed=False) - zero).to(f32) for codes in values]
        if self.operation != "conv":
            return reduce(Value.__add__, values)
        y = f.value(0, FLOATS)
        for i, x in enumerate(values):
            y = f.multiply_add(x, (p.weights + (i * p.columns + channel) * 4).load(FLOATS, mask), y)
        return y
