from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxquant import ops
from tests.helpers import normal
from tests.ops.cases import in_one_shape, vectors

modes = pytest.mark.parametrize("is_eager", [True, False], ids=["eager", "jit"])


def cases(operator, is_eager):
    """Each with its channel axis, and how to call it."""
    for name, p, t in vectors(operator):
        axis = p.get("axis")
        if is_eager:
            yield name, p, in_one_shape(t, axis), None if axis is None else 1, lambda f: f
        else:
            yield name, p, t, axis, jax.jit


@pytest.mark.slow_except("jit")
@modes
def test_quantize_matches_paddle(is_eager):
    for name, p, t, axis, mode in cases("quantize_max_abs", is_eager):
        f = partial(ops.quantize_max_abs, bits=p["num_bits"], channel_axis=axis)
        codes, scale = mode(f)(t["x"])
        assert_array_equal(codes, t["codes"], err_msg=name, strict=True)
        assert_array_equal(scale, t["scale"], err_msg=name, strict=True)


@modes
def test_dequantize_matches_paddle(is_eager):
    for name, p, t, _, mode in cases("dequantize_max_abs", is_eager):
        y = mode(partial(ops.dequantize_max_abs, **p))(t["x"], t["scale"])
        assert_array_equal(y, t["y"], err_msg=name, strict=True)


@modes
def test_channel_wise_matches_paddle(is_eager):
    for name, p, t, axis, mode in cases("dequantize_channel_wise", is_eager):
        bits = {"weight_bits": p["weight_bits"], "activation_bits": p["activation_bits"] or 8}
        f = partial(ops.dequantize_channel_wise, channel_axis=axis, **bits)
        y = mode(f)(t["x"], t["weight_scales"], t.get("activation_scale"))
        assert_array_equal(y, t["y"], err_msg=name, strict=True)


@pytest.mark.slow_except("8")
@pytest.mark.parametrize("bits", [2, 8, 16])
def test_round_trip_is_within_half_a_step_with_a_straight_gradient(bits):
    def round_trip(x):
        codes, scale = ops.quantize_max_abs(x, bits, channel_axis=1)
        return ops.dequantize_channel_wise(codes, scale, weight_bits=bits, channel_axis=1)

    x = normal(0, 2, 50, 3).at[..., 1].set(0)
    half_step = abs(x).max(1, keepdims=True) / (2**bits - 2)
    assert (abs(jax.vmap(round_trip)(x) - x) <= half_step * 1.01).all()
    gradient = jax.grad(lambda x: round_trip(x).sum())(x[0])
    assert_allclose(gradient[:, ::2], 1, rtol=1e-6)
    assert np.isfinite(gradient).all()


def test_ties_round_away_from_zero():
    codes, scale = ops.quantize_max_abs(jnp.array([0.5, -0.5, 0.49999997, 1.0]), bits=2)
    assert_array_equal(codes, [1, -1, 0, 1])
    assert scale == 1


def test_the_lowest_float_takes_the_lowest_code():
    codes, _ = ops.quantize_max_abs(jnp.finfo(jnp.float32).min * jnp.array([1, -0.25]))
    assert_array_equal(codes, [-127, 32])


def test_two_scales_dequantize_a_product():
    y = ops.dequantize_channel_wise(
        jnp.array([[127 * 7, -127]]), [2.0, 7.0], 3.0, activation_bits=4, channel_axis=1
    )
    assert_array_equal(y, [[6, -3]])


def test_float64_stays_float64():
    with jax.enable_x64():
        y = ops.dequantize_max_abs(np.array([1.0]), 1.0, 3)
    assert y.dtype == np.float64 and y.item() == 1 / 3


def test_one_bit_raises():
    with pytest.raises(ValueError, match=r"weight_bits .* got 1"):
        ops.dequantize_channel_wise(jnp.ones(2), jnp.ones(2), weight_bits=1)
