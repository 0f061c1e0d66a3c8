"""Chooses the kernel for a layer."""

import math
from typing import Any

from jaxquant.arrays import Spec
from jaxquant.kernels.cpu.channelwise import MOST_CHANNELS, MOST_TAPS, Channelwise
from jaxquant.kernels.cpu.convolution import Convolution
from jaxquant.kernels.cpu.epilogue import Ends
from jaxquant.kernels.cpu.product import Product


def choose_layer(
    operands: Any, window: Any, spec: Spec | None, as_float: bool
) -> Channelwise | Convolution | None:
    ends, weights, taps = (
        Ends.of(operands, spec, as_float),
        operands.weights,
        math.prod(window.size),
    )
    is_channelwise = weights is None or (weights.depth == taps and window.groups > 1)
    if is_channelwise and taps <= MOST_TAPS and operands.affine.shape[1] <= MOST_CHANNELS:
        return Channelwise(
            ends, window.operation, window.size, window.strides[1], window.dilation[1]
        )
    product = weights and Product.choose(
        weights, Spec("int8") if ends.is_coded else None, False, False
    )
    kernel = Convolution(ends, product) if product else None
    return kernel if kernel and kernel.fits(weights.depth) else None
