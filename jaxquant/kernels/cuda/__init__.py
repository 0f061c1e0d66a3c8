"""Operations on NVIDIA GPUs. Those that XLA runs by itself serve AMD's too."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.kernels import sharded, xla
from jaxquant.kernels.cuda import products
from jaxquant.kernels.product import PRODUCT, TRANSPOSED_PRODUCT
from jaxquant.kernels.registry import Implementation, Implementations
from jaxquant.ops.numerics import DIVIDE


def implementations() -> Implementations:
    shared = xla.implementations(products.float_dtype)
    return {
        **shared,
        PRODUCT: [sharded.BY_SHARD, *products.IMPLEMENTATIONS],
        TRANSPOSED_PRODUCT: [sharded.TRANSPOSED_BY_SHARD, *shared[TRANSPOSED_PRODUCT]],
        DIVIDE: [Implementation("float64", lambda a, b: a.dtype == jnp.float32, _divide)],
    }


def _divide(a: Array, b: Array) -> list[Array]:
    """On a GPU, XLA's float32 division is off by up to two units in the last place."""
    with jax.enable_x64():
        # LLVM would narrow a float64 division by `b` itself. This rounds to the same float32.
        return [(a.astype(jnp.float64) * (3 / (3 * b.astype(jnp.float64)))).astype(a.dtype)]
