"""Which kernel runs which product on a CPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays import Spec
from jaxquant.arrays.rounding import Grid, fit_grid
from jaxquant.kernels import plain
from jaxquant.kernels.cpu import isa, winograd
from jaxquant.kernels.cpu.after import Epilogue, with_unit
from jaxquant.kernels.cpu.before import Prologue, fits_prologue
from jaxquant.kernels.cpu.channelwise import MOST_CHANNELS, MOST_TAPS, Channelwise
from jaxquant.kernels.cpu.convolution import Convolution
from jaxquant.kernels.cpu.float_matmul import FloatMatmul
from jaxquant.kernels.cpu.matmul import Matmul, Part
from jaxquant.kernels.cpu.matmul_ending import Ending
from jaxquant.kernels.cpu.panel import FLOAT_COST, IntegerProduct
from jaxquant.kernels.decoding import TileDecoder, whole_tiles
from jaxquant.kernels.operands import (
    After,
    Coded,
    Operands,
    Settings,
    result_shape,
)
from jaxquant.kernels.registry import Feature, Implementation
from jaxquant.kernels.siblings import Sibling
from jaxquant.kernels.window import Window

# Decoding the weights costs about as much as this many rows.
DECODING_ROWS = 4
# A rotation of so many values leaves few large codes. A sigmoid's own would nearly all spill.
BELL_BLOCK = 8


def implementations(name: str) -> list[Implementation]:
    """Each is called `name`."""

    def tuned(accepts: Callable[..., object], run: Callable[..., list[Array]]) -> Implementation:
        def is_suitable(operands: Operands, settings: Settings) -> object:
            return 0 not in result_shape(operands, settings) and accepts(operands, settings)

        return Implementation(name, is_suitable, run, Feature.NATIVE_CODE)

    return [
        tuned(_is_channelwise, _channelwise),
        tuned(_convolution_product, _convolution),
        tuned(_matmul_product, _matmul),
        tuned(_has_whole_packs, _float_matmul),
    ]


def _has_codes(operands: Operands, settings: Settings) -> bool:
    """Whether a window's inputs are bytes, or are rounded to them."""
    spec = settings.activations
    return isinstance(operands.x, Coded) or (spec is not None and spec.levels.fits_int8)


def _as_images(operands: Operands, settings: Settings) -> Operands:
    """Rounds the inputs ahead, since each pixel lies in several windows."""
    x, spec, grid = operands.x, settings.activations, operands.before.grid
    if isinstance(x, Coded) or spec is None:
        return operands
    if not _has_codes(operands, settings):
        return operands._replace(x=plain.rounded_inputs(operands, settings))
    size, batches = math.prod(x.shape[2:]), len(x) if grid else math.prod(x.shape[:2])
    channels = max(n for n in range(1, 1025) if size % n == 0)
    flat = x.reshape(batches, -1, 1, size // channels, channels)
    if grid is None:
        found = fit_grid(flat.reshape(batches, -1).astype(jnp.float32), (1,), spec)
        grid = Grid(*(jnp.broadcast_to(jnp.ravel(part), batches) for part in found))
    copying = Operands(flat, None, operands.matrix, after=After(grid=grid))
    codes, *grids = _channelwise(copying, Settings(Window("sum"), dtype=None, output=spec))
    by_row = Grid(*(part.reshape(x.shape[:2]) for part in grids))
    return operands._replace(x=Coded(codes.reshape(x.shape), by_row))


def _is_channelwise(operands: Operands, settings: Settings) -> bool:
    window, weights = settings.window, operands.weights
    if window is None or (weights and operands.x.shape[0] > 1):
        return False
    taps, channels = math.prod(window.size), result_shape(operands, settings)[-1]
    is_depthwise = weights is None or (weights.depth == taps and window.groups > 1)
    return is_depthwise and taps <= MOST_TAPS and channels <= MOST_CHANNELS


def _channelwise(operands: Operands, settings: Settings) -> list[Array]:
    operands, window = _as_images(operands, settings), settings.window
    assert window
    x = operands.x
    weights = plain.chosen_weights(operands, settings).dequantize() if operands.weights else None
    # A multiplier makes each input channel feed several outputs in a row.
    if weights is not None and (multiplier := weights.shape[2] // window.groups) > 1:
        x = jax.tree.map(lambda part: part.repeat(multiplier, 4) if part.ndim == 5 else part, x)
    moves = window.operation, window.size, window.strides[1], window.dilation[1]
    kernel = Channelwise(isinstance(x, Coded), Epilogue.of(operands.after, settings), *moves)
    return kernel.launch(operands._replace(x=x), operands.after, settings, weights)


def _convolution_product(operands: Operands, settings: Settings) -> IntegerProduct | None:
    """A dense layer that reads codes is a convolution of one-pixel examples."""
    weights, has_codes = operands.weights, _has_codes(operands, settings)
    is_image = settings.window or isinstance(operands.x, Coded)
    if not (weights and is_image and operands.x.shape[0] == 1):
        return None
    product = IntegerProduct.choose(weights, Spec("int8") if has_codes else None, False, False)
    is_exact = has_codes or not (settings.precise or settings.activations)
    fits = product and Convolution.fits(product, weights.depth, has_codes)
    return product if is_exact and fits else None


def _convolution(operands: Operands, settings: Settings) -> list[Array]:
    if settings.window is None:
        as_pixels = jax.tree.map(lambda x: x[:, :, None, None] if x.ndim == 3 else x, operands.x)
        results = _convolution(operands._replace(x=as_pixels), replace(settings, window=Window()))
        return [lax.collapse(y, 2) if y.ndim == 5 else y for y in results]
    product, after = _convolution_product(operands, settings), with_unit(operands)
    assert product and operands.weights
    is_coded = _has_codes(operands, settings)
    by_patches = is_coded and winograd.is_faster(operands, settings, product)
    kind = winograd.Winograd if by_patches else Convolution
    kernel = kind(is_coded, Epilogue.of(after, settings), product)
    weights = operands.matrix, whole_tiles(operands.weights)
    return kernel.launch(_as_images(operands, settings), after, settings, *weights)


def _matmul_product(operands: Operands, settings: Settings) -> IntegerProduct | None:
    if settings.window or operands.weights is None:
        return None
    basis, is_static = operands.before.basis, operands.before.grid is not None
    is_bell_shaped = bool(basis and basis.block >= BELL_BLOCK) and not is_static
    formats = settings.activations, settings.precise, is_static
    product = IntegerProduct.choose(operands.weights, *formats, may_spill=is_bell_shaped)
    is_few = operands.x.shape[1] <= DECODING_ROWS
    return product if product and (product.cost < FLOAT_COST or is_few) else None


def _matmul(operands: Operands, settings: Settings) -> list[Array]:
    if not fits_prologue(operands.x, operands.before):
        operands, settings = plain.prepare(operands, settings)
    return _matmuls([operands], [Sibling(settings)])


def are_alike(x: Array, operands: list[Operands], siblings: Sequence[Sibling]) -> bool:
    """Whether one inner loop suits them all, so that they are cut into the same tasks."""
    each = [(own._replace(x=x), sibling.settings) for own, sibling in zip(operands, siblings)]
    found = {_matmul_product(*pair) for pair in each}
    fit = all(fits_prologue(x, own.before) for own in operands)
    return fit and len(found) == 1 and None not in found


def together(x: Array, operands: list[Operands], siblings: Sequence[Sibling]) -> list[Array]:
    return _matmuls([own._replace(x=x) for own in operands], siblings)


def _matmuls(operands: Sequence[Operands], siblings: Sequence[Sibling]) -> list[Array]:
    product = _matmul_product(operands[0], siblings[0].settings)
    assert product
    parts = (
        Part(Ending.of(own, settings), Prologue.of(own.before, settings.norm), gate)
        for own, (settings, gate) in zip(operands, siblings)
    )
    return Matmul(tuple(parts), product)(operands, [sibling.settings for sibling in siblings])


def _has_whole_packs(operands: Operands, settings: Settings) -> Any:
    return not settings.window and operands.weights and operands.weights.spec.has_whole_packs


def _float_matmul(operands: Operands, settings: Settings) -> list[Array]:
    operands, settings = plain.prepare(operands, settings)
    operands = operands._replace(x=plain.rounded_inputs(operands, settings))
    assert operands.weights
    formats = TileDecoder.of(operands.weights), isa.current().float_rows
    return FloatMatmul(Ending.of(operands, settings), *formats)(operands, settings)
