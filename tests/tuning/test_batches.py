"""Batches with keywords of their own, and with padding."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from tests.helpers import assert_close, normal
from tests.io.trees import assert_identical

PARAMS = {"first": normal(0, 48, 48) / 7, "bias": jnp.zeros(48), "second": normal(1, 48, 48) / 3}
X = normal(2, 4, 75, 48) + 1
MASK = np.arange(75) < np.array([[75], [20], [50], [0]])


def model(p, x, *, gain):
    return jnp.tanh(gain * x @ p["first"] + p["bias"]) @ p["second"]


def padded(fill):
    return [jq.Batch(jnp.where(MASK[..., None], X, fill), {"gain": 2.0}, mask=MASK)]


def test_padding_sets_no_range():
    apply = jq.quantized(model, "w8a8-static")
    expected = jq.calibrate(apply, PARAMS, [X[MASK][None]], gain=2.0)
    assert_close(jq.calibrate(apply, PARAMS, padded(99)), expected)


@pytest.mark.slow
def test_padding_changes_no_tuned_weight():
    apply = jq.quantized(model, "w4")
    tuned = jq.tune(apply, PARAMS, padded(99))
    assert tuned["bias"].any()
    assert_identical(jq.tune(apply, PARAMS, padded(-3)), tuned)


@pytest.mark.slow
def test_padding_is_not_reported():
    apply = jq.quantized(model, "w4")
    found = jq.report(apply, PARAMS, batches=padded(99))
    expected = jq.report(apply, PARAMS, batches=[X[MASK][None]], gain=2.0)
    assert found.divergence == pytest.approx(expected.divergence, rel=1e-3)
    snrs = [{site.name: site.snr for site in each.sites} for each in (found, expected)]
    assert snrs[0] == pytest.approx(snrs[1], abs=0.01)


@pytest.mark.slow
def test_padding_attracts_no_bits():
    def fn(p, x, *, gain):
        return (
            x @ p["first"]
            + gain * (x - 99) @ p["second"] * (x < 50)
            + 1e3 * (x > 50) * (x @ p["first"])
        )

    recipe = jq.search(fn, PARAMS, padded(99), bits_per_weight=5.5, outputs="values")
    assert recipe.rules[0].weights.bits < recipe.rules[1].weights.bits


def test_each_batch_has_its_own_keywords():
    apply = jq.quantized(model, "w8a8-static")
    batches = [jq.Batch(X, {"gain": jnp.float32(gain)}) for gain in (1, 3)]
    assert_close(
        jq.calibrate(apply, PARAMS, batches), jq.calibrate(apply, PARAMS, [X, 3 * X], gain=1.0)
    )


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([jq.Batch(X, mask=MASK[:, :9])], ValueError, r"shape \(4, 9\), but no layer's inputs"),
        ([jq.Batch(X, mask=MASK * -1e9)], ValueError, "zeros and ones"),
        ([jq.Batch(X, mask=MASK & False)], ValueError, "no batches with values"),
        ([jq.Batch(X, {"gain": 1.0})], TypeError, "'gain' both for a batch and for all"),
        (jq.Batch(X), TypeError, "Put it in a list"),
    ],
)
def test_bad_batches_are_named(batches, error, message):
    for tool in (jq.calibrate, jq.tune):
        with pytest.raises(error, match=message):
            tool(jq.quantized(model, "w8a8-static"), PARAMS, batches, gain=1.0)
