"""Whole models and fused layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxquant as jq
from tests.export.models import quantized
from tests.helpers import assert_close, normal, relative_error


@pytest.mark.slow_except("cnn-w8a8-full-*", "pooled-w8a8-k*")
@pytest.mark.parametrize(
    ("name", "recipe", "kernels"),
    [
        ("cnn", "w8a8-static", {"QLinearConv": 1, "ConvInteger": 1, "MatMulIntegerToFloat": 2}),
        ("cnn", "w8a8-full", {"QLinearConv": 3, "QLinearAdd": 1, "MatMulIntegerToFloat": 1}),
        ("pooled", "w8a8-full", {"QLinearConv": 1, "NhwcMaxPool": 1}),
        ("pooled", "w8a8", {"MatMulIntegerToFloat": 1}),
        ("llama", "w8a8", {"MatMulIntegerToFloat": 8}),
        ("llama", "w4a8", {"MatMulNBits": 8}),
        ("stack", "w8a8-static", {"MatMulIntegerToFloat": 8}),
        ("lstm", "w8a8-static", {"MatMulIntegerToFloat": 8, "Loop": 1}),
        ("gru", "w4a8", {"MatMulNBits": 6, "Loop": 1}),
    ],
)
def test_a_model_agrees_is_small_and_runs_on_integer_kernels(export, name, recipe, kernels):
    apply, q, ranges, x, exact = quantized(name, recipe)
    is_dynamic = name in ("cnn", "llama", "gru")
    exported = export(apply, q, x, ranges=ranges, dynamic_batch=is_dynamic)

    ours = jax.tree.leaves(apply(q, x, ranges=ranges))[0]
    # A value on the border of two codes may go either way, which is as large as its rounding error.
    # An integer convolution also rounds its result before it adds a residual.
    share = 1 if "QLinearAdd" in kernels else 0.5
    assert relative_error(exported(x)[0], ours) < share * relative_error(ours, exact)
    if is_dynamic:
        assert_close(exported(x[:1])[0], exported(x)[0][:1])
    assert exported.path.stat().st_size < 1.3 * sum(x.nbytes for x in jax.tree.leaves(q))
    assert {name: exported.kernels[name] for name in kernels} == kernels


@pytest.mark.slow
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
