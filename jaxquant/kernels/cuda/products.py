"""How a GPU multiplies: few rows are bound by memory, and many by the matrix units."""

import os

import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays.packing import TILED
from jaxquant.arrays.tiles import pad_to_multiple
from jaxquant.kernels import plain
from jaxquant.kernels.cuda.few_rows import FewRows
from jaxquant.kernels.cuda.reader import STEP, TileReader
from jaxquant.kernels.cuda.unpack import Unpack
from jaxquant.kernels.operands import Operands, Settings
from jaxquant.kernels.registry import Feature, Implementation
from jaxquant.kernels.window import unfold

# With more, unpacking the whole matrix for XLA's own product is faster.
MOST_FEW_ROWS = 96


def _has_reader(operands: Operands, settings: Settings) -> bool:
    is_matmul = settings.window is None and 0 not in operands.x.shape
    return is_matmul and operands.weights is not None and TileReader.can_read(operands.weights)


def _has_few_rows(operands: Operands, settings: Settings) -> bool:
    return _has_reader(operands, settings) and operands.x.shape[1] <= MOST_FEW_ROWS


def _rounded(operands: Operands, settings: Settings) -> Array:
    return plain.rounded_inputs(operands, settings).astype(settings.operand_dtype)


def _few_rows(operands: Operands, settings: Settings) -> Array:
    x, weights = _rounded(operands, settings), operands.weights
    assert weights
    kernel = FewRows.of(
        TileReader.of(weights), x, weights.columns, settings.precise, settings.dtype
    )
    return kernel(x, weights, operands.matrix)


def _takes_mosaic(operands: Operands, settings: Settings) -> bool:
    """It has not run on a GPU, so it must be asked for. It needs no device to compile."""
    weights, is_asked = operands.weights, os.environ.get("JAXQUANT_KERNEL") == "mosaic"
    if not (is_asked and weights and weights.packing == TILED) or settings.window:
        return False
    from jaxquant.kernels.cuda import grouped  # Mosaic loads on first use.

    return (
        settings.operand_dtype == jnp.bfloat16 and not settings.precise and grouped.takes(weights)
    )


def _mosaic(operands: Operands, settings: Settings) -> Array:
    from jaxquant.kernels.cuda import grouped

    assert operands.weights
    x = _rounded(operands, settings)
    return grouped.multiply(x, operands.weights, operands.matrix, settings.dtype)


def _unpacked(operands: Operands, settings: Settings) -> Array:
    """Rescaling the sums of every group would cost more than 8-bit products save."""
    x, weights = pad_to_multiple(_rounded(operands, settings), 2, STEP), operands.weights
    assert weights and settings.dtype is not None
    values = Unpack(TileReader.of(weights), x.dtype.name)(weights, operands.matrix).mT
    y = plain.contract(x, values, settings, jnp.promote_types(x.dtype, settings.dtype))
    return y[..., : weights.columns]


def _is_narrow(operands: Operands, settings: Settings) -> bool:
    """XLA has 8-bit convolutions on a GPU for few shapes, and refuses the rest."""
    window = settings.window
    is_matmul = window is None or (window.is_pointwise and not any(map(any, window.padding)))
    return is_matmul and plain.is_one_narrow_product(operands, settings)


def _narrow(operands: Operands, settings: Settings) -> Array:
    x, w = plain.narrow_sides(operands, settings)
    if window := settings.window:
        pixels = unfold(lax.collapse(x.levels, 0, 2), window)
        x = x._replace(levels=pixels.reshape(*x.levels.shape[:2], *pixels.shape[1:]))
    # Left alone, XLA rounds inside a slower product of its own.
    x = x._replace(levels=lax.optimization_barrier(x.levels))
    return plain.whole_product(x, w, None, settings.operand_dtype)


def _in_float(operands: Operands, settings: Settings) -> Array:
    return plain.float_product(operands, settings, settings.operand_dtype)


IMPLEMENTATIONS = [
    Implementation("few rows", _has_few_rows, plain.around(_few_rows), Feature.NATIVE_CODE),
    Implementation("mosaic", _takes_mosaic, plain.around(_mosaic), Feature.NATIVE_CODE),
    Implementation("8-bit product", _is_narrow, plain.around(_narrow)),
    Implementation("unpacked to floats", _has_reader, plain.around(_unpacked), Feature.NATIVE_CODE),
    Implementation("float product", lambda o, settings: o.weights, plain.around(_in_float)),
]
