"""Whole models and fused layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from examples.llama import Config, Llama
from tests.helpers import assert_close, normal, relative_error


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(True)(nn.Conv(32, (3, 3), 2)(x)))
        y = nn.relu6(nn.Conv(32, (3, 3), feature_group_count=32)(x))
        x = nn.relu(x + nn.Conv(32, (1, 1))(y))
        return nn.Dense(100)(x.reshape(x.shape[0], -1))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.MultiHeadDotProductAttention(4)(x), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        layers = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return layers()(x, None)[0]


MODELS = {
    "cnn": (Network(), normal(0, 3, 12, 12, 3)),
    "pooled": (
        nn.Sequential([nn.Conv(64, (3, 3)), lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME")]),
        normal(0, 3, 6, 6, 64),
    ),
    "llama": (
        Llama(Config(1000, 128, 128, 1, 4, 4, 32, (0.1,) * 16)),
        jnp.arange(18).reshape(3, 6),
    ),
    "stack": (Stack(), normal(0, 3, 5, 128)),
    "lstm": (nn.RNN(nn.OptimizedLSTMCell(128)), normal(0, 3, 4, 128)),
    "gru": (nn.RNN(nn.GRUCell(128), reverse=True), normal(0, 3, 4, 128)),
}


def random_params(model, x):
    """No bias is zero, and some of a norm's gains are negative."""
    rng = np.random.default_rng(1)

    def draw(path, like):
        values = rng.normal(size=like.shape).astype(np.float32)
        return {"var": 1 + abs(values), "scale": values}.get(path[-1].key, values / 12)

    return jax.tree.map_with_path(draw, jax.eval_shape(model.init, jax.random.key(0), x))


@pytest.mark.parametrize(
    ("name", "recipe", "kernels"),
    [
        ("cnn", "w8a8-static", {"QLinearConv": 1, "ConvInteger": 1, "MatMulIntegerToFloat": 2}),
        ("pooled", "w8a8-full", {"QLinearConv": 1, "NhwcMaxPool": 1}),
        ("pooled", "w8a8", {"ConvInteger": 1}),
        ("llama", "w8a8", {"MatMulNBits": 8}),
        ("stack", "w8a8-static", {"MatMulIntegerToFloat": 8}),
        ("lstm", "w8a8-static", {"MatMulIntegerToFloat": 8, "Loop": 1}),
        ("gru", "w4a8", {"MatMulNBits": 6, "Loop": 1}),
    ],
)
def test_a_model_agrees_is_small_and_runs_on_integer_kernels(export, name, recipe, kernels):
    model, x = MODELS[name]
    apply, params = jq.quantized(model.apply, recipe), random_params(model, x)
    ranges = jq.calibrate(apply, params, [x]) if apply.recipe.static else None
    q = jq.convert(apply, params, x)
    is_dynamic = name in ("cnn", "llama", "gru")
    exported = export(apply, q, x, ranges=ranges, dynamic_batch=is_dynamic)

    ours, exact = (
        jax.tree.leaves(y)[0] for y in (apply(q, x, ranges=ranges), jax.jit(model.apply)(params, x))
    )
    # A value on the border of two codes may go either way, which is as large as its rounding error.
    assert relative_error(exported(x)[0], ours) < relative_error(ours, exact) / 2
    if is_dynamic:
        assert_close(exported(x[:1])[0], exported(x)[0][:1])
    assert exported.path.stat().st_size < 1.3 * sum(x.nbytes for x in jax.tree.leaves(q))
    assert {name: exported.kernels[name] for name in kernels} == kernels


@pytest.mark.parametrize("weights", [jq.Spec("int4"), jq.Spec("int8", group_size=8)], ids=str)
def test_a_fused_layer_keeps_its_bias_whatever_its_gain(export, weights):
    def conv(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))

    def model(p, x):
        y = conv(x, p["first"]) * jnp.array([1, -1, 0, 1e-12]) + jnp.array([0.0, 1, 2, 3])
        return conv(nn.relu6(y), p["copy"])

    x, params = (
        normal(0, 2, 6, 6, 8),
        {"first": normal(1, 3, 3, 8, 4) / 4, "copy": jnp.eye(4)[None, None]},
    )
    recipe = jq.Recipe(weights, jq.Spec("int8", symmetric=False), static=True)
    apply = jq.quantized(model, recipe)
    ranges, q = jq.calibrate(apply, params, [x]), jq.convert(apply, params, x)
    exported = export(apply, q, x, ranges=ranges)
    misses = abs(exported(x)[0] - apply(q, x, ranges=ranges))
    # The int32 bias is rounded, which may move a value on the border to the next code.
    assert misses.max() < 1.01 * 6 / 255 and (misses > 1e-5).mean() < 0.02
    assert exported.kernels["QLinearConv"] == (weights.group_size is None)
