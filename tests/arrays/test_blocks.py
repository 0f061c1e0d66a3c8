"""GGUF's formats. That files hold their grids exactly is tested with the writer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant.arrays.blocks import round_up_to_float16
from tests.helpers import normal, relative_error

PRESETS = ["q4_0", "q8_0", "q4_k"]


def test_scales_round_up_to_every_float16():
    halves = np.arange(1, 0x7C01, dtype="u2").view("f2").astype("f4")
    round_up = jax.jit(round_up_to_float16)
    assert_array_equal(round_up(halves), halves)
    assert_array_equal(round_up(np.nextafter(halves[:-1], np.inf)), halves[1:])
    assert_array_equal(round_up(np.float32([0, np.nan])), [halves[0], np.nan])


@pytest.mark.slow_except("q4_0-*")
@pytest.mark.parametrize(("name", "error"), [("q4_0", 0.085), ("q8_0", 0.006), ("q4_k", 0.08)])
def test_error_zeros_and_overflow(name, error):
    # Enough weights for the CPU kernels, with values small enough for subnormal scales.
    w, spec = np.array(normal(0, 512, 70)) * 0.005, jq.Spec(name)
    w[:, 3] = w[32:64, 4] = 0
    values = np.asarray(jq.dequantize(jq.quantize(w, spec)))
    assert relative_error(values, w) < error
    assert not values[w == 0].any()
    for bad, message in [(-1e7, "too large for"), (np.nan, "NaN"), (np.inf, "infinity")]:
        with pytest.raises(ValueError, match=message):
            jq.quantize(jnp.asarray(w).at[5, 5].set(bad), spec)


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_training_runs_the_codes_that_convert_stores(preset):
    params, x = {"a": normal(0, 256, 64), "b": normal(1, 64, 16)}, normal(2, 3, 256)
    apply = jq.quantized(lambda p, x: x @ p["a"] @ p["b"], preset)
    stored = jq.convert(apply, params, x)
    assert [q.spec.format for q in stored.values()] == [preset, preset.replace("q4_k", "q5_0")]
    assert relative_error(jax.jit(apply)(params, x), apply(stored, x)) < 1e-4


def test_a_format_fixes_the_other_arguments():
    assert jq.Spec("q4_k") == jq.Spec("q4_k", symmetric=False, search=True, portable=True)
    for options in ({"symmetric": False}, {"search": True}, {"learn": "step"}):
        with pytest.raises(ValueError, match="q8_0 fixes"):
            jq.Spec("q8_0", **options)
    with pytest.raises(ValueError, match="portable q8_0 cannot have"):
        jq.Spec("q8_0", rotate=True)
