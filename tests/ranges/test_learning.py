import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxquant as jq
from tests.helpers import assert_close, normal

X, W = normal(0, 64, 40), normal(1, 40, 20)


def product(w, x):
    return x @ w


def activation_gradients(spec, lower, upper):
    apply = jq.quantized(product, jq.Recipe(None, spec, static=True))
    ranges = {"weight:matmul": jq.Range(jnp.float32(lower), jnp.float32(upper), jnp.ones(()))}
    dx, dranges = jax.grad(lambda x, r: apply(W, x, ranges=r).sum(), (0, 1))(X, ranges)
    return dx, dranges["weight:matmul"]


def test_bounds_get_fake_quants_gradients():
    dx, drange = activation_gradients(jq.Spec("int4", symmetric=False, learn="range"), -1, 2)
    expected = jax.grad(lambda *a: (jq.fake_quant(*a, bits=4) @ W).sum(), (0, 1, 2))(X, -1.0, 2.0)
    assert_close((dx, drange.lower, drange.upper), expected)


def test_step_size_gets_the_gradient_of_the_lsq_paper():
    _, drange = activation_gradients(jq.Spec("int3", learn="step"), 0, 1.5)
    steps = np.asarray(X) / 0.5
    by_step = np.where(steps < -4, -4, np.where(steps > 3, 3, np.round(steps) - steps))
    expected = (by_step * np.asarray(W).sum(1)).sum() / np.sqrt(X.size * 3)
    assert_allclose(drange.upper * 3, expected, rtol=1e-4)


@pytest.mark.slow_except("int3 tensor")
@pytest.mark.parametrize(
    "spec",
    [
        jq.Spec("int2", learn="step"),
        jq.Spec("int2", symmetric=False, group_size=16, learn="step"),
        jq.Spec("int3", per_tensor=True, learn="step"),
    ],
    ids=str,
)
def test_learned_weight_ranges_lower_the_error_and_convert_exactly(spec):
    apply = jq.quantized(product, jq.Recipe(spec))
    state = {"w": W, "ranges": jax.tree.map(lambda r: r * 2, jq.calibrate(apply, W, [X]))}
    optimizer = jq.with_range_optimizer(optax.set_to_zero(), optax.adam(0.05))

    @jax.jit
    def step(state, moments):
        def loss(s):
            return ((apply(s["w"], X, ranges=s["ranges"]) - X @ W) ** 2).mean()

        value, gradients = jax.value_and_grad(loss)(state)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(state, updates), moments, value

    state, moments, first = step(state, optimizer.init(state))
    for _ in range(80):
        state, moments, last = step(state, moments)
    assert last < 0.7 * first and (state["w"] == W).all()
    stored = jq.convert(apply, W, X, ranges=state["ranges"])
    assert_close(X @ jq.dequantize(stored), apply(W, X, ranges=state["ranges"]))
    with pytest.raises(ValueError, match="no ranges"):
        jq.convert(apply, W, X)
