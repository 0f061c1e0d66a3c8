"""Depthwise convolutions and pooling, which combine a window within each channel."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from jaxquant.kernels.cpu.activations import FLOATS, LANES
from jaxquant.kernels.cpu.after import BYTES
from jaxquant.kernels.cpu.images import ImageKernel, Images
from jaxquant.native.codegen import Value, ceil_div, f32, i8, i32
from jaxquant.native.ffi import Call
from jaxquant.native.threads import parallel_for, task_count

MOST_TAPS, MOST_CHANNELS = 64, 8192
# One tap of one channel costs about as much as this many integer products.
TAP_COST = 4

# For each line of a window, the address of the pixel at each offset along it.
Taps = list[dict[int, Value]]


class Job(NamedTuple):
    """`weights` are floats `[tap, channel]`."""

    images: Images
    weights: Value | None
    tasks: Value


@dataclass(frozen=True)
class Channelwise(ImageKernel):
    operation: str
    size: tuple[int, ...]
    # Along a line: the distance between windows, and between a window's taps.
    stride: int
    step: int

    @property
    def pixels_at_once(self) -> int:
        """Neighbouring windows share the work of reading their inputs and weights."""
        return 4 if 1 < self.size[0] * self.size[1] <= 25 else 1

    def write_body(self, call: Call) -> None:
        images, weights = self.read(call), call.arguments(self.operation == "conv")
        outputs = images.examples * images.out_height * images.out_width * images.channels
        tasks = task_count(call, outputs * (self.size[0] * self.size[1] * TAP_COST))
        job = Job(images, weights[0].data if weights else None, tasks)
        parallel_for(call, self.task, job, tasks, tasks > 1)

    def task(self, job: Job, task: Value) -> None:
        f, images, width = task.f, job.images, job.images.out_width
        pixels, channels, is_max = (
            images.out_height * width,
            images.channels,
            self.operation == "max",
        )
        first, end = (images.examples * pixels * i // job.tasks for i in (task, task + 1))
        # Taps outside the image read this pixel, which changes nothing.
        outside = f.allocate(i8, (MOST_CHANNELS + LANES) * self.item_bytes)
        with f.loop(first // pixels, ceil_div(end, pixels)) as example:
            row = self.epilogue.row(images.out, example)
            scale, zero = images.scale(example), images.zero(example)
            if self.is_coded:
                f.fill(outside, f.value(0, i32) if is_max else zero, channels)
            else:
                with f.loop(0, channels, LANES) as channel:
                    (outside + channel * 4).store(f.value(-float("inf") if is_max else 0, FLOATS))
            start, stop = f.maximum(first, example * pixels), f.minimum(end, (example + 1) * pixels)
            with f.loop(start // width, ceil_div(stop, width)) as line:
                top = (
                    line - example * images.out_height
                ) * images.window.stride_y - images.window.top
                line_start, line_end = line * width, f.minimum(stop, (line + 1) * width)
                with f.loop(f.maximum(start, line_start), line_end, self.pixels_at_once) as pixel:
                    left = (pixel - line_start) * self.stride - images.window.left
                    taps = self._taps(images, example, top, left, outside)

                    def write(channel: Value, mask: Value | None) -> None:
                        finish = self.epilogue.finisher(images.out, row, channel, mask, scale)
                        ys = self._combine(job, taps, channel, mask, zero)
                        # Pixels past the end go where the last one then overwrites them.
                        for i, y in reversed(list(enumerate(ys))):
                            finish(y, f.minimum(pixel + i, line_end - 1) * channels + channel)

                    f.over_lanes(f.value(0), channels, LANES, write)

    def _offsets(self, pixel: int) -> range:
        """Where along a line a pixel's taps lie."""
        first = pixel * self.stride
        return range(first, first + self.size[1] * self.step, self.step)

    def _taps(
        self, images: Images, example: Value, top: Value, left: Value, outside: Value
    ) -> Taps:
        offsets = sorted({x for i in range(self.pixels_at_once) for x in self._offsets(i)})
        lines = (top + i * images.window.step_y for i in range(self.size[0]))
        address = partial(images.pixel, example, outside=outside, item_bytes=self.item_bytes)
        return [{x: address(y, left + x) for x in offsets} for y in lines]

    def _combine(
        self, job: Job, taps: Taps, channel: Value, mask: Value | None, zero: Value
    ) -> list[Value]:
        """The result for each of the pixels."""
        f, is_coded, is_max = channel.f, self.is_coded, self.operation == "max"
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
                    if job.weights is not None:
                        number = row * self.size[1] + self._offsets(i).index(offset)
                        at = number * job.images.channels + channel
                        w = (job.weights + at * 4).load(FLOATS, mask)
                        ys[i] = x * w if y is None else f.multiply_add(x, w, y)
                    elif y is None:
                        ys[i] = x
                    else:
                        largest = "umax" if is_coded else "maximum"
                        ys[i] = f.intrinsic(largest, x.type, x, y) if is_max else x + y
        return list(map(centred, ys)) if is_max else ys
