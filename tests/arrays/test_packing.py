"""Each platform's packing holds the same values, and every call takes any of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant.arrays import storing
from tests.helpers import assert_close, normal
from tests.io.trees import assert_identical

SPECS = [
    jq.Spec("int8"),
    jq.Spec("int4", group_size=32, search=True, rotate=True),
    jq.Spec("int4", symmetric=False),
    jq.Spec("int3", group_size=16),
    jq.Spec("int16", per_tensor=True),
    jq.Spec("fp8_e4m3"),
    jq.Spec("mxfp4"),
]
pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.mark.slow_except("int4 asym")
@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_repacking_loses_no_bit_and_adds_none(spec):
    q = jq.quantize(normal(0, 2, 96, 21), spec, 1, stack_axes=0)
    moved = jq.repack(q, "tpu")
    np.testing.assert_array_equal(jq.dequantize(moved), jq.dequantize(q))
    assert moved.nbytes <= q.nbytes and moved.shape == q.shape
    assert_identical(jq.repack(moved, "cpu"), q)
    template = jq.repack(jax.eval_shape(lambda: q), "tpu")
    assert jax.tree.structure(template) == jax.tree.structure(moved)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["w8a8", "w4", "fp8"])
def test_another_platforms_weight_is_right_and_is_called_slow(preset):
    def model(p, ids):
        x = jax.lax.scan(lambda x, w: (x @ w, None), p["table"][ids], p["layers"])[0]
        return x @ p["table"].T, x @ p["layers"][1, :, 5:20]

    params, ids = {"table": normal(0, 50, 64), "layers": normal(1, 2, 64, 64)}, jnp.array([4, 49])
    apply = jq.quantized(model, preset)
    stored = jq.convert(apply, params, ids)
    moved = jq.repack(stored, "tpu")
    assert_close(apply(moved, ids), apply(stored, ids))
    assert "jq.repack(params, 'cpu')" in str(jq.report(apply, moved, ids))
    assert "repack" not in str(jq.report(apply, stored, ids))


@pytest.mark.slow
def test_weights_are_packed_for_their_device(monkeypatch):
    params = {"kernel": normal(0, 64, 32)}
    expected = jq.repack(jq.quantize_tree(params, "w4"), "tpu")
    monkeypatch.setattr(storing, "platform_of", lambda x: "tpu")
    assert_identical(jq.quantize_tree(params, "w4"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_split_weight_stays_split_and_tied_weights_stay_one(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind,) * 2, devices=jax.devices("cpu"))
    w = jax.device_put(normal(0, 128, 64), NamedSharding(mesh, P("a", "b")))
    q = jq.quantize(w, jq.preset("w4").weights)
    first, second = jq.repack([q, q], "tpu")
    assert first is second
    assert first.codes.addressable_shards[0].data.shape == (1, 32, 64)
    np.testing.assert_array_equal(jq.dequantize(first), jq.dequantize(q))


def test_an_unknown_platform_is_named():
    with pytest.raises(ValueError, match=r"'npu'.*cpu, cuda, tpu"):
        jq.repack({}, "npu")
