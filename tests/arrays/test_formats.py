"""The non-integer formats, against their specifications written out with `ml_dtypes`."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxquant as jq
from jaxquant.arrays.formats import FORMATS
from tests.helpers import normal

W = np.array(normal(0, 128, 32)) * np.logspace(-4, 1, 32, dtype="f4")
W[:64, 5] = 0


def stored(name, w=W, **options):
    q = jq.quantize(w, jq.Spec(name, **options))
    return np.asarray(jq.dequantize(q)), 8 * q.nbytes / w.size


def cast(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(dtype).astype("f4")


def blocks(size):
    grouped = W.reshape(-1, size, W.shape[1])
    return grouped, np.maximum(abs(grouped).max(1, keepdims=True), 1e-30)


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8_e4m3", ml_dtypes.float8_e4m3fn), ("fp8_e5m2", ml_dtypes.float8_e5m2)]
)
def test_fp8(name, dtype):
    scale = abs(W).max(0) / float(ml_dtypes.finfo(dtype).max)
    assert_allclose(stored(name)[0], cast(W / scale, dtype) * scale, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "dtype", "exponent", "bits"),
    [("mxfp8", ml_dtypes.float8_e4m3fn, 8, 8.25), ("mxfp4", ml_dtypes.float4_e2m1fn, 2, 4.25)],
)
def test_microscaling(name, dtype, exponent, bits):
    grouped, peak = blocks(32)
    scale = 2.0 ** (np.floor(np.log2(peak)) - exponent)
    values, held = stored(name)
    assert_array_equal(values, (cast(grouped / scale, dtype) * scale).reshape(W.shape))
    assert held == bits


def test_e2m1_has_its_bit_patterns_and_ties_to_even():
    patterns = np.arange(16, dtype="u1").view(ml_dtypes.float4_e2m1fn)
    assert_array_equal(FORMATS["mxfp4"].values, patterns.astype("f4"))
    ties = np.arange(-7, 7, 0.25, dtype="f4")[:, None]
    assert_array_equal(stored("mxfp4", ties)[0], cast(ties, ml_dtypes.float4_e2m1fn))


def test_nvfp4():
    grouped, peak = blocks(16)
    unit = abs(W).max() / (6 * 448)
    scale = np.maximum(cast(peak / 6 / unit, ml_dtypes.float8_e4m3fn), 2.0**-9) * unit
    values, held = stored("nvfp4")
    assert_allclose(
        values, (cast(grouped / scale, ml_dtypes.float4_e2m1fn) * scale).reshape(W.shape), rtol=1e-6
    )
    assert held == 4.5 + 32 / W.size


def test_nf4_has_the_published_levels_and_rounds_to_the_nearest():
    levels = np.array(FORMATS["nf4"].values)
    published = [
        -1,
        -0.6961928,
        -0.5250731,
        -0.3949175,
        -0.2844414,
        -0.1847734,
        -0.09105,
        0,
        0.0795803,
        0.1609302,
        0.2461123,
    ]
    assert_allclose(levels[:11], published, atol=1e-6)
    grouped, peak = blocks(64)
    nearest = levels[abs((grouped / peak)[..., None] - levels).argmin(-1)]
    values, held = stored("nf4", group_size=64)
    assert_allclose(values, (nearest * peak).reshape(W.shape), rtol=1e-6)
    assert held == 4.5


@pytest.mark.parametrize("name", ["fp8_e4m3", "nf4", "mxfp4", "nvfp4"])
def test_zeros_stay_zero_and_non_finite_weights_raise(name):
    assert not stored(name, W * 0)[0].any()
    for bad in (jnp.nan, jnp.inf):
        with pytest.raises(ValueError, match="cannot be quantized"):
            stored(name, jnp.asarray(W).at[3, 3].set(bad))


def test_a_fixed_group_size_cannot_be_changed():
    with pytest.raises(ValueError, match="groups of 32, got 64"):
        jq.Spec("mxfp4", group_size=64)
