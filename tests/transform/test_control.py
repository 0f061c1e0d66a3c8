"""Sites inside calls, loops, branches and custom gradients."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxquant as jq
from tests.helpers import assert_close, normal
from tests.transform.checks import check

X, W = normal(0, 4, 32), normal(1, 3, 32, 32) / 6


def layer(x, w):
    return jnp.tanh(x @ w)


jitted_layer = jax.jit(layer)


def scan(w, x, **options):
    return lax.scan(lambda x, w: (layer(x, w), x.sum()), x, w, **options)


def carried(w, x):
    return lax.scan(lambda c, _: ((c[0], layer(c[1], c[0][0])), None), (w, x), length=2)[0][1]


def loop(w, x):
    return lax.while_loop(
        lambda c: (c[0] < 3) & ((c[1] @ w[0]).sum() < 1e9),
        lambda c: (c[0] + 1, layer(c[1], w[c[0]])),
        (0, x),
    )[1]


CASES = {
    "shared jit": lambda w, x: jitted_layer(jitted_layer(x, w[0]), w[2]),
    "view from jit": lambda w, x: x @ jax.jit(lambda w, i: w[i].T)(w, x[0].argmax() % 3),
    "scan": scan,
    "reverse scan": lambda w, x: scan(w, x, reverse=True, unroll=2),
    "scan on axis 1": lambda w, x: scan(w.reshape(32, 3, 32).swapaxes(0, 1), x),
    "nested scan": lambda w, x: lax.scan(lambda x, _: scan(w, x), x, length=2),
    "carried": carried,
    "fori": lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x),
    "switch": lambda w, x: lax.switch(
        x.argmax() % 2 + 1, [jnp.sin, *[lambda x: layer(x, w[1])] * 2], x
    ),
    "platform": lambda w, x: lax.platform_dependent(
        x, tpu=jnp.sin, default=lambda x: layer(x, w[0])
    ),
    "remat": lambda w, x: lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w), None), x, w)[0],
    "vmap": lambda w, x: jax.vmap(jax.vmap(layer, (0, None)), (None, 0))(x, w),
}


@pytest.mark.slow_except("scan", "switch")
@pytest.mark.parametrize("name", CASES)
def test_construct(name):
    check(CASES[name], W, X)


def test_while_loop():
    check(loop, W, X, differentiable=False)


@jax.custom_vjp
def doubled_backward(x, w):
    return x @ w


doubled_backward.defvjp(lambda x, w: (x @ w, (x, w)), lambda s, g: (2 * g @ s[1].T, 2 * s[0].T @ g))


@jax.custom_jvp
def tripled_tangent(x, w):
    return x @ w


tripled_tangent.defjvp(lambda p, t: (p[0] @ p[1], 3 * (t[0] @ p[1] + p[0] @ t[1])))


@pytest.mark.slow_except("doubled_backward")
@pytest.mark.parametrize("product", [doubled_backward, tripled_tangent])
def test_custom_gradients_keep_their_rule_and_the_quantized_value(product):
    check(lambda w, x: product(x, w), W[0], X)
    apply = jq.quantized(lambda w, x: product(x, w), "w8a8")
    assert_close(jax.vjp(apply, W[0], X)[0], jq.quantized(lambda w, x: x @ w, "w8a8")(W[0], X))


@pytest.mark.slow
def test_stacked_biases_picked_by_a_counter_are_not_embeddings():
    def fn(p, x):
        return lax.fori_loop(0, 3, lambda i, x: layer(x, p["w"][i]) + p["b"][i], x)

    assert not isinstance(check(fn, {"w": W, "b": normal(2, 3, 32)}, X)["b"], jq.QArray)


@pytest.mark.slow_except("scan")
@pytest.mark.parametrize(
    "fn",
    [
        scan,
        loop,
        CASES["fori"],
        CASES["remat"],
        CASES["switch"],
        lambda w, x: doubled_backward(x, w[1]),
        lambda w, x: w[0][x.argmax(1)],
    ],
)
def test_no_float_weight_or_copied_layer_is_held(fn):
    w, x = normal(0, 3, 512, 512), normal(1, 1, 512)
    apply = jq.quantized(fn, "w8a8")
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(apply).lower(jq.convert(apply, w, x), x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * 512 / 4
