"""A range that means nothing is not used, and the scale table destroys no value."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxquant as jq
from tests.helpers import assert_close, normal

X = normal(0, 64, 32)
PARAMS = {name: normal(i + 1, 32, 32) / 6 for i, name in enumerate("abc")}


def observed(apply, params, *batch):
    return jq.observe(apply)(params, *batch)[1]


def calibrated(apply, params, *batch):
    return jq.calibrate(apply, params, [batch])


def both_ways(apply, params, ranges, *args):
    """The result with float weights, and with stored ones under `jit`."""
    stored = jq.convert(apply, params, *args)
    return [apply(params, *args, ranges=ranges), jax.jit(apply)(stored, *args, ranges=ranges)]


@pytest.mark.slow_except("observed")
@pytest.mark.parametrize("find", [calibrated, observed])
def test_an_expert_that_saw_only_zeros(find):
    def fn(p, x, gate):
        return x @ p["a"] + jax.nn.relu((gate * x) @ p["b"]) @ p["c"]

    apply = jq.quantized(fn, "w8a8-static")
    ranges = find(apply, PARAMS, X, jnp.float32(0))
    for gate in map(jnp.float32, (0, 1)):
        assert_close(both_ways(apply, PARAMS, ranges, X, gate), [fn(PARAMS, X, gate)] * 2, 0.03)
    notes = [bool(row.note) for row in jq.report(apply, PARAMS, X, gate, ranges=ranges).ranges]
    assert notes == [False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("find", [calibrated, observed])
def test_a_branch_that_never_ran(find):
    def fn(p, x, rare):
        return lax.cond(rare, lambda: jax.nn.relu(50 * x @ p["b"]) @ p["c"], lambda: x @ p["a"])

    apply, rare = jq.quantized(fn, "w8a8-static"), jnp.array(True)
    ranges = find(apply, PARAMS, X, ~rare)
    assert_close(both_ways(apply, PARAMS, ranges, X, rare), [fn(PARAMS, X, rare)] * 2, 0.03)


def test_a_layer_of_a_stack_that_was_never_picked():
    apply, w = jq.quantized(lambda w, x, i: x @ w[i], "w8a8-static"), normal(1, 3, 32, 8)
    ranges = observed(apply, w, X, jnp.int32(0))
    assert_close(both_ways(apply, w, ranges, X, jnp.int32(2)), [X @ w[2]] * 2, 0.03)


@pytest.mark.parametrize("gains", [(1,), (100,), (100, 1, 1)])
def test_a_shared_layer_in_a_call_with_other_uses(gains):
    apply, w = jq.quantized(lambda w, *xs: [x @ w for x in xs], "w8a8-static"), PARAMS["a"]
    ranges, xs = calibrated(apply, w, X, 100 * X), [gain * X for gain in gains]
    assert_close(both_ways(apply, w, ranges, *xs), [apply.fn(w, *xs)] * 2, 0.03)
    assert "found in each call" in str(jq.report(apply, w, *xs, ranges=ranges))


@pytest.mark.slow
@pytest.mark.parametrize("dummy", [jnp.zeros, jnp.ones])
def test_ranges_that_only_init_saw(dummy):
    plain = nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(4)])
    model = jq.linen.quantized(plain, "w8a8-static")
    variables = model.init(jax.random.key(0), dummy((1, 32)))
    for each in (variables, jq.linen.convert(model, variables, X)):
        assert_close(jax.jit(model.apply)(each, 3 * X), plain.apply(variables, 3 * X), 0.03)
    rounder = jq.linen.FakeQuant()
    assert_close(rounder.apply(rounder.init(jax.random.key(0), dummy(3)), X), X, 0.02)


@pytest.mark.slow_except("True-calibrated--inf")
@pytest.mark.parametrize(
    ("find", "low"), [(calibrated, -jnp.inf), (calibrated, -1e4), (observed, -1e9)]
)
@pytest.mark.parametrize("is_argument", [True, False])
def test_a_mask_keeps_its_meaning(find, low, is_argument):
    allowed = jnp.arange(32) % 4 == 0
    mask = jnp.where(allowed, 0, low)

    def fn(p, x, given):
        return x @ p["a"] + (given if is_argument else mask)

    apply, args = jq.quantized(fn, "w8a8-full"), (X, jnp.tile(mask, (64, 1)))
    for y in both_ways(apply, PARAMS, find(apply, PARAMS, *args), *args):
        assert (y[:, ~allowed] < -9000).all()
        assert_close(y[:, allowed], fn(PARAMS, *args)[:, allowed], 0.03)


def joined(p, x):
    return jnp.concatenate([640 * nn.sigmoid(x @ p["a"]), nn.sigmoid(x @ p["b"])], -1)


def rescaled(p, x):
    return x @ p["a"] * jnp.where(jnp.arange(32) < 24, 640.0, 1)


@pytest.mark.slow_except("joined-observed")
@pytest.mark.parametrize(
    ("fn", "find"), [(joined, calibrated), (joined, observed), (rescaled, calibrated)]
)
def test_scores_survive_beside_boxes(fn, find):
    apply = jq.quantized(fn, "w8a8-full")
    ranges = find(apply, PARAMS, X)
    for y in both_ways(apply, PARAMS, ranges, X):
        assert_close(y[:, -8:], fn(PARAMS, X)[:, -8:], 0.03)
    assert "left float" in str(jq.report(apply, PARAMS, X, ranges=ranges))


@pytest.mark.slow_except("*True0")
@pytest.mark.parametrize(
    ("pool", "is_average"),
    [
        (lambda y, total: total / 4, True),
        (lambda y, total: nn.avg_pool(y, (4,), padding="SAME", count_include_pad=False), True),
        (lambda y, total: total / 0.1, False),
        (lambda y, total: 100 / total, False),
        (lambda y, total: total / y[:, :1], False),
    ],
)
def test_only_an_average_takes_its_inputs_range(pool, is_average):
    def fn(p, x):
        y = nn.sigmoid(x @ p["a"])
        return pool(y, lax.reduce_window(y, 0.0, lax.add, (1, 4, 1), (1, 1, 1), "VALID"))

    apply, x = jq.quantized(fn, "w8a8-full"), X.reshape(4, 16, 32)
    ranges = calibrated(apply, PARAMS, x)
    assert ("a:pool2d.X" in ranges) == is_average
    assert_close(both_ways(apply, PARAMS, ranges, x), [fn(PARAMS, x)] * 2, 0.03)
