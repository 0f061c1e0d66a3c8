"""A matmul whose backward pass is quantized too, with stochastic rounding."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import fit_grid, uniform_noise
from jaxquant.kernels.matmul import matmul
from jaxquant.ops.numerics import vary_together


def product(x: Array, w: Array, seed: Array, spec: Spec) -> Array:
    """`x[b] @ w[b]`, whose two backward products run in `spec`'s format.

    The incoming gradient is rounded stochastically, by the uint32 `seed`, so it stays unbiased.
    """
    return _product(*vary_together(x.astype(jnp.float32), w.astype(jnp.float32), seed), spec)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _product(x: Array, w: Array, seed: Array, spec: Spec) -> Array:
    return x @ w


def _backward(spec: Spec, saved: tuple[Array, ...], g: Array) -> tuple[Array, Array, None]:
    x, w, seed = saved
    index = jnp.arange(len(g))
    # E5M2 has the range that gradients need; weights and activations want E4M3's precision.
    other = replace(spec, format="fp8_e4m3") if spec.format == "fp8_e5m2" else spec
    # The gradient takes the weights' place in both, so that `w` is neither packed nor transposed.
    dx = matmul(w, Matrices.quantize(g.mT, spec, seed), index, other).mT
    dw = matmul(x.mT, Matrices.quantize(g, spec, ~seed), index, other)
    return dx, dw, None


_product.defvjp(lambda x, w, seed, spec: (x @ w, (x, w, seed)), _backward)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def round_gradient(y: Array, seed: Array, spec: Spec, shared: tuple[int, ...]) -> Array:
    """Equals `y`. Its gradient is rounded stochastically, with scales shared along some axes."""
    return y


def _rounded(spec: Spec, shared: tuple[int, ...], seed: Array, g: Array) -> tuple[Array, None]:
    grid = fit_grid(g.astype(jnp.float32), shared, spec)
    return grid.round(g, spec, uniform_noise(g.shape, seed)).astype(g.dtype), None


round_gradient.defvjp(lambda y, seed, spec, shared: (y, seed), _rounded)
