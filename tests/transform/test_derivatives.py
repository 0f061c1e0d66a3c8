"""Derivatives of every order are those of the float function at the rounded operands."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxquant as jq
from tests.helpers import assert_close, normal

INT8, KEY = jq.Spec("int8"), jax.random.key(0)
X = normal(0, 4, 32)
PRODUCTS = {
    "matmul": (lambda w, x: x @ w, normal(1, 32, 16) / 6),
    "conv": (lambda w, x: lax.conv(x.reshape(4, 4, 8), w, (1,), "SAME"), normal(1, 6, 4, 3) / 3),
    "experts": (
        lambda w, x: jnp.einsum("ti,tio->to", x, w[x.argmax(1) % 3]),
        normal(1, 3, 32, 8) / 6,
    ),
}
LEARNED = jq.Spec("int8", learn="step")
RECIPES = {
    "w8a8": "w8a8",
    "fp8": "fp8",
    "static": "w8a8-static",
    "full": "w8a8-full",
    "learned": jq.Recipe(INT8, LEARNED, static=True),
    "gradients": jq.Recipe(INT8, INT8, gradients=INT8),
    "only gradients": jq.Recipe(INT8, gradients=INT8),
}


def bound(fn, w, recipe):
    apply = jq.quantized(fn, RECIPES[recipe])
    # With room to spare, since a clipped value has no derivative.
    ranges = jq.calibrate(apply, w, [1.3 * X], method="max_abs") if apply.recipe.static else None
    return apply, lambda w, x: apply(w, x, ranges=ranges, rounding_key=KEY)


def second_derivatives(fn, w):
    def loss(w, x):
        return jnp.sin(fn(w, x)).sum()

    def both(w, x):
        penalty = jax.grad(lambda w: (jax.grad(loss, 1)(w, x) ** 2).sum())(w)
        meta = jax.grad(lambda w: loss(w - 0.02 * jax.grad(loss)(w, x), x))(w)
        return penalty, meta, jax.jvp(jax.grad(loss, (0, 1)), (w, x), (jnp.cos(9 * w), x))[1]

    return jax.jit(both)(w, X)


@pytest.mark.slow_except("matmul-w8a8")
@pytest.mark.parametrize(
    ("product", "recipe"),
    [
        *(("matmul", name) for name in RECIPES),
        ("conv", "gradients"),
        ("conv", "static"),
        ("experts", "w8a8"),
    ],
)
def test_second_derivatives(product, recipe):
    fn, w = PRODUCTS[product]
    found = second_derivatives(bound(fn, w, recipe)[1], w)
    assert_close(found, second_derivatives(fn, w), 0.12 if recipe == "fp8" else 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["w8a8", "static"])
def test_a_stored_model_has_a_hessian_by_its_input(recipe):
    def fn(w, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0]

    w = normal(1, 2, 32, 32) / 6
    apply, call = bound(fn, w, recipe)

    def hessians(fn, w):
        def loss(x):
            return fn(w, x).sum()

        orders = (jax.jacfwd, jax.jacfwd), (jax.jacfwd, jax.jacrev), (jax.jacrev, jax.jacrev)
        return jax.jit(lambda x: [outer(inner(loss))(x) for outer, inner in orders])(X[:1])

    assert_close(hessians(call, jq.convert(apply, w, X)), hessians(fn, w), 0.05)


def test_a_third_derivative():
    fn, w = PRODUCTS["matmul"]

    def third(fn):
        def slope(f):
            return lambda w, x: jnp.sin(jax.grad(f, 1)(w, x) / 4).sum()

        return jax.jit(jax.grad(slope(slope(lambda w, x: jnp.tanh(fn(w, x)).sum()))))(w, X)

    assert_close(third(jq.quantized(fn, "w8a8")), third(fn), 0.05)


@pytest.mark.slow
def test_fake_quant_has_a_hessian():
    hessian = jax.hessian(lambda x: (jq.fake_quant(x, -1.0, 1.0) ** 2).sum())(jnp.array([0.5, 3.0]))
    assert hessian.tolist() == [[2, 0], [0, 0]]


def over_layers(layer, w, x):
    return lax.scan(lambda x, w: (layer(w, x), None), x, w)[0]


def over_time(layer, w, x):
    return lax.scan(lambda x, _: (layer(w, x), None), x, length=32)[0]


def dense(w, x):
    return jnp.tanh(x @ w)


def pointwise(w, x):
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.slow_except("over_layers-dense-*-True-False")
@pytest.mark.parametrize(("is_stored", "is_outside"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize(
    ("loop", "layer", "shape"),
    [
        (over_layers, dense, (32, 256, 256)),
        (over_time, dense, (256, 256)),
        (over_time, pointwise, (1, 1, 256, 256)),
    ],
)
def test_a_gradient_keeps_no_copy_of_the_codes_for_each_step(
    loop, layer, shape, is_stored, is_outside
):
    w, x = normal(0, *shape), normal(1, 1, 1, 1, 256)
    apply = jq.quantized(partial(loop, layer), "w8a8")
    weights = jq.convert(apply, w, x) if is_stored else w
    apply = partial(loop, jq.quantized(layer, "w8a8")) if is_outside else apply
    step = jax.jit(jax.grad(lambda w, x: apply(w, x).sum(), 1)).lower(weights, x).compile()
    # A copy for each of the 32 steps would take eight times the float weights.
    assert step.memory_analysis().temp_size_in_bytes < 4 * w.nbytes


def test_the_mixed_term_costs_a_first_derivative_nothing():
    def fn(w, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0]

    apply = jq.quantized(fn, jq.Recipe(jq.Spec("int8"), jq.Spec("int8")))
    w, x = normal(0, 8, 256, 256), normal(1, 2, 256)
    with jax.default_device(jax.devices("cpu")[0]):
        step = jax.jit(jax.grad(lambda w, x: apply(w, x).sum(), (0, 1))).lower(w, x).compile()
    assert step.memory_analysis().temp_size_in_bytes < w.nbytes
