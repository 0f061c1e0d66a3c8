"""Short ways to run a product, as a platform does and by its definition."""

import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.arrays.matrices import Matrices
from jaxquant.kernels import plain, product
from jaxquant.kernels.operands import After, Before, Operands, Settings
from jaxquant.kernels.window import Window

FIRST = np.zeros(1, np.int32)
quantize = jax.jit(Matrices.quantize, static_argnums=(1, 3))
dequantize = jax.jit(Matrices.dequantize)


def tuned_and_plain(f, *args, kernels=(r"\w+",), may_decline=False):
    """Each leaf of `f(*args)` beside its definition, for tests that run on a CPU.

    A kernel must match each pattern in `kernels`, or both sides would be one program.
    With `may_decline`, Hypothesis draws another example instead.
    """
    jitted = jax.jit(lambda *args: jax.tree.leaves(f(*args)))
    lowered = jitted.lower(*args)
    missing = [each for each in kernels if not re.search(f"jaxquant_{each}_", lowered.as_text())]
    if may_decline:
        hypothesis.assume(not missing)
    assert not missing
    # An exported program holds only the plain definition.
    exported = jax.export.export(jitted, platforms=["cpu"])(*args)
    return list(zip(*jax.device_get((lowered.compile()(*args), exported.call(*args))), strict=True))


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
