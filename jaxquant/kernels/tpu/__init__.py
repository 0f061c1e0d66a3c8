"""Products on TPUs. Each is one of XLA's own over the whole depth, in 8 bits or in bfloat16."""

from functools import partial

import jax.numpy as jnp

from jaxquant.kernels import plain
from jaxquant.kernels.operands import Operands, Settings
from jaxquant.kernels.product import PRODUCT
from jaxquant.kernels.registry import Implementation, Implementations


def implementations() -> Implementations:
    narrow = plain.around(plain.narrow_product)
    # A matrix unit cannot rescale its sums part of the way down, so groups are scaled before.
    scaled = plain.around(partial(plain.float_product, dtype=jnp.bfloat16))
    return {
        PRODUCT: [
            Implementation("8-bit product", plain.is_one_narrow_product, narrow),
            Implementation("bfloat16 product", _may_use_bfloat16, scaled),
        ]
    }


def _may_use_bfloat16(operands: Operands, settings: Settings) -> bool:
    """A TPU multiplies float32 so too, unless it is asked for more."""
    return operands.weights is not None and not settings.precise
