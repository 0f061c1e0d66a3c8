"""A matmul whose backward pass is quantized too, with stochastic rounding."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxquant._compat import standard_promotion
from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import TILED, Packing
from jaxquant.arrays.rounding import fit_grid, uniform_noise
from jaxquant.kernels.product import matmul
from jaxquant.native.primitive import Operation, vary_together
from jaxquant.ops.derivatives import straight_through


def product(x: Array, w: Array | Matrices, seed: Array, spec: Spec) -> Array:
    """`x[b] @ w[b]`, whose backward products are in `spec`'s format.

    The incoming gradient is rounded stochastically, by the uint32 `seed`, so it stays unbiased.
    """
    w = w if isinstance(w, Matrices) else w.astype(jnp.float32)
    leaves, tree = jax.tree.flatten((x.astype(jnp.float32), w, seed))
    x, w, seed = jax.tree.unflatten(tree, vary_together(*leaves))
    return _product(x, w, seed, spec)


def _float_product(x: Array, w: Array | Matrices) -> Array:
    return x @ (w.dequantize() if isinstance(w, Matrices) else w)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _product(x: Array, w: Array | Matrices, seed: Array, spec: Spec) -> Array:
    return _float_product(x, w)


@standard_promotion()
def _backward(spec: Spec, saved: tuple[Any, ...], g: Array) -> tuple[Array, Array | None, None]:
    x, w, seed = saved
    is_stored = isinstance(w, Matrices)

    def rounded(a: Array, gradient: Array, seed: Array) -> Array:
        return ROUNDED_PRODUCT(*lax.stop_gradient((a, gradient)), seed, spec=spec)[0]

    # The gradient takes the weights' place in both, so that `w` is neither packed nor transposed.
    values = w.dequantize(after=g) if is_stored else w
    dx = _transpose(rounded(values, _transpose(g), seed))
    # The float products are there only for derivatives of a higher order.
    dx = straight_through(dx, g @ values.mT)
    if is_stored:
        return dx, None, None
    return dx, straight_through(rounded(_transpose(x), g, ~seed), x.mT @ g), None


def _rounded_product(
    a: Array, g: Array, seed: Array, spec: Spec, packing: Packing = TILED
) -> list[Array]:
    """`a[b] @ g[b]`, with both rounded. It is a primitive so that lowering picks the packing."""
    # E5M2 has the range that gradients need; weights and activations want E4M3's precision.
    other = replace(spec, format="fp8_e4m3") if spec.format == "fp8_e5m2" else spec
    return [matmul(a, Matrices.quantize(g, spec, seed, packing), np.arange(len(g)), other)]


def _transpose(x: Array) -> Array:
    return TRANSPOSE(x)[0]


ROUNDED_PRODUCT = Operation("rounded_product", _rounded_product)
TRANSPOSE = Operation("transpose_matrices", lambda x: [x.mT])
_product.defvjp(lambda x, w, seed, spec: (_float_product(x, w), (x, w, seed)), _backward)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def round_gradient(y: Array, seed: Array, spec: Spec, shared: tuple[int, ...]) -> Array:
    """Equals `y`. Its gradient is rounded stochastically, with scales shared along some axes."""
    return y


@standard_promotion()
def _rounded(spec: Spec, shared: tuple[int, ...], seed: Array, g: Array) -> tuple[Array, None]:
    grid = fit_grid(g.astype(jnp.float32), shared, spec)
    rounded = grid.round(g, spec, uniform_noise(g.shape, seed))
    return straight_through(rounded.astype(g.dtype), g), None


round_gradient.defvjp(lambda y, seed, spec, shared: (y, seed), _rounded)
