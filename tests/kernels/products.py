"""Short ways to run a product, as a platform does and by its definition."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.arrays.matrices import Matrices
from jaxquant.kernels import plain, product
from jaxquant.kernels.operands import After, Before, Operands, Settings
from jaxquant.kernels.window import Window

FIRST = np.zeros(1, np.int32)
quantize = jax.jit(Matrices.quantize, static_argnums=(1, 3))


def by_definition(x, weights, activations, precise=False, grid=None):
    """`x[b] @ weights[b]`."""
    operands = Operands(x, weights, np.arange(len(x)), Before(grid=grid))
    settings = Settings(activations=activations, precise=precise)
    return jax.jit(lambda operands: plain.multiply(operands, settings))(operands)


def encode(images, spec, grid):
    operands = Operands(images, None, FIRST, after=After(grid=grid))
    return product(operands, Settings(Window("sum"), dtype=None, output=spec)).coded


def by_channel(*terms):
    return [jnp.asarray(term)[None] for term in terms]
