"""Unedited Linen, NNX and Equinox models."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxquant as jq
from tests.helpers import assert_close, normal, relative_error
from tests.transform.checks import check, stored_leaves

KEY, SEQUENCE, TOKENS = jax.random.key(0), normal(0, 2, 5, 16), np.array([[1, 5, 29], [7, 7, 0]])


class Tied(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(30, 16)
        return embed.attend(nn.LayerNorm()(embed(tokens)))


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.tanh(nn.Dense(16)(x)), None


class Scanned(nn.Module):
    axis: int

    @nn.compact
    def __call__(self, x):
        options = {"variable_axes": {"params": self.axis}, "split_rngs": {"params": True}}
        return nn.scan(nn.remat(Step), length=3, **options)()(x, None)[0]


LINEN = {
    # Without biases, because the keys' has a gradient of zero, which leaves only noise to compare.
    "attention": (nn.MultiHeadDotProductAttention(2, use_bias=False), SEQUENCE, 4),
    "tied": (Tied(), TOKENS, 1),
    "scan 0": (Scanned(0), SEQUENCE, 1),
    "scan 1": (Scanned(1), SEQUENCE, 1),
    "lstm": (nn.RNN(nn.LSTMCell(8)), SEQUENCE, 8),
    "optimized lstm": (nn.RNN(nn.OptimizedLSTMCell(8)), SEQUENCE, 8),
    "gru": (nn.Bidirectional(nn.RNN(nn.GRUCell(8)), nn.RNN(nn.GRUCell(8))), SEQUENCE, 12),
}


@pytest.mark.slow_except("tied")
@pytest.mark.parametrize("name", LINEN)
def test_linen(name):
    model, x, weights = LINEN[name]
    check(model.apply, model.init(KEY, x), x, weights=weights)


CONVOLUTIONS = {
    "dense": (nn.Conv(6, (3, 3), strides=2), 2),
    "depthwise": (nn.Conv(8, (3, 3), feature_group_count=4, kernel_dilation=2), 2),
    "transposed": (nn.ConvTranspose(6, (3,), strides=(2,), transpose_kernel=True), 1),
    "3-D": (nn.Conv(6, (2, 2, 2), padding="CIRCULAR"), 3),
}


@pytest.mark.slow_except("depthwise")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_have_a_scale_for_each_true_output_channel(name):
    model, dims = CONVOLUTIONS[name]
    x = normal(0, 2, *[6] * dims, 4)
    params = model.init(KEY, x)
    check(model.apply, params, x, on_kernels=name in ("dense", "depthwise"))

    gains = 10.0 ** -jnp.arange(model.features)
    params["params"]["kernel"] *= gains[:, None] if name == "transposed" else gains
    x = x.at[0].multiply(1e-4)  # Each example has its own range too.
    apply = jq.quantized(model.apply, "w8a8")
    y = apply(jq.convert(apply, params, x), x)
    assert relative_error(y[0] / gains, model.apply(params, x)[0] / gains) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["w8", "w8a8"])
def test_a_nan_stays_in_its_example(preset):
    model, x = nn.Conv(4, (3, 3)), normal(0, 3, 32, 32, 8).at[1, 9, 9, 0].set(jnp.nan)
    apply = jq.quantized(model.apply, preset)
    y = apply(jq.convert(apply, model.init(KEY, x), x), x)
    assert jnp.isnan(y[1, 9, 9]).all() and jnp.isfinite(y[::2]).all()


@pytest.mark.slow
def test_linen_keywords_and_mutable_state():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dropout(0.5)(nn.BatchNorm(not train)(nn.Dense(8)(x)), not train)

    params = Model().init(KEY, SEQUENCE, False)
    options = {"train": True, "mutable": True, "rngs": {"dropout": KEY}}
    y, state = jq.quantized(Model().apply, "w8a8")(params, SEQUENCE, **options)
    assert_close((y, state), Model().apply(params, SEQUENCE, **options), 0.05)
    assert_close(state["params"], params["params"], 0)


@pytest.mark.slow_except("(2, 0, 1)")
@pytest.mark.parametrize("sizes", [(2, 0, 1), (1, 30, 6), (0, 0, 40)], ids=str)
def test_ragged_dot_gives_each_expert_its_own_scales(sizes):
    def fn(w, x):
        return jax.lax.ragged_dot(x, w[1], jnp.array(sizes))

    w = normal(0, 2, 3, 40, 20) * jnp.array([1, 0.1, 0.01])[:, None, None]
    assert check(fn, w, normal(1, min(sum(sizes) + 1, 40), 40) / 6).scale.shape[:2] == (2, 3)


@pytest.mark.slow
def test_nnx_state():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Embed(30, 16, rngs=rngs), nnx.LinearGeneral(16, (2, 4), rngs=rngs))
    graph, state = nnx.split(model)

    def fn(state, x):
        return nnx.merge(graph, state)(x)

    check(fn, state, TOKENS, weights=2)
    paths = [row.path for row in jq.report(jq.quantized(fn, "w8"), state, TOKENS).rows]
    assert paths == ["layers/0/embedding", "layers/1/bias", "layers/1/kernel"]
    with pytest.raises(TypeError, match=r"jq\.nnx"):
        jq.quantized(lambda model, x: model(x), "w8")(model, TOKENS)


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("batched", [False, True])
def test_equinox(batched):
    layers = [eqx.nn.Embedding(30, 16, key=KEY), eqx.nn.MLP(16, 4, 24, 1, key=KEY)]
    model, x = eqx.nn.Sequential(layers), jnp.asarray(TOKENS[0] if batched else TOKENS[0, 1])
    apply = jq.quantized(lambda model, x: (jax.vmap(model) if batched else model)(x), "w4")
    stored = jq.convert(apply, model, x)
    assert len(stored_leaves(stored)) == 3
    assert "dequantized" not in str(jq.report(apply, stored, x))
    assert_close(eqx.filter_jit(apply)(stored, x), apply.fn(jq.dequantize_tree(stored), x), 1e-4)
    with pytest.raises(TypeError, match="holds its own weights"):
        jq.quantized(model, "w4")
