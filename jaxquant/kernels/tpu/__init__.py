"""Products on TPUs. Each is one of XLA's own over the whole depth, in 8 bits or in bfloat16."""

import jax.numpy as jnp
import numpy as np

from jaxquant.kernels import plain, sharded, xla
from jaxquant.kernels.operands import Settings
from jaxquant.kernels.product import PRODUCT
from jaxquant.kernels.registry import Implementation, Implementations


def implementations() -> Implementations:
    narrow = xla.around(plain.narrow_product)
    products = sharded.gathering_codes(
        Implementation("8-bit product", plain.is_one_narrow_product, narrow),
        *xla.float_products(_float_dtype),
    )
    return {**xla.implementations(_float_dtype), PRODUCT: products}


def _float_dtype(settings: Settings) -> np.dtype:
    """A TPU multiplies float32 as bfloat16 too, unless it is asked for more."""
    return settings.operand_dtype if settings.precise else np.dtype(jnp.bfloat16)
