import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxquant as jq
from jaxquant.recipe import PRESETS
from tests.helpers import assert_close, normal, relative_error

X, W, G = normal(0, 200, 48), normal(1, 48, 200), normal(2, 200, 200)


def convolve(w, x):
    return lax.conv(x.T[None], w.T[:, :, None], (1,), "VALID")[0].T


@pytest.mark.slow_except("int8-0.03-matmul")
@pytest.mark.parametrize("fn", [lambda w, x: x @ w, convolve], ids=["matmul", "conv"])
@pytest.mark.parametrize(("format_", "tolerance"), [("int8", 0.03), ("fp8_e5m2", 0.12)])
def test_gradients_are_close_and_follow_the_key(fn, format_, tolerance):
    apply = jq.quantized(fn, dataclasses.replace(PRESETS["w8a8"], gradients=jq.Spec(format_)))

    @jax.jit
    def gradients(key):
        return jax.grad(lambda w, x: (apply(w, x, rounding_key=key) * G).sum(), (0, 1))(W, X)

    first, again, second = (gradients(jax.random.key(seed)) for seed in (0, 0, 1))
    assert_close(first, gradients(None), tolerance)
    assert_close(first, again, 0)
    assert all(relative_error(a, b) > 1e-3 for a, b in zip(first, second))


@pytest.mark.slow
@pytest.mark.parametrize("format_", ["int8", "fp8_e4m3"])
def test_gradients_far_below_a_step_survive_on_average(format_):
    apply = jq.quantized(lambda w, x: x @ w, jq.Recipe(jq.Spec("int8"), gradients=jq.Spec(format_)))
    tiny = {"int8": 1e-3, "fp8_e4m3": 1e-6}[format_]
    x, g = jnp.ones((4096, 4)).at[0].set(0), jnp.full((4096, 64), tiny).at[0].set(1)
    dw = jax.grad(lambda w: (apply(w, x, rounding_key=jax.random.key(0)) * g).sum())(W[:4, :64])
    assert dw.mean() == pytest.approx(4095 * tiny, rel=0.03)


def test_a_weight_left_float_keeps_its_float_gradient():
    recipe = jq.Recipe(jq.Spec("int8"), rules=[("*", None)], gradients=jq.Spec("int8"))
    apply = jq.quantized(lambda w, x: x @ w, recipe)
    assert_close(
        jax.grad(lambda w: (apply(w, X, rounding_key=jax.random.key(0)) * G).sum())(W), X.T @ G
    )
