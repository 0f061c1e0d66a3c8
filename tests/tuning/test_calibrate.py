import jax
import jax.numpy as jnp
import pytest

import jaxquant as jq
from jaxquant.tuning.clipping import METHODS
from tests.helpers import assert_close, normal

X, W = normal(0, 4096, 32), normal(1, 32, 8)
APPLY = jq.quantized(lambda w, x: x @ w, "w8a8-static")


def bounds(batches, apply=APPLY, **options):
    (kept,) = jq.calibrate(apply, W, batches, **options).values()
    return float(kept.lower), float(kept.upper)


@pytest.mark.parametrize("method", METHODS)
def test_order_and_shape_of_batches_do_not_matter(method):
    data = jnp.concatenate([X[:8] * 0, X[:64], X[:64] * 1000])
    whole = bounds([(data,)], method=method)
    assert whole == bounds(iter(jnp.split(data, [8, 72])), method=method)
    assert whole == bounds(jnp.split(data[::-1], [8, 72]), method=method)
    assert 1000 < whole[1] < 4000


@pytest.mark.parametrize("method", ["percentile", "kl"])
def test_a_far_outlier_is_cut(method):
    lower, upper = bounds([X.at[0, 0].set(1e4)], method=method)
    assert -6 < lower < -2.5 and 2.5 < upper < 6


def test_least_squares_finds_the_known_best_range_of_a_normal():
    # Max (1960): the best step of 16 even levels is 0.335 standard deviations.
    apply = jq.quantized(APPLY.fn, jq.Recipe(None, jq.Spec("int4", symmetric=False), static=True))
    lower, upper = bounds([X], apply, method="mse")
    assert (upper - lower) / 15 == pytest.approx(0.335, rel=0.06)


@pytest.mark.parametrize("method", METHODS)
def test_one_sided_constant_and_masked_values(method):
    lower, upper = bounds(
        [(abs(X[:64]) + 5).at[0, :2].set(jnp.array([-1e9, -jnp.inf]))], method=method
    )
    assert lower == (-upper if method == "max_abs" else 0) and 6 < upper < 10
    assert bounds([X[:64] * 0 - 3], method=method)[0] == pytest.approx(-3, rel=0.01)
    ranges = jq.calibrate(APPLY, W, [X[:64] * 0], method=method)
    assert not APPLY(W, X[:64] * 0, ranges=ranges).any()


def test_ranges_hold_for_other_shapes_and_observing_goes_on_from_them():
    ranges = jq.calibrate(APPLY, W, [X])
    x = X[:6].reshape(2, 3, 32)
    assert_close(APPLY(jq.convert(APPLY, W, X), x, ranges=ranges), x @ W, 0.02)
    _, after = jq.observe(APPLY, decay=0.9)(W, X * 0, ranges=ranges)
    assert jax.tree.structure(after) == jax.tree.structure(ranges)
    assert_close(after["weight:matmul"].upper, 0.9 * ranges["weight:matmul"].upper)


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="no batches"):
        jq.calibrate(APPLY, W, [])
    with pytest.raises(TypeError, match="Put it in a list"):
        jq.calibrate(APPLY, W, {"x": X})
    with pytest.raises(ValueError, match="nearest is 'percentile'"):
        jq.calibrate(APPLY, W, [X], method="percentil")
    with pytest.raises(ValueError, match="no ranges to calibrate"):
        jq.calibrate(jq.quantized(APPLY.fn, "w8a8"), W, [X])


def test_kl_keeps_the_few_large_values_of_attention():
    attention = jax.nn.softmax(3 * normal(2, 512, 256)).reshape(-1, 32)
    assert bounds([attention], method="kl")[1] > 0.7


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e9), ("f2", 15_000), ("i4", 100)])
def test_large_negative_values_among_large_positive_ones_are_no_masks(dtype, size):
    x = (X[:64] * size).astype(dtype)
    assert bounds([x], method="min_max") == (float(x.min()), float(x.max()))


def test_nan_is_skipped_but_cannot_be_all_there_is():
    assert bounds([X[:64] * jnp.nan, X[:64].at[0].set(jnp.nan)]) == bounds([X[:64].at[0].set(0)])
    with pytest.raises(ValueError, match="'weight:matmul' with anything but NaN"):
        jq.calibrate(APPLY, W, [X[:64] * jnp.nan])
