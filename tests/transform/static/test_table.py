"""Which values `w8a8-full` rounds."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.recipe import PRESETS
from tests.helpers import assert_close, normal

KEY, X = jax.random.key(0), normal(0, 2, 6, 16)
PARAMS = {name: normal(i, 16, 16) / 4 for i, name in enumerate("abc")}


def names(fn, params=PARAMS, x=X, recipe="w8a8-full"):
    return [row.name for row in jq.report(jq.quantized(fn, recipe), params, x).ranges]


def calibrated(fn, params=PARAMS, x=X):
    apply = jq.quantized(fn, "w8a8-full")
    ranges = jq.calibrate(apply, params, [x], method="min_max")
    return apply(jq.convert(apply, params, x), x, ranges=ranges), ranges


def test_lookups_and_overrides():
    pairs = [("conv2d", "Filter"), ("fc", "W"), ("pool2d", "Out"), ("slice", "Out"), ("other", "X")]
    assert [jq.scale_algo(*pair).name for pair in pairs] == [
        "MAX_CH",
        "MAX_CH_T",
        "KL",
        "NONE",
        "MAX",
    ]
    assert jq.scale_algo("other", "X", jq.ScaleTable(default="KL")) is jq.ScaleAlgo.KL

    table = jq.ScaleTable({("fc", "Out"): "NONE", ("fc", "Input"): "MAX", ("fc", "W"): "MAX"})
    apply = jq.quantized(
        lambda p, x: x @ p["a"], dataclasses.replace(PRESETS["w8a8-full"], scale_table=table)
    )
    ranges = jq.calibrate(apply, PARAMS, [X])
    report = jq.report(apply, PARAMS, X, ranges=ranges)
    assert [(r.algorithm, r.bounds[1]) for r in report.ranges] == [("MAX", abs(X).max())]
    assert report.rows[0].weights.per_tensor


def test_adds_and_multiplies_are_sites_only_between_layers():
    def block(p, x):
        y = nn.silu(x @ p["a"]) * nn.gelu(x @ p["b"])
        y = (y - y.mean(-1, keepdims=True)) / y.std(-1, keepdims=True)
        scores = jnp.einsum("bqd,bkd->bqk", y, y @ p["c"])
        return jax.nn.softmax(scores + jnp.where(x[..., :6] > 0, 0, -1e9))

    operations = [name.split(":")[1] for name in names(block)]
    assert [name for name in operations if "." in name and "fc" not in name] == [
        *(f"elementwise_mul.{operand}" for operand in ("X", "Y", "Out")),
        "matmul.X",
        "matmul.Out",
    ]
    assert names(block, x=X[:1]) == names(block)
    assert_close(calibrated(block)[0], block(PARAMS, X), 0.15)


@pytest.mark.slow
def test_relu_is_unsigned_and_shapes_pooling_and_concatenation_pass_scales_on():
    x = normal(0, 64, 64, 16)

    def fn(p, x):
        first, second = nn.relu(x @ p["a"]), nn.relu(x @ p["b"] * 3)
        pooled = nn.avg_pool(first.swapaxes(0, 1)[1:], (2,))
        return first, pooled, jnp.concatenate([first, second]), jnp.concatenate([first, x @ p["c"]])

    (first, pooled, unsigned, signed), ranges = calibrated(fn, x=x)
    assert sorted(ranges) == ["a:fc.Out", "a:matmul", "b:fc.Out", "c:fc.Out"]
    uppers = {name[0]: kept.upper for name, kept in ranges.items() if "Out" in name}
    steps = (
        uppers["a"] / 255,
        uppers["a"] / 255,
        uppers["b"] / 255,
        max(uppers["a"], uppers["c"]) / 127,
    )
    for values, step in zip((first, pooled, unsigned, signed), steps):
        np.testing.assert_allclose(values / step, np.round(values / step), atol=1e-3)
    assert len(np.unique(first)) > 128


@pytest.mark.slow
@pytest.mark.parametrize("cell", [nn.GRUCell, nn.LSTMCell, nn.OptimizedLSTMCell])
def test_recurrent_cells_round_only_input_and_hidden_and_share_column_scales(cell):
    model = nn.Sequential([nn.Bidirectional(nn.RNN(cell(8)), nn.RNN(cell(8))), nn.RNN(cell(8))])
    params = jax.jit(model.init)(KEY, X)
    assert len(names(model.apply, params)) == 6
    y, ranges = calibrated(model.apply, params)
    apply = jq.quantized(model.apply, "w8a8-full")
    assert_close(y, model.apply(params, X), 0.04)
    assert_close(y, apply(params, X, ranges=ranges), 1e-3)

    gates, stored = (
        p["params"]["layers_1"]["cell"] for p in (params, jq.convert(apply, params, X))
    )
    for name in (name for name in gates if name[0] == "i"):
        pair = name, "h" + name[1:]
        largest = abs(jnp.concatenate([gates[each]["kernel"] for each in pair])).max(0)
        for each in pair:
            assert_close(stored[each]["kernel"].scale.ravel(), largest / 127)


@pytest.mark.slow_except("rms")
@pytest.mark.parametrize("norm", [nn.LayerNorm(), nn.RMSNorm()], ids=["layer", "rms"])
def test_a_stream_that_passes_by_norms_keeps_its_small_values(norm):
    variables = norm.init(KEY, X)

    def fn(p, x):
        x = (x @ p["a"]).at[:, 0, 0].set(2000)
        for name in "bc":
            x += norm.apply(variables, x) @ p[name]
        return norm.apply(variables, x)

    assert_close(calibrated(fn)[0], fn(PARAMS, X), 0.03)
