"""How a GPU multiplies: few rows are bound by memory, and many by the matrix units."""

import os

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxquant.arrays.packing import TILED
from jaxquant.arrays.tiles import pad_to_multiple
from jaxquant.kernels import plain, sharded, xla
from jaxquant.kernels.cuda.few_rows import FewRows
from jaxquant.kernels.cuda.reader import STEP, TileReader
from jaxquant.kernels.cuda.unpack import Unpack
from jaxquant.kernels.operands import Operands, Settings, leading
from jaxquant.kernels.registry import Feature, Implementation
from jaxquant.kernels.window import unfold

# With more rows than this, unpacking the whole matrix for XLA's own product is faster.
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


def _may_use_mosaic(settings: Settings) -> bool:
    """The Mosaic kernels compile with no device but have not run on one, so they are opt-in."""
    return os.environ.get("JAXQUANT_KERNEL") == "mosaic" and settings.window is None


def _takes_mosaic(operands: Operands, settings: Settings) -> bool:
    weights = operands.weights
    if not (_may_use_mosaic(settings) and weights and weights.packing == TILED):
        return False
    from jaxquant.kernels.cuda import grouped  # Mosaic loads on first use.

    is_bfloat16 = settings.operand_dtype == jnp.bfloat16 and not settings.precise
    return is_bfloat16 and grouped.takes(weights)


def _mosaic(operands: Operands, settings: Settings) -> Array:
    from jaxquant.kernels.cuda import grouped

    assert operands.weights
    x = _rounded(operands, settings)
    return grouped.multiply(x, operands.weights, operands.matrix, settings.dtype)


def _unpacked(operands: Operands, settings: Settings) -> Array:
    """Dequantizes the weights, and multiplies floats with XLA's own product.

    An 8-bit product would have to rescale the sums of every group, which costs more than it saves.
    """
    x, weights = pad_to_multiple(_rounded(operands, settings), 2, STEP), operands.weights
    assert weights and settings.dtype is not None
    values = Unpack(TileReader.of(weights), x.dtype.name)(weights, operands.matrix).mT
    y = plain.contract(x, values, settings, jnp.promote_types(x.dtype, settings.dtype))
    return y[..., : weights.columns]


def _is_narrow(operands: Operands, settings: Settings) -> bool:
    """Whether it is one 8-bit matmul. XLA refuses most 8-bit convolutions on a GPU."""
    window = settings.window
    is_matmul = window is None or (window.is_pointwise and not any(map(any, window.padding)))
    return is_matmul and plain.is_one_narrow_product(operands, settings)


def _narrow(operands: Operands, settings: Settings) -> Array:
    x, w = plain.narrow_sides(operands, settings)
    if window := settings.window:
        pixels = unfold(lax.collapse(x.levels, 0, 2), window)
        x = x._replace(levels=pixels.reshape(*x.levels.shape[:2], *pixels.shape[1:]))
    # Without the barrier, XLA fuses the rounding into a slower product, and takes an extra pass
    # to scale the sums.
    x, scale = lax.optimization_barrier((x, w.scale))
    return plain.whole_product(x, w._replace(scale=scale), None, settings.operand_dtype)


def _rounds_in_one_pass(operands: Operands, settings: Settings) -> bool:
    if not (_may_use_mosaic(settings) and xla.has_bfloat16_rotation(operands, settings)):
        return False
    from jaxquant.kernels.cuda import rotating

    is_dynamic = _is_narrow(operands, settings) and operands.before.grid is None
    return is_dynamic and rotating.takes(operands.x.shape, settings.activations)


def _after_one_pass(operands: Operands, settings: Settings) -> list[Array]:
    from jaxquant.kernels.cuda import rotating

    levels, scale = rotating.rotate_and_round(*xla.before_rotation(operands, settings))
    w = plain.Side.of_weights(plain.chosen_weights(operands, settings))
    y = plain.whole_product(plain.Side(levels, leading(scale, 4), None), w, None)
    return plain.finish(y, operands.after, settings)


def float_dtype(settings: Settings) -> np.dtype:
    return settings.operand_dtype


_NARROW = Implementation("8-bit product", _is_narrow, xla.around(_narrow))
IMPLEMENTATIONS = [
    Implementation("few rows", _has_few_rows, xla.around(_few_rows), Feature.NATIVE_CODE),
    Implementation(
        "mosaic rounding, 8-bit product", _rounds_in_one_pass, _after_one_pass, Feature.NATIVE_CODE
    ),
    Implementation("mosaic", _takes_mosaic, xla.around(_mosaic), Feature.NATIVE_CODE),
    *sharded.gathering_codes(_NARROW),
    Implementation(xla.ONE_PASS, _has_reader, xla.around(_unpacked), Feature.NATIVE_CODE),
    *sharded.gathering_codes(*xla.float_products(float_dtype)),
]
