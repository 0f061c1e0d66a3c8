"""Operations on CPUs, tuned for each instruction set."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxquant.arrays.basis import HADAMARD, HADAMARD_DOWN, ROUND_IN_BASIS
from jaxquant.arrays.matrices import DEQUANTIZE, QUANTIZE
from jaxquant.kernels import plain, sharded
from jaxquant.kernels.attention import ATTENTION
from jaxquant.kernels.backward import TRANSPOSE
from jaxquant.kernels.cpu import (
    attention,
    fake_quant,
    hadamard,
    isa,
    magnitude,
    matrices,
    norm,
    products,
    rounded_inputs,
    transpose,
)
from jaxquant.kernels.norm import NORM
from jaxquant.kernels.operands import Operands, Settings
from jaxquant.kernels.product import PRODUCT, TRANSPOSED_PRODUCT
from jaxquant.kernels.registry import Feature, Implementation, Implementations
from jaxquant.kernels.siblings import SIBLINGS
from jaxquant.native.kernel import SMALLEST_PASS
from jaxquant.ops.fake_quant import ROUND, ROUTE
from jaxquant.ops.numerics import LARGEST_MAGNITUDE


def implementations() -> Implementations:
    name = isa.current().name

    def tuned(accepts: Callable[..., bool], run: Callable[..., Any]) -> list[Implementation]:
        return [Implementation(name, accepts, run, Feature.NATIVE_CODE)]

    in_float = Implementation("float product", _convolves, plain.around(plain.dequantized_product))
    return {
        PRODUCT: [sharded.BY_SHARD, *products.implementations(name), in_float],
        SIBLINGS: tuned(products.are_alike, products.together),
        TRANSPOSED_PRODUCT: [sharded.TRANSPOSED_BY_SHARD],
        ATTENTION: tuned(attention.can_attend, attention.attend),
        NORM: tuned(norm.can_norm, norm.norm),
        LARGEST_MAGNITUDE: tuned(magnitude.can_find, magnitude.find),
        TRANSPOSE: tuned(_has_whole_blocks, transpose.Transpose()),
        QUANTIZE: tuned(matrices.can_quantize, matrices.quantize),
        DEQUANTIZE: tuned(matrices.can_dequantize, matrices.dequantize),
        HADAMARD: tuned(hadamard.can_rotate, hadamard.rotate),
        HADAMARD_DOWN: tuned(hadamard.can_rotate_down, hadamard.rotate_down),
        ROUND_IN_BASIS: tuned(rounded_inputs.can_round, rounded_inputs.round_in_basis),
        ROUND: tuned(_is_large, fake_quant.round_),
        ROUTE: tuned(_is_large, fake_quant.route),
    }


def _convolves(operands: Operands, settings: Settings) -> bool:
    """On a CPU, XLA has fast convolutions only for floats."""
    return settings.window is not None and operands.weights is not None


def _is_large(x: Array, *operands: Array, **settings: bool) -> bool:
    return x.size >= SMALLEST_PASS


def _has_whole_blocks(x: Array) -> bool:
    return _is_large(x) and min(x.shape[1:]) >= transpose.SIDE
