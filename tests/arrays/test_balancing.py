"""The basis that `rotate=True` finds from a weight alone."""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.arrays.basis import HADAMARD_DOWN
from tests.helpers import assert_close, normal, relative_error

# A few inputs are a hundred times the rest, and meet weights as much smaller.
LOUDNESS = jnp.ones(192).at[::37].set(100)
X, W = normal(0, 16, 192) * LOUDNESS, normal(1, 192, 48) / LOUDNESS[:, None]
OLD_W8A8 = jq.Recipe(jq.Spec("int8"), jq.Spec("int8", group_size=32))


def product(w, x):
    return x @ w


def error(recipe, w, x):
    apply = jq.quantized(product, recipe)
    return relative_error(apply(jq.convert(apply, w, x), x), x @ w)


def unrotated(name):
    return replace(jq.preset(name), weights=replace(jq.preset(name).weights, rotate=False))


@pytest.mark.slow_except("w8a8-*")
@pytest.mark.parametrize(("preset", "limit"), [("w8a8", 0.012), ("w4a8", 0.1), ("mxfp4", 0.14)])
def test_loud_inputs_cost_nothing(preset, limit):
    assert error(preset, W, X) < limit < error(unrotated(preset), W, X)


@pytest.mark.slow
def test_a_vocabulary_loses_its_mean_and_spares_inputs_that_its_rows_cancel():
    # Two loud inputs move together. Their rows are of the usual size, but nearly opposite.
    w = normal(1, 64, 2048)
    w = w.at[1].set(-w[0] + w[1] / 30) + 5 * normal(2, 64, 1)
    x = normal(0, 16, 64).at[:, :2].set(30 * normal(3, 16, 1))
    q = jq.quantize(w, jq.preset("w4").weights)
    assert_close(q.basis.mean[0].astype(jnp.float32), w.mean(1), 0.01)
    assert abs(q.basis.scale[0, :2]).max() < abs(q.basis.scale[0, 2:]).min() / 5
    assert error("w4", w, x) < error(unrotated("w4"), w, x) / 3

    def tied(w, ids):
        return jnp.tanh(w.T[ids]) @ w

    apply, ids = jq.quantized(tied, "w4a8"), jnp.array([5, 2047])
    assert_close(apply(q, ids), tied(jq.dequantize(q), ids), 0.01)
    assert_close(apply(w, ids), apply(q, ids), 1e-4)


def test_rows_of_mostly_negligible_weights_do_not_drown_the_others():
    w, is_sparse = (
        normal(1, 192, 48),
        (jnp.arange(192)[:, None] % 8 == 0) & (normal(2, 192, 48) < 1),
    )
    w, x = jnp.where(is_sparse, 1e-6 * w, w), normal(0, 16, 192)
    assert error("w4", w, x) < 2.5 * error(unrotated("w4"), w, x)


def test_zeros_and_dead_rows_stay_finite():
    w = W.at[:64].set(0).at[:, 3].set(0) * (normal(2, 192, 48) > 0)
    assert error("w8a8", w, X) < 0.02
    assert not jq.dequantize(jq.quantize(0 * W, jq.preset("w8a8").weights)).any()


@pytest.mark.slow_except("8")
@pytest.mark.parametrize("block", [2, 8, 64, 256])
def test_the_kernel_rotates_weights_to_the_same_bits(block):
    w, factors = normal(0, 2, 256, 77) * jnp.exp(8 * normal(1, 77)), jnp.exp(normal(2, 2, 256, 1))
    for given in (factors, None):
        tuned = jax.jit(lambda *operands: HADAMARD_DOWN(*operands, block=block))
        assert "RotateDown" in tuned.lower(w, given).as_text() or jax.default_backend() != "cpu"
        (y,), (expected,) = tuned(w, given), HADAMARD_DOWN.definition(w, given, block)
        assert relative_error(y, expected) <= (1e-6 if given is None else 0)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["w8a8", "w4a8"])
def test_training_has_the_values_of_convert_and_the_gradients_of_its_rounded_operands(preset):
    apply, g = jq.quantized(product, preset), normal(2, 16, 48)
    stored = jq.convert(apply, W, X)
    y, pull_back = jax.vjp(apply, W, X)
    np.testing.assert_array_equal(y, apply(stored, X))
    dw, dx = pull_back(g)
    assert_close(dx, g @ jq.dequantize(stored).T)
    # The product is linear in the weight, with the rounded inputs for its coefficients.
    assert_close(jnp.vdot(dw, jq.dequantize(stored)), jnp.vdot(g, y), 1e-4)
    assert 1e-4 < relative_error(dw, X.T @ g) < 0.02


def test_weights_that_were_stored_with_no_rotation_keep_their_numbers():
    stored = jq.convert(jq.quantized(product, OLD_W8A8), W, X)
    expected = jq.quantized(product, OLD_W8A8)(stored, X)
    np.testing.assert_array_equal(jq.quantized(product, "w8a8")(stored, X), expected)


@pytest.mark.slow
def test_convolutions_keep_their_basis_in_trees_and_in_models():
    model, x = (
        nn.Sequential([nn.Conv(8, (2, 2)), nn.Conv(8, (1, 1)), nn.Dense(4)]),
        X.reshape(1, 16, 24, 8),
    )
    params, apply = model.init(jax.random.key(0), x), jq.quantized(model.apply, "w8a8")
    for stored in (jq.convert(apply, params, x), jq.quantize_tree(params, "w8a8")):
        has_basis = [layer["kernel"].basis is not None for layer in stored["params"].values()]
        assert has_basis == [False, False, True]


def test_only_weights_rotate():
    with pytest.raises(ValueError, match="is for weights"):
        jq.Recipe(jq.Spec("int8"), jq.Spec("int8", rotate=True))
    with pytest.raises(ValueError, match="moves the range"):
        jq.Spec("int8", rotate=True, learn="step")
