"""Norms and elementwise functions inside a product, against the same recipe with nothing fused."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from tests.helpers import assert_close, normal

SHAPE = (2, 5, 40)
X = normal(0, *SHAPE)
PARAMS = {"w": normal(1, 40, 40) / 6, "v": normal(2, 40, 40) / 6, "b": normal(3, 40)}


def rms(x, gain):
    return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * (1 + gain)


def two_pass_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1)[..., None] + 1e-5) * gain


def layer_norm(x, gain):
    return nn.LayerNorm().apply({"params": {"scale": gain, "bias": -gain}}, x)


def read_twice(p, x):
    y = x @ p["w"]
    return jnp.tanh(y), y.sum()


# Name: a function, and what the product of `w` takes in.
MODELS = {
    "rms norm": (lambda p, x: rms(x, p["b"]) @ p["w"], "norm + matmul, fused"),
    "two-pass norm": (lambda p, x: two_pass_norm(x, p["b"]) @ p["w"], "norm + matmul, fused"),
    "flax's rms norm": (
        lambda p, x: nn.RMSNorm().apply({"params": {"scale": p["b"]}}, x) @ p["w"],
        "norm + matmul, fused",
    ),
    "norm with a float power": (
        lambda p, x: x * jax.lax.rsqrt((x**2.0).mean(-1, keepdims=True)) @ p["w"],
        "norm + matmul, fused",
    ),
    "norm with jnp.var": (
        lambda p, x: (
            (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, ddof=1, keepdims=True)) @ p["w"]
        ),
        "norm + matmul, fused",
    ),
    "mapped norm with jnp.var": (
        lambda p, x: jax.vmap(jax.vmap(lambda x: x / x.var(keepdims=True)))(x) @ p["w"],
        "norm + matmul, fused",
    ),
    "variance of columns": (lambda p, x: x / x.var(1, keepdims=True) @ p["w"], "matmul ("),
    "layer norm": (lambda p, x: layer_norm(x, p["b"]) @ p["w"] + x, "norm + matmul + residual,"),
    "norm of columns": (lambda p, x: x / (x * x).sum(1, keepdims=True) @ p["w"], "matmul ("),
    "gate": (lambda p, x: nn.silu(x @ p["v"]) * (x @ p["w"]), "matmul + elementwise, fused"),
    "gelu": (lambda p, x: nn.gelu(x @ p["w"] + p["b"]), "matmul + scale and shift + elementwise"),
    "relu, then more": (lambda p, x: nn.relu(x @ p["w"]) * p["b"] - x, "matmul + clamp + element"),
    "reversed": (lambda p, x: p["b"] - x @ p["w"] / p["b"], "matmul + scale and shift, fused"),
    "by row": (lambda p, x: x @ p["w"] * x[..., :1], "matmul ("),
    "read twice": (read_twice, "matmul ("),
    "weight first": (
        lambda p, x: jax.vmap(lambda x: jnp.tanh(p["w"] @ x + p["b"]))(x[0]),
        "matmul + scale and shift + elementwise",
    ),
    "heads": (
        lambda p, x: (
            jnp.einsum("btd,dhk->bthk", x, p["w"].reshape(40, 4, 10)) + p["b"].reshape(4, 10)
        ),
        "matmul + scale and shift, fused",
    ),
}


def note(apply, *args, **kwargs):
    return next(row.note for row in jq.report(apply, *args, **kwargs).rows if row.path == "w")


@pytest.mark.parametrize("name", MODELS)
def test_a_fused_product_computes_what_its_equations_do(name):
    fn, phrase = MODELS[name]
    apply = jq.quantized(fn, "w4")
    stored = jq.convert(apply, PARAMS, X)
    assert note(apply, stored, X).startswith(phrase)
    assert_close(apply(stored, X), jax.jit(fn)(jq.dequantize_tree(stored), X), 1e-4)


@pytest.mark.slow_except("w8a8")
@pytest.mark.parametrize("recipe", ["w8a8", "fp8"])
def test_a_block_under_every_transformation(recipe):
    def block(p, x):
        h = rms(x, p["b"])
        return x + nn.silu(h @ p["v"]) * (h @ p["w"])

    apply = jq.quantized(block, recipe)
    stored = jq.convert(apply, PARAMS, X)
    y = apply(stored, X)
    np.testing.assert_array_equal(apply(PARAMS, X), y)
    # A derivative runs the equations themselves, once.
    value, _ = jax.jit(lambda x: jax.jvp(partial(apply, stored), (x,), (x,)))(X)
    assert_close(value, y, 2e-3)
    assert_close(jax.vmap(partial(apply, stored))(X), y)
    both = jax.tree.map(lambda part: jnp.stack([part, part]), stored)
    assert_close(jax.vmap(apply)(both, X), y)
    assert_close(jax.vmap(lambda b: apply(stored | {"b": b}, X))(both["b"])[1], y)


@pytest.mark.optimized
@pytest.mark.parametrize("name", ["exp", "logistic", "tanh", "erf", "erfc", "rsqrt"])
def test_each_function_keeps_float32s_precision_and_its_tails(name):
    function = getattr(jax.lax, name)
    sizes = np.concatenate([np.geomspace(1e-12, 9, 500), np.linspace(0, 87, 200), [1e4, np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype("f4")
    apply = jq.quantized(lambda p, x: function(x @ p["w"] + p["b"]), "w8")
    params, zeros = {"w": np.ones((8, len(x)), "f4"), "b": x}, np.zeros((1, 8), "f4")
    assert "elementwise" in note(apply, params, zeros)
    with jax.enable_x64():
        expected = np.asarray(function(x.astype("f8") + 0))
    (y,) = apply(jq.convert(apply, params, zeros), zeros)
    # The square in erfc's exponent is rounded, as it is in XLA's.
    np.testing.assert_allclose(y, expected, 1e-5 if name == "erfc" else 6e-7, 2e-38)


@pytest.mark.parametrize("recipe", ["w8a8-static", "w8a8"])
def test_statistics_fuse_from_any_argument(recipe):
    def model(p, statistics, x):
        mean, variance = statistics
        return nn.relu((x @ p["w"] - mean) * jax.lax.rsqrt(variance) + p["b"])

    apply, statistics = jq.quantized(model, recipe), (normal(4, 40), 1 + normal(5, 40) ** 2)
    ranges = jq.calibrate(apply, PARAMS, [(statistics, X)]) if apply.recipe.static else None
    stored = jq.convert(apply, PARAMS, statistics, X)
    assert note(apply, stored, statistics, X).startswith("matmul + scale and shift + clamp, fused")
    assert_close(apply(stored, statistics, X, ranges=ranges), model(PARAMS, statistics, X), 0.02)
