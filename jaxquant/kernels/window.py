"""The window of a convolution or pooling over images `[example, row, column, channel]`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim


@dataclass(frozen=True)
class Window:
    """Which pixels make each output pixel, and how: `"conv"`, `"max"` or `"sum"`."""

    operation: str = "conv"
    size: tuple[int, ...] = (1, 1)
    strides: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    padding: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))
    groups: int = 1

    @classmethod
    def over(
        cls, operation: str, size: Any, strides: Any, dilation: Any, padding: Any, groups: int = 1
    ) -> "Window":
        """For up to two axes, of which a missing first one has size one."""
        missing = 2 - len(size)
        size, strides, dilation = (
            (1,) * missing + tuple(part) for part in (size, strides, dilation)
        )
        return cls(operation, size, strides, dilation, ((0, 0),) * missing + tuple(padding), groups)

    def output_size(self, image: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(image, self.padding, self.size, self.dilation, self.strides)
        return tuple(
            max_dim((n + sum(padding) - (size - 1) * step - 1) // stride + 1, 0)
            for n, padding, size, step, stride in axes
        )

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a convolution that multiplies single pixels by the whole matrix."""
        return (self.operation, self.size, self.groups) == ("conv", (1, 1), 1)

    def pad(self, images: Array, value: Array | int = 0) -> Array:
        widths = [(0, 0, 0), *((*sides, 0) for sides in self.padding), (0, 0, 0)]
        return lax.pad(images, jnp.asarray(value, images.dtype), widths)

    def convolve(self, images: Array, matrix: Array, **options: Any) -> Array:
        """The rows of the matrix are ordered as a window's elements are."""
        filters, names = matrix.reshape(*self.size, -1, matrix.shape[1]), ("NHWC", "HWIO", "NHWC")
        moves = self.strides, self.padding, None, self.dilation
        return lax.conv_general_dilated(images, filters, *moves, names, self.groups, **options)

    def pool(self, images: Array) -> Array:
        start, combine = (-jnp.inf, lax.max) if self.operation == "max" else (0.0, lax.add)
        size, strides, dilation = ((1, *x, 1) for x in (self.size, self.strides, self.dilation))
        padding = ((0, 0), *self.padding, (0, 0))
        return lax.reduce_window(images, start, combine, size, strides, padding, None, dilation)


@partial(jax.jit, static_argnums=1)
def unfold(images: Array, window: Window) -> Array:
    """Puts each window's elements in the place of its output pixel's channels."""
    padded, taps = window.pad(images), []
    for offsets in np.ndindex(window.size):
        cuts = zip(offsets, window.size, window.dilation, window.strides, padded.shape[1:])
        spans = [
            slice(i * step, n - (size - 1 - i) * step, stride) for i, size, step, stride, n in cuts
        ]
        taps.append(padded[:, *spans])
    return jnp.concatenate(taps, axis=3)
