"""What XLA makes of whole calls for an H100. None is run."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxquant.recipe import PRESETS
from tests.kernels.cuda.h100 import compile_for_h100
from tests.kernels.platforms import WIDTH, bfloat16, convolve, matmul, stored, training_step

W, X = bfloat16(WIDTH, WIDTH), bfloat16(256, WIDTH)


def compiled(fn, preset, w, x):
    return compile_for_h100(*stored(fn, preset, "cuda", w, x), x)


def scratch(program):
    return program.memory_analysis().temp_size_in_bytes


def launches(program):
    text = program.as_text()
    return re.findall(r"= .* (fusion|custom-call|while|copy)\(", text[text.index("\nENTRY") :])


@pytest.mark.parametrize("preset", PRESETS)
def test_no_preset_copies_its_weight(monkeypatch, preset):
    if PRESETS[preset].weights.group_size:
        monkeypatch.setenv("JAXQUANT_KERNEL", "mosaic")
    assert scratch(compiled(matmul, preset, W, X)) < W.size


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="older XLA scales the sums in a pass more"
)
def test_w8a8_is_one_pass_over_the_inputs_and_one_product(monkeypatch):
    monkeypatch.setenv("JAXQUANT_KERNEL", "mosaic")
    x = bfloat16(4096, WIDTH)
    program = compiled(matmul, "w8a8", W, x)
    assert launches(program) == ["custom-call", "fusion"]
    assert scratch(program) < 1.01 * x.size


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="this machine has a driver")
@pytest.mark.parametrize(("preset", "rows"), [("w4", 1), ("w4a8", 256), ("nf4", 256)])
def test_with_no_driver_or_switch_groups_cost_one_bfloat16_copy(preset, rows):
    program = compiled(matmul, preset, W, bfloat16(rows, WIDTH))
    assert "custom-call" not in launches(program)
    assert scratch(program) < 3 * W.size


@pytest.mark.parametrize(("preset", "copies"), [("w8", 0), ("nf4", 1)])
def test_the_gradient_through_stored_weights_keeps_no_floats(preset, copies):
    apply, q = stored(lambda w, x: jnp.tanh(x @ w[0]) @ w[1], preset, "cuda", [W, W], X)
    step = jax.grad(lambda q, x: (apply(q, x) ** 2).sum(), 1)
    assert scratch(compile_for_h100(step, q, bfloat16(16, WIDTH))) < (2 * copies + 1) * W.size


@pytest.mark.parametrize("preset", ["w8", "w4", "w8a8", "w8a8-static", "fp8"])
def test_a_convolution_runs_in_bfloat16_after_one_pass(preset):
    w = bfloat16(3, 3, 1024, 1024)
    program = compiled(convolve, preset, w, bfloat16(2, 8, 8, 1024))
    assert re.findall(r"= \(?(\w+)\[.*(?:cudnn\$conv|convolution\()", program.as_text()) == ["bf16"]
    assert scratch(program) < 2.5 * w.size


@pytest.mark.parametrize("preset", ["w8a8", "w4"])
def test_experts_are_not_copied_for_each_block_of_rows(preset):
    def fn(w, x):
        return lax.ragged_dot(x, w, jnp.array([100, 0, 56, 100]))

    w = bfloat16(4, WIDTH, WIDTH)
    assert scratch(compiled(fn, preset, w, X)) < 2.5 * w.size


@pytest.mark.parametrize("preset", ["w8", "w4"])
def test_a_lookup_reads_only_its_rows(preset):
    ids = jax.ShapeDtypeStruct((16,), jnp.int32)
    assert scratch(compiled(lambda w, ids: w[ids], preset, W, ids)) < W.size / 16


def test_a_training_step_compiles_with_no_loop():
    assert "while" not in launches(compile_for_h100(training_step("fp8", "fp8_e5m2"), W, X))
