"""What a product takes: its arrays, and the settings that say what to do with them.

Inputs are `[batch, row, channel]`, or `[batch, row, height, width, channel]` under a window, where
a row is one example. Each batch has its own matrix, and its own vector of each per-channel term.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant.arrays import Spec
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import Grid
from jaxquant.kernels.program import Program
from jaxquant.kernels.window import Window
from jaxquant.native.primitive import Operation

Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)
FLOAT32 = np.dtype(np.float32)


class Coded(NamedTuple):
    """Activations as uint8 codes, with a grid `[batch, row]`.

    No code is NaN, so a row that holds one has NaN for its scale.
    """

    codes: Array
    grid: Grid

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape


class Before(NamedTuple):
    """The arrays of what happens to the inputs, in order.

    Attributes:
        by_channel: The norm's inputs after the first, each `[batch, channel]`.
        basis: That of the weights' whole stack.
        grid: A static one for each batch. Without it, rounding finds its own.
    """

    by_channel: tuple[Array, ...] = ()
    basis: Basis | None = None
    grid: Grid | None = None


class After(NamedTuple):
    """The arrays of `program(clip(y * scale + shift + residual), *whole, *by_channel)`.

    What fits the first part goes there, since kernels and exporters fold it into their own scaling.

    Attributes:
        scale: `[batch, channel]`, as are `shift` and each of `by_channel`.
        residual: Of the result's shape, as is each of `whole`.
        grid: For each batch, the one that the result is rounded to for the next product.
    """

    scale: Array | None = None
    shift: Array | None = None
    residual: Array | Coded | None = None
    whole: tuple[Array, ...] = ()
    by_channel: tuple[Array, ...] = ()
    grid: Grid | None = None


class Operands(NamedTuple):
    """A product's arrays.

    Attributes:
        x: The inputs. If they come as codes, those are in `before.grid`.
        weights: The whole stack, so that picking a layer copies nothing. None for a pooling.
        matrix: For each batch, a valid position in the stack.
    """

    x: Array | Coded
    weights: Matrices | None
    matrix: Array
    before: Before = Before()
    after: After = After()


@dataclass(frozen=True)
class Settings:
    """What a product does.

    Attributes:
        window: Makes it a convolution or a pooling.
        norm: What each row goes through first.
        activations: How rows are rounded, or None to leave them float. Under a window, a whole
            example shares its scale.
        precise: With float activations, keeps all of float32's precision. Otherwise an
            implementation may keep 16 bits of each, or those of `operand_dtype`.
        operand_dtype: The one in which the model multiplies: float32 or bfloat16.
        bounds: What the result is clipped to; see `After`.
        program: What it goes through then.
        dtype: That of the result as floats, or None if only its codes are wanted.
        output: The format of those codes, if they are wanted.
        in_order: Whether `matrix` counts through the stack, so that a stack which is split over
            devices need not move. `vmap` may repeat it.
    """

    window: Window | None = None
    norm: Program | None = None
    activations: Spec | None = None
    precise: bool = False
    operand_dtype: np.dtype = FLOAT32
    bounds: Bounds = UNBOUNDED
    program: Program | None = None
    dtype: np.dtype | None = FLOAT32
    output: Spec | None = None
    in_order: bool = False

    def without_after(self) -> "Settings":
        return replace(self, bounds=UNBOUNDED, program=None, dtype=FLOAT32, output=None)


def has_after(operands: Operands, settings: Settings) -> bool:
    """Whether anything but a cast follows the product."""
    after = operands.after
    has_terms = any(term is not None for term in (after.scale, after.shift, after.residual))
    return has_terms or bool(settings.bounds != UNBOUNDED or settings.program or settings.output)


def result_shape(operands: Operands, settings: Settings) -> tuple[int, ...]:
    batch, rows, *pixels, channels = operands.x.shape
    size = settings.window.output_size(tuple(pixels)) if settings.window else ()
    return batch, rows, *size, operands.weights.columns if operands.weights else channels


def as_floats(x: Array | Coded) -> Array:
    if not isinstance(x, Coded):
        return x.astype(jnp.float32)
    scale, zero_point = (leading(part, x.codes.ndim) for part in x.grid)
    return (x.codes.astype(jnp.float32) - zero_point) * scale


# A primitive, so that exporters can write it as their own dequantizer.
DECODE = Operation("decode", lambda coded: [as_floats(coded)])


def leading(x: Array | int, rank: int) -> Array:
    """Adds axes at the end, so that one value for each batch or row broadcasts to `rank` axes."""
    return jnp.expand_dims(x, range(jnp.ndim(x), rank))


def by_channel(x: Array, rank: int) -> Array:
    """Adds axes in the middle, so that `[batch, channel]` broadcasts to `rank` axes."""
    return jnp.expand_dims(x, range(1, rank - 1))
