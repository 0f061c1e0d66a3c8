from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxquant import ops
from tests.helpers import normal
from tests.ops.cases import in_one_shape, vectors


@pytest.mark.parametrize("eager", [True, False])
def test_matches_tensorflow(eager):
    for name, p, t in vectors("dequant_add_bn"):
        t, axis = (in_one_shape(t, p["axis"]), 1) if eager else (t, p["axis"])
        expected = t.pop("y")
        with jax.disable_jit(eager):
            y = ops.dequant_add_bn(**t, epsilon=p["epsilon"], channel_axis=axis, relu=p["relu"])
        assert_allclose(y, expected, rtol=0, atol=2e-6 * abs(expected).max(), err_msg=name)


def test_is_dequantize_then_bias_then_batch_norm_under_vmap():
    acc = np.random.default_rng(0).integers(-999, 999, (2, 5, 3), np.int32)
    bias, mean, gamma, beta, spread = normal(1, 5, 3)
    weight_scale, var = np.array([50, 100, 200], "f4"), spread**2
    fused = partial(ops.dequant_add_bn, channel_axis=-1, relu=True)
    y = jax.vmap(lambda acc: fused(acc, 0.5, weight_scale, bias, mean, var, gamma, beta))(acc)
    normalized = (acc * 0.5 / weight_scale + bias - mean) / np.sqrt(var + 1e-5)
    assert_allclose(y, np.maximum(normalized * gamma + beta, 0), rtol=1e-5, atol=1e-5)


def test_requantizes_with_saturation():
    acc = np.array([[-300, -3, 1, 300]], np.int32)
    codes = ops.dequant_add_bn(acc, 1, 1, 0, 0, 1, 1, 0, epsilon=0, output_scale=254.0)
    assert_array_equal(codes, np.array([[-127, -2, 1, 127]], np.int8), strict=True)
