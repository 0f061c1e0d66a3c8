"""Fused integer inference against the same recipe in training, which fuses nothing."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxquant as jq
from tests.helpers import assert_close, normal, relative_error
from tests.transform.checks import usual_report

KEY, IMAGES = jax.random.key(0), normal(0, 3, 10, 10, 3)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        def unit(x, features, size, **options):
            return nn.BatchNorm(not train)(nn.Conv(features, size, **options)(x))

        x = nn.max_pool(nn.relu(unit(x, 16, (3, 3))), (3, 3), (2, 2), "SAME")
        y = nn.relu6(unit(x, 16, (3, 3), feature_group_count=16))
        x = nn.relu(unit(y, 24, (1, 1)) + unit(x, 24, (3, 3), feature_group_count=2))
        x = x + nn.Dense(24)(jnp.clip(nn.Dense(40)(x), -1, 2))
        x = nn.avg_pool(jnp.concatenate([x, nn.relu(unit(x, 8, (1, 1)))], -1), (2, 2))
        return nn.Dense(5)(x.reshape(len(x), -1))


def trained(model, x):
    """Variables with random statistics, negative gains among them."""

    def perturb(path, leaf):
        noise = normal(len(str(path)), *leaf.shape)
        return {"var": 0.5 + noise**2, "kernel": leaf}.get(path[-1].key, noise)

    return jax.tree.map_with_path(perturb, jax.jit(model.init)(KEY, x))


def kernel_calls(f, *args, **kwargs):
    text = jax.jit(f).lower(*args, **kwargs).compile().as_text()
    return [line for line in text.splitlines() if 'custom_call_target="jaxquant_' in line], text


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["w8a8-static", "w8a8-full"])
def test_stored_and_fused_is_the_model_that_was_trained(recipe):
    params, apply = trained(Net(), IMAGES), jq.quantized(Net().apply, recipe)
    ranges = jq.calibrate(apply, params, [IMAGES], method="min_max")
    stored = jq.convert(apply, params, IMAGES)
    y, unfused = apply(stored, IMAGES, ranges=ranges), apply(params, IMAGES, ranges=ranges)
    # Float rounding may move a rare code by a step; quantization moves them all.
    assert (
        relative_error(y, unfused)
        < relative_error(y, jax.jit(Net().apply)(params, IMAGES)) / 4
        < 0.02
    )
    assert_close(apply(stored, IMAGES[:1], ranges=ranges), y[:1])
    assert_close(jax.vmap(lambda x: apply(stored, x[None], ranges=ranges)[0])(IMAGES), y)
    narrow = IMAGES.astype(jnp.bfloat16)
    assert jax.eval_shape(apply, stored, narrow, ranges=ranges).dtype == jnp.float32

    gradient = jax.jit(jax.grad(lambda x, p: apply(p, x, ranges=ranges).sum()))
    assert_close(gradient(IMAGES, stored), gradient(IMAGES, params), 0.1)
    y_nan = apply(stored, IMAGES.at[1, 4, 4, 0].set(jnp.nan), ranges=ranges)
    assert jnp.isnan(y_nan[1]).all() and (y_nan[::2] == y[::2]).all()

    assert "conv + scale and shift + residual + clamp, fused" in str(
        jq.report(apply, stored, IMAGES)
    )
    if jax.default_backend() == "cpu":
        calls, text = kernel_calls(apply, stored, IMAGES, ranges=ranges)
        assert sum("Convolution" in call or "Matmul" in call for call in calls) == 7
        assert " convolution(" not in text and "reduce-window(" not in text
        # The depthwise layer hands on codes alone.
        assert any("= (u8[1,3,5,5,16]" in call for call in calls)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["w8a8-static", "w8a8-full"])
def test_batch_norm_in_training_is_left_alone_and_observing_starts_every_range(recipe):
    params, apply = trained(Net(), IMAGES), jq.quantized(Net().apply, recipe)
    options = {"train": True, "mutable": ["batch_stats"]}
    observed, ranges = jq.observe(apply)(params, IMAGES, **options)
    assert_close(observed, jax.jit(lambda p: Net().apply(p, IMAGES, **options))(params), 0.15)
    assert_close(
        apply(jq.convert(apply, params, IMAGES), IMAGES, ranges=ranges, **options), observed, 0.03
    )


def test_a_layer_that_calibration_never_saw_fire_gives_zeros():
    def fn(w, x):
        return jax.nn.relu(x @ w[0] - 50) @ w[1]

    apply, w, x = jq.quantized(fn, "w8a8-static"), [normal(0, 8, 8)] * 2, normal(1, 4, 8)
    y = apply(jq.convert(apply, w, x), x, ranges=jq.calibrate(apply, w, [x]))
    assert (abs(y) < 1e-20).all()


@pytest.mark.slow_except("w8a8-static")
@pytest.mark.parametrize("recipe", ["w8", "w4a8", "w8a8-static"])
def test_channels_first_runs_on_the_kernel(recipe):
    first, second = eqx.nn.Conv2d(3, 8, 3, padding=1, key=KEY), eqx.nn.Conv1d(8, 6, 2, key=KEY)
    model, x = (first, second), IMAGES.transpose(0, 3, 1, 2)
    apply = jq.quantized(
        lambda m, x: jax.vmap(lambda x: m[1](jax.nn.relu(m[0](x)).reshape(8, -1)))(x), recipe
    )
    ranges = jq.calibrate(apply, model, [x]) if apply.recipe.static else None
    stored = jq.convert(apply, model, x)
    assert "plain" not in usual_report(apply, stored, x)
    expected = apply.fn(jq.dequantize_tree(stored), x)
    assert_close(apply(stored, x, ranges=ranges), expected, 1e-4 if recipe == "w8" else 0.02)


def test_each_scanned_layer_is_fused_with_its_own_range():
    def fn(p, x):
        return lax.scan(lambda x, p: (nn.relu(x @ p["a"] - p["b"]) @ p["c"] + x, None), x, p)[0]

    params, x = (
        {"a": normal(1, 3, 20, 32), "b": normal(2, 3, 32), "c": normal(3, 3, 32, 20)},
        normal(0, 6, 20),
    )
    apply = jq.quantized(fn, "w8a8-static")
    ranges, stored = jq.calibrate(apply, params, [x]), jq.convert(apply, params, x)
    assert str(jq.report(apply, stored, x)).count("fused") == 2
    assert_close(apply(stored, x, ranges=ranges), apply(params, x, ranges=ranges), 2e-3)
    assert_close(apply(stored, x, ranges=ranges), fn(params, x), 0.04)


def test_padding_is_real_zero_and_a_bias_survives_tiny_weights():
    model, x = nn.Conv(2, (3, 3)), jnp.full((1, 4, 4, 1), -5.0).at[0, 0, 0].set(1)
    kernel = jnp.ones((3, 3, 1, 2)) * jnp.array([1, 1e-12])
    params, apply = (
        {"params": {"kernel": kernel, "bias": jnp.array([0, 3.0])}},
        jq.quantized(model.apply, "w8a8-static"),
    )
    y = apply(
        jq.convert(apply, params, x), x, ranges=jq.calibrate(apply, params, [x], method="min_max")
    )
    assert_close(y, model.apply(params, x), 0.005)
    assert (y[..., 1] == 3).all()


@pytest.mark.slow
def test_a_fused_layer_has_the_gradients_of_training_and_lowers_to_its_kernel_alone():
    def fn(p, x):
        return nn.relu(x @ p["a"] * p["gain"] + p["bias"]) @ p["b"] + x

    params = {"a": normal(1, 8, 16), "b": normal(2, 16, 8)}
    others = {"gain": normal(3, 16), "bias": normal(4, 16)}
    learned, x = jq.Spec("int6", symmetric=False, learn="step"), normal(0, 12, 8)
    apply = jq.quantized(fn, jq.Recipe(jq.Spec("int8"), learned, static=True))
    ranges = jq.calibrate(apply, params | others, [x / 2])
    stored = jq.convert(apply, params | others, x)

    def loss(weights, others, ranges, x):
        return jnp.sin(apply(weights | others, x, ranges=ranges) / 9).sum()

    gradient = jax.jit(jax.grad(loss, (1, 2, 3)))
    expected = gradient(params, others, ranges, x)
    assert_close(gradient(stored, others, ranges, x), expected, 1e-4)
    # Here neither the input nor the ranges have a tangent.
    assert_close(jax.jit(jax.grad(loss, 1))(stored, others, ranges, x), expected[0], 1e-4)
    assert "dot_general" not in str(jax.make_jaxpr(loss)(stored, others, ranges, x))
