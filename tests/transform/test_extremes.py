"""Values that break quantizers, through training and inference on both kinds of kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from tests.helpers import assert_close, normal, relative_error

X, W = np.array(normal(0, 4, 70)), np.array(normal(1, 70, 21))
INT8 = jq.Spec("int8")


def dense(w, x):
    return x @ w


def conv(w, x):
    images, filters = x.reshape(len(x), 2, -1), w.reshape(2, -1, w.shape[1])
    return lax.conv_general_dilated(
        images, filters, (1,), "VALID", None, None, ("NHC", "HIO", "NHC")
    )


def prepare(fn, recipe, w, x):
    """The quantized function with its ranges, and the stored weight."""
    apply = jq.quantized(fn, recipe)
    ranges = jq.calibrate(apply, w, [x], method="min_max") if apply.recipe.static else None
    return lambda w, x: apply(w, x, ranges=ranges), jq.convert(apply, w, x)


@pytest.fixture(params=["", "plain"], ids=["tuned", "plain"])
def kernel(request, monkeypatch):
    monkeypatch.setenv("JAXQUANT_KERNEL", request.param)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["w4a8", "w8a8-static"])
def test_zeros_give_zeros_and_finite_gradients(recipe):
    w, x = W.copy(), X.copy()
    w[:, 3] = w[:32, 5] = x[1] = x[2, 32:] = x[3, :32] = 0
    apply, stored = prepare(dense, recipe, w, x)
    for y in apply(stored, x), apply(w, x):
        assert not (y[:, 3].any() or y[1].any() or y[2, 5])
        assert_close(y, x @ w, 0.1)
    gradient = jax.jit(jax.grad(lambda w, x: apply(w, x).sum(), (0, 1)))
    assert_close(gradient(w, x)[0], np.tile(x.sum(0)[:, None], 21), 0.02)
    assert not any(part.any() for part in gradient(w * 0, x * 0))


@pytest.mark.slow
@pytest.mark.parametrize(("fn", "recipe"), [(dense, "w8a8"), (conv, "w8a8-static")])
def test_float16_with_integer_sums_beyond_its_range(kernel, fn, recipe):
    w, x = np.ones((70, 21), "f2"), np.ones((4, 70), "f2")
    apply, stored = prepare(fn, recipe, w, x)
    assert (apply(stored, x) == 70).all() and (apply(w, x) == 70).all()


@pytest.mark.slow_except("*-dense")
@pytest.mark.parametrize("fn", [dense, conv])
def test_long_static_sums_do_not_overflow(kernel, fn):
    w, x = np.ones((140_000, 2), "f4"), np.ones((1, 140_000), "f4")
    apply, stored = prepare(fn, "w8a8-static", w, x)
    assert relative_error(apply(stored, x).ravel(), [140_000] * 2) < 1e-4


@pytest.mark.slow_except("*-conv nf4")
@pytest.mark.parametrize(
    ("fn", "recipe"),
    [
        (dense, "w8a8-static"),
        (dense, jq.Recipe(INT8, jq.Spec("int8", per_tensor=True))),
        (conv, jq.Recipe(INT8, jq.Spec("int8", per_tensor=True))),
        (conv, jq.Recipe(INT8, jq.Spec("nf4"), static=True)),
    ],
    ids=["static", "per tensor", "conv per tensor", "conv nf4"],
)
def test_a_nan_stays_in_its_row_though_rows_share_a_scale(kernel, fn, recipe):
    clean, x = X.copy(), X.copy()
    clean[1, 4], x[1, 4] = 0, np.nan
    apply, stored = prepare(fn, recipe, W, clean)
    for w in stored, W:
        y = apply(w, x)
        assert jnp.isnan(y[1]).all()
        assert_close(np.delete(y, 1, 0), np.delete(apply(w, clean), 1, 0), 0)


def test_stored_weights_take_no_gradient_and_pass_it_on():
    apply, stored = prepare(dense, "w8a8", W, X)
    with pytest.raises(TypeError, match="allow_int"):
        jax.grad(lambda w: apply(w, X).sum())(stored)
    dw, dx = jax.grad(lambda w, x: apply(w, x).sum(), (0, 1), allow_int=True)(stored, X)
    assert not dw.scale.any()
    assert_close(dx, jnp.tile(jq.dequantize(stored).sum(1), (4, 1)))
