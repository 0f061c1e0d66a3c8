"""Lowering and `report` ask one registry."""

from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxquant as jq
from jaxquant.kernels import cpu, plain, registry
from jaxquant.kernels.product import PRODUCT
from jaxquant.native import cuda
from jaxquant.native.kernel import Kernel
from jaxquant.transform import products
from tests.helpers import normal

MODEL = nn.Sequential([nn.Conv(8, (3,)), nn.relu, nn.Dense(16), nn.relu, nn.Dense(4)])
X = normal(0, 2, 6, 4)
pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture
def params():
    return MODEL.init(jax.random.key(0), X)


def test_a_new_implementation_both_runs_and_is_reported(monkeypatch):
    doubled = plain.around(lambda *call: 2 * plain.multiply(*call))
    listed = {PRODUCT: [registry.Implementation("doubled", registry.always, doubled)]}
    monkeypatch.setattr(cpu, "implementations", lambda: listed)
    apply, w = jq.quantized(lambda w, x: x @ w, "w8"), jq.quantize(normal(1, 4, 3), jq.Spec("int8"))
    assert abs(apply(w, X) - 2 * X @ jq.dequantize(w)).max() < 1e-5
    assert jq.report(apply, w, X).rows[0].note == "matmul (doubled)"


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "narrow"), [("tpu", 3), ("cuda", 2)])
def test_static_layers_keep_their_int8_operands(monkeypatch, params, platform, narrow):
    apply = jq.quantized(MODEL.apply, "w8a8-static")
    ranges, stored = jq.calibrate(apply, params, [X]), jq.convert(apply, params, X)
    stored = jq.repack(stored, platform)
    lowered = jax.jit(apply).trace(stored, X, ranges=ranges).lower(lowering_platforms=(platform,))
    lines = lowered.as_text().splitlines()
    dots, convolutions = ([x for x in lines if op in x] for op in (".dot_general", ".convolution"))
    assert (len(dots), len(convolutions)) == (2, 1)
    assert sum(line.count("xi8>") == 2 for line in dots + convolutions) == narrow
    monkeypatch.setattr(products, "platform_of", lambda x: platform)
    assert str(jq.report(apply, stored, X)).count("8-bit product") == narrow


def pretend_gpu(monkeypatch, capability):
    gpu = SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr(cuda, "jax", SimpleNamespace(local_devices=lambda: [gpu]))


@pytest.mark.parametrize(
    ("capability", "count"), [("9.0", 2), ("gfx942", 0)], ids=["nvidia", "amd"]
)
def test_only_an_nvidia_gpu_gets_our_kernels(monkeypatch, params, capability, count):
    pretend_gpu(monkeypatch, capability)
    monkeypatch.setattr(products, "platform_of", lambda x: "cuda")
    report = str(jq.report(jq.quantized(MODEL.apply, "w4"), params, X))
    assert (report.count("few rows"), report.count("one pass over")) == (count, 3 - count)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_an_export_calls_none_of_the_kernels_that_jit_calls(monkeypatch, platform):
    called = []

    def record(kernel, results, *operands):
        called.append(kernel.platform)
        return [jnp.zeros(result.shape, result.dtype) for result in results]

    apply, w = jq.quantized(lambda w, x: x @ w, "w4"), normal(1, 4, 16)
    stored = jq.repack(jq.convert(apply, w, X), platform)
    pretend_gpu(monkeypatch, "9.0")
    monkeypatch.setattr(Kernel, "call", record)
    jax.export.export(jax.jit(apply), platforms=[platform])(stored, X)
    assert not called
    jax.jit(apply).trace(stored, X).lower(lowering_platforms=(platform,))
    assert {name.lower() for name in called} == {platform}
