"""Products and rotations in the forms that XLA runs on the matrix units of a GPU or TPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays.basis import HADAMARD, HADAMARD_DOWN, hadamard_signs
from jaxquant.arrays.formats import Table
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import UNTILED
from jaxquant.arrays.rounding import Grid, fake_quantize_rows, from_groups, to_groups
from jaxquant.kernels import backward, plain, ragged, sharded
from jaxquant.kernels.operands import Before, Coded, Operands, Settings, by_channel
from jaxquant.kernels.product import TRANSPOSED_PRODUCT
from jaxquant.kernels.registry import Implementation, Implementations, always

ONE_PASS = "no faster form: the float operation, plus one pass over the weight"

# The dtype in which a platform's matrix units take a product's floats.
FloatDtype = Callable[[Settings], Any]


def implementations(dtype: FloatDtype) -> Implementations:
    """Those of all that surrounds the product itself."""
    transposed = Implementation(ONE_PASS, always, partial(_transposed, dtype))
    rounded = partial(backward.ROUNDED_PRODUCT.definition, packing=UNTILED)
    return {
        TRANSPOSED_PRODUCT: [sharded.transposed_gathering_codes(transposed), transposed],
        ragged.RAGGED_PRODUCT: [Implementation(ONE_PASS, _fills_groups, partial(_ragged, dtype))],
        backward.ROUNDED_PRODUCT: [Implementation("untiled", always, rounded)],
        HADAMARD: [Implementation("bfloat16 terms", _is_float32, _rotate)],
        HADAMARD_DOWN: [Implementation("bfloat16 terms", always, _rotate_down)],
    }


def float_products(dtype: FloatDtype) -> list[Implementation]:
    """For any weights, and any window."""

    def multiply(operands: Operands, settings: Settings) -> Array:
        x = plain.rounded_inputs(operands, settings).astype(dtype(settings))
        values, scale = _values(plain.chosen_weights(operands, settings), x.dtype)
        # A GPU's convolution would widen its operands to match float32 sums.
        is_narrow = settings.window or (scale is None and settings.dtype == x.dtype)
        y = plain.contract(x, values, settings, settings.operand_dtype if is_narrow else "f4")
        return y if scale is None else y * by_channel(scale, y.ndim)

    def reads_codes(operands: Operands, settings: Settings) -> bool:
        return (
            bool(operands.weights and _is_read_in_place(operands.weights)) and not settings.window
        )

    return [
        Implementation("float product on the codes", reads_codes, around(multiply)),
        Implementation(ONE_PASS, lambda operands, settings: operands.weights, around(multiply)),
    ]


def _is_read_in_place(weights: Matrices) -> bool:
    """Whether XLA widens the codes inside a matmul."""
    is_native = weights.packing == UNTILED and weights.spec.levels.dot_dtype is not None
    return is_native and not weights.is_grouped


def _values(weights: Matrices, dtype: Any) -> tuple[Array, Array | None]:
    """`[matrix, depth, column]` in `dtype`, and any scales `[matrix, column]` still to apply."""
    if weights.spec.bits > 8:  # Their levels need float32.
        return weights.dequantize().astype(dtype), None
    (scale, zero_point), spec = weights.grid(), weights.spec
    levels = to_groups(_levels(weights, dtype), 1, spec.group_length(weights.depth))
    if not spec.symmetric:
        offset = jnp.asarray(zero_point - spec.levels.zero)
        # Rounding a zero point that lies between the levels would move its whole group.
        is_rounded = weights.has_float_zero_point and dtype == jnp.bfloat16
        for term in bfloat16_terms(offset, 2) if is_rounded else [offset.astype(dtype)]:
            levels -= term
    if not weights.is_grouped:
        return from_groups(levels, 1, weights.depth), scale[:, 0, 0]
    # A matrix unit cannot rescale its sums part of the way down.
    return from_groups(levels * scale.astype(dtype), 1, weights.depth), None


def _levels(weights: Matrices, dtype: Any) -> Array:
    table = weights.spec.levels
    if not isinstance(table, Table):
        return weights.levels(dtype)
    # For a gather, XLA would first write out every code in 32 bits.
    codes, *_ = weights.unpack()
    return lax.select_n(codes, *(jnp.full_like(codes, value, dtype) for value in table.values))


def _transposed(
    dtype: FloatDtype, g: Array, weights: Matrices, matrix: Array, settings: Settings
) -> list[Array]:
    if not _is_read_in_place(weights):  # Or XLA keeps every layer's values from the forward pass.
        g, weights = lax.optimization_barrier((g, weights))
    chosen = plain.chosen_weights(Operands(g, weights, matrix), settings)
    values, scale = _values(chosen, dtype(settings))
    scaled = (g if scale is None else g * by_channel(scale, 3)).astype(values.dtype)
    return [plain.contract(scaled, values.mT, settings, g.dtype)]


def _fills_groups(x: Array, weights: Matrices, matrix: Array, *_: Any, settings: Settings) -> bool:
    """With fewer rows than groups, picking each row's matrix reads less than one pass."""
    return x.shape[0] >= matrix.shape[0]


def _ragged(
    dtype: FloatDtype,
    x: Array,
    weights: Matrices,
    matrix: Array,
    sizes: Array,
    grid: Grid | None,
    settings: Settings,
) -> list[Array]:
    x = fake_quantize_rows(x, settings.activations, grid) if settings.activations else x
    chosen = plain.chosen_weights(Operands(x, weights, matrix), settings)
    values, scale = _values(chosen, dtype(settings))
    precision = lax.Precision.HIGHEST if settings.precise else None
    y = lax.ragged_dot(x.astype(values.dtype), values, sizes, precision, jnp.float32)
    return [y if scale is None else y * scale[ragged.group_of(sizes, len(x))]]


def around(multiply: plain.Multiply) -> Callable[[Operands, Settings], list[Array]]:
    """`plain.around`, in which one bfloat16 product scales and rotates bfloat16 inputs."""

    def run(operands: Operands, settings: Settings) -> list[Array]:
        if has_bfloat16_rotation(operands, settings):
            x, scale, block = before_rotation(operands, settings)
            # Each entry is a scale or its negative, so nothing is rounded before the sums.
            x, mix = to_groups(x, 2, block), to_groups(scale, 1, block)[..., None] * _signs(block)
            y = jnp.einsum("bmgk,bgkj->bmgj", x, mix, preferred_element_type=jnp.float32)
            before = Before(grid=operands.before.grid)
            operands = operands._replace(x=lax.collapse(y, 2) * block**-0.5, before=before)
            settings = replace(settings, norm=None)
        return plain.around(multiply)(operands, settings)

    return run


def has_bfloat16_rotation(operands: Operands, settings: Settings) -> bool:
    """Whether the basis is a scale and a rotation, and both scale and inputs are bfloat16."""
    basis = operands.before.basis
    if not basis or basis.scale is None or basis.order is not None or basis.block == 1:
        return False
    is_bfloat16 = basis.scale.dtype == settings.operand_dtype == jnp.bfloat16
    return is_bfloat16 and not isinstance(operands.x, Coded)


def before_rotation(operands: Operands, settings: Settings) -> tuple[Array, Array, int]:
    """For such a basis: the inputs after their norm, each batch's scale, and the block."""
    assert operands.before.basis
    basis = plain.chosen(operands.before.basis, operands, settings)
    normed, _ = plain.prepare(
        operands._replace(before=Before(operands.before.by_channel)), settings
    )
    return jnp.asarray(normed.x, jnp.bfloat16), jnp.asarray(basis.scale), basis.block


def _signs(block: int) -> Array:
    return jnp.asarray(hadamard_signs(block), jnp.bfloat16)


def bfloat16_terms(x: Array, count: int) -> list[Array]:
    """Terms of `x`'s sign, whose sum has its leading `8 * count` bits."""
    if count == 1:
        return [x.astype(jnp.bfloat16)]
    # By bits, because XLA may drop a cast to bfloat16.
    head = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -(2**16), jnp.float32)
    return [head.astype(jnp.bfloat16), *bfloat16_terms(x - head, count - 1)]


def _mix(blocks: Array, axis: int, terms: int) -> Array:
    """The Hadamard sums along an axis of float32, by one bfloat16 product."""
    signs = jnp.tile(_signs(blocks.shape[axis]), (terms, 1))
    stacked = jnp.concatenate(bfloat16_terms(blocks, terms), axis)
    sums = jnp.tensordot(stacked, signs, (axis, 0), preferred_element_type=jnp.float32)
    return jnp.moveaxis(sums, -1, axis)


def _is_float32(x: Array, block: int) -> bool:
    return x.dtype == jnp.float32


def _rotate(x: Array, block: int) -> list[Array]:
    return [_mix(to_groups(x, -1, block), x.ndim, 3).reshape(x.shape) * block**-0.5]


def _rotate_down(w: Array, factors: Array | None, block: int) -> list[Array]:
    """Two terms hold the integers that `factors` lead to, so their sums stay exact."""
    mix = partial(_mix, axis=2, terms=3 if factors is None else 2)
    return list(HADAMARD_DOWN.definition(w, factors, block, mix))
