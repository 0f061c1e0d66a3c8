"""What the kernels for convolutions and pooling share: images, and a window that moves on them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxquant.kernels.cpu.after import Epilogue, Outputs, cast
from jaxquant.kernels.operands import After, Coded, Operands, Settings, as_floats
from jaxquant.native.codegen import Value, f32, i32, i64
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel


class Geometry(NamedTuple):
    """A `Window` in a kernel. Its channels are cut into `parts`."""

    taps_y: Value
    taps_x: Value
    stride_y: Value
    stride_x: Value
    step_y: Value
    step_x: Value
    top: Value
    left: Value
    parts: Value


class Images(NamedTuple):
    """The inputs of all batches, and their results.

    Attributes:
        grid: If they are codes, the addresses of each example's scale and zero point.
    """

    x: Value
    grid: tuple[Value, ...]
    examples: Value
    height: Value
    width: Value
    channels: Value
    window: Geometry
    out: Outputs
    out_height: Value
    out_width: Value

    def pixel(self, example: Value, y: Value, x: Value, outside: Value, item_bytes: int) -> Value:
        """A pixel's address, or `outside` if it is padding."""
        at = ((example * self.height + y) * self.width + x) * self.channels
        is_inside = (y >= 0) & (y < self.height) & (x >= 0) & (x < self.width)
        return y.f.select(is_inside, self.x + at * item_bytes, outside)

    def scale(self, example: Value) -> Value | None:
        return (self.grid[0] + example * 4).load(f32) if self.grid else None

    def zero(self, example: Value) -> Value:
        """The byte that stands for zero."""
        if not self.grid:
            return example.f.value(0, i32)
        return example.f.emit("fptosi", (self.grid[1] + example * 4).load(f32), i32)


@dataclass(frozen=True)
class ImageKernel(Kernel):
    is_coded: bool
    epilogue: Epilogue

    @property
    def item_bytes(self) -> int:
        return 1 if self.is_coded else 4

    def launch(
        self, operands: Operands, after: After, settings: Settings, *weights: Any
    ) -> list[Array]:
        x, window = operands.x, settings.window
        assert window
        (top, _), (left, _) = window.padding
        geometry = (*window.size, *window.strides, *window.dilation, top, left, window.groups)
        inputs = x if isinstance(x, Coded) else as_floats(x), np.array(geometry, np.int32)
        types = self.epilogue.results(operands, settings)
        return cast(self.call(types, inputs, Epilogue.arrays(after, settings), weights), settings)

    def read(self, call: Call) -> Images:
        x, *grid, geometry = call.arguments(4 if self.is_coded else 2)
        numbers = range(len(Geometry._fields))
        window = Geometry(*((geometry.data + 4 * i).load(i32).to(i64) for i in numbers))
        out, (_, _, out_height, out_width, _) = self.epilogue.read(call, 5)
        batches, rows, height, width, channels = x.shape(5)
        inputs = x.data, tuple(part.data for part in grid), batches * rows, height, width, channels
        return Images(*inputs, window, out, out_height, out_width)
