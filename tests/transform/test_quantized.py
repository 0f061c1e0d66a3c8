"""The transform's contract: dtypes, static arguments, errors and the report."""

import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from tests.helpers import assert_close, normal

X, W = normal(0, 4, 64), normal(1, 64, 32)
PRESETS = ["w8", "w4", "w8a8", "w4a8"]


def product(w, x):
    return x @ w.astype(x.dtype)


@pytest.mark.slow_except("bfloat16-w8")
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_outputs_keep_the_models_dtype(preset, dtype):
    apply, w, x = jq.quantized(product, preset), W.astype(dtype), X.astype(dtype)
    assert_close(apply(jq.convert(apply, w, x), x), x @ w, 0.12 if "w4" in preset else 0.02)
    assert jax.grad(lambda w: apply(w, x).sum())(w).dtype == dtype


def test_x64_mode():
    with jax.enable_x64():
        w, ids = np.asarray(normal(0, 2, 9, 32), "f8"), np.array([1, 4])
        apply = jq.quantized(lambda w, ids: lax.map(lambda t: t[ids] @ t.T, w), "w8a8")
        assert_close(apply(jq.convert(apply, w, ids), ids), apply.fn(w, ids), 0.02)


@pytest.mark.slow_except("w8")
@pytest.mark.parametrize("preset", PRESETS)
def test_empty_batch_and_vmap(preset):
    apply = jq.quantized(product, preset)
    stored = jq.convert(apply, W, X)
    assert apply(stored, X[:0]).shape == (0, 32)
    assert_close(jax.vmap(apply, (None, 0))(stored, X), apply(stored, X))
    ensemble = jax.tree.map(lambda *parts: jnp.stack(parts), stored, jq.convert(apply, -W, X))
    assert_close(jax.vmap(apply, (0, None))(ensemble, X)[1], -apply(stored, X), 1e-4)


def test_converting_twice_changes_nothing():
    stored = jq.convert(jq.quantized(product, "w4"), W, X)
    assert jq.convert(jq.quantized(product, "w8"), stored, X) is stored


def test_errors_name_the_cause():
    apply = jq.quantized(lambda p, x: x @ p["dense"]["w"], "w8")
    with pytest.raises(ValueError, match="'dense/w' holds NaN"):
        jq.convert(apply, {"dense": {"w": W.at[0, 0].set(jnp.nan)}}, X)
    with pytest.raises(ValueError, match=r"'dense' matches no weight.*'dense/w'"):
        jq.quantized(apply.fn, jq.Recipe(jq.Spec("int8"), rules=[("dense", None)]))(
            {"dense": {"w": W}}, X
        )
    with pytest.raises(ValueError, match=r"(?s)nothing to quantize.*weight reaches mul"):
        jq.quantized(lambda w, x: x @ (2 * w), "w8")(W, X)
    with pytest.raises(TypeError, match="not jitted"):
        jq.convert(jax.jit(apply), W, X)


def test_report_says_why_each_weight_is_float():
    def fn(p, x):
        y = x @ p["used"] + x @ (p["masked"] * (W > 0)) + x @ p["skipped"] + x @ W
        y += jax.vmap(lambda x: lax.cond(x[0] > 0, lambda: x @ p["branch"], lambda: x[:32]))(x)
        return y + lax.scan(lambda w, _: (w * 2, x @ w), p["changing"], length=2)[1][0]

    params = dict.fromkeys(["used", "masked", "skipped", "branch", "changing", "spare"], W)
    recipe = jq.Recipe(jq.Spec("int4", group_size=32), rules=[("skipped", None)])
    report = jq.report(jq.quantized(fn, recipe), params, X)
    rows = {row.path: row for row in report.rows}
    assert [path for path, row in rows.items() if row.weights] == ["used"]
    assert rows["used"].nbytes == 64 * 32 * 4.5 / 8
    reasons = {"masked": "mul", "skipped": "recipe", "branch": "select_n", "changing": "scan"}
    assert all(
        reason in rows[path].note for path, reason in {**reasons, "spare": "not used"}.items()
    )
    assert "1 x dot_general in float: an operand is a closed-over array" in str(report)


@pytest.mark.slow_except("w8", "w8a8-full", "fp8")
@pytest.mark.parametrize(
    "preset", [*PRESETS, "w8a8-static", "w8a8-full", "fp8", "nf4", "mxfp8", "mxfp4", "nvfp4"]
)
def test_a_half_precision_network_runs_and_lowers_for_gpu_and_tpu(preset):
    def fn(p, x):
        return jax.nn.relu(lax.conv(x, p["filter"], (1,), "SAME")) @ p["matrix"]

    params = {"filter": normal(0, 8, 3, 3, dtype="f2"), "matrix": W.astype("f2")}
    apply, x = jq.quantized(fn, preset), normal(1, 2, 3, 64, dtype="f2")
    ranges = jq.calibrate(apply, params, [x]) if apply.recipe.static else None
    stored = jq.convert(apply, params, x)
    assert_close(apply(stored, x, ranges=ranges), fn(params, x), 0.25 if "fp4" in preset else 0.15)
    # This raises if a primitive has no lowering for either platform.
    jax.export.export(jax.jit(apply), platforms=["cuda", "tpu"])(stored, x, ranges=ranges)


@pytest.mark.parametrize(
    ("preset", "operand", "platform"),
    [
        *(("w8a8", "xi8>", platform) for platform in ("cpu", "cuda", "tpu")),
        *(("fp8", "xf8E4M3FN>", platform) for platform in ("cuda", "tpu")),
    ],
)
def test_an_export_keeps_its_narrow_dot(preset, operand, platform):
    apply = jq.quantized(product, preset)
    exported = jax.export.export(jax.jit(apply), platforms=[platform])(jq.convert(apply, W, X), X)
    dots = [line for line in exported.mlir_module().splitlines() if "dot_general" in line]
    assert any(line.count(operand) == 2 for line in dots)


@pytest.mark.slow_except("bool")
@pytest.mark.parametrize("dtype", [jnp.int32, bool])
def test_whole_numbers_as_inputs_train_like_floats(dtype):
    w, x = normal(0, 40, 8), (3 * normal(1, 5, 40)).astype(jnp.int32).astype(dtype)
    step = jax.value_and_grad(lambda w, x: jq.quantized(jnp.inner, "w8a8")(w.T, x).sum())
    assert_close(step(w, x), step(w, x.astype(float)))


def test_a_quantized_function_can_be_pickled():
    apply, w, x = jq.quantized(operator.matmul, "w4"), normal(0, 8, 40), normal(1, 40)
    assert_close(pickle.loads(pickle.dumps(apply))(w, x), apply(w, x), 0)
