"""The form of the programs that a TPU gets. None is compiled or run."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant.recipe import PRESETS
from tests.kernels.platforms import (
    WIDTH,
    bfloat16,
    convolve,
    largest_float32,
    lowered,
    matmul,
    products,
    stored,
    training_step,
)

W, X = bfloat16(WIDTH, WIDTH), bfloat16(256, WIDTH)
OPERANDS = {"w8a8": "i8", "w8a8-static": "i8", "w8a8-full": "i8", "fp8": "f8E4M3FN"}
OPERANDS |= {f"hf-{name}": OPERANDS[name] for name in ("w8a8", "fp8")} | {"litert-w8a8": "i8"}


def dtypes_of_whole_products(text):
    """The others must be rotations, which take bfloat16 and no more than a block at a time."""
    whole = [pair for pair in products(text) if all(WIDTH in shape for shape, _ in pair)]
    thin = [pair for pair in products(text) if pair not in whole]
    assert all(dtype == "bf16" for pair in thin for _, dtype in pair)
    assert "stablehlo.while" not in text
    return [(a, b) for (_, a), (_, b) in whole]


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_is_one_product_over_the_whole_depth(preset):
    apply, q = stored(matmul, preset, "tpu", W, X)
    text, spec = lowered("tpu", apply, q, X), PRESETS[preset].weights
    assert dtypes_of_whole_products(text) == [(OPERANDS.get(preset, "bf16"),) * 2]
    assert len(products(text)) == 1 + spec.rotate
    assert largest_float32(text) <= X.size and "gather" not in text
    assert (q.codes.dtype == jnp.int4) == (spec.bits == 4)


@pytest.mark.parametrize("preset", ["w8", "w4", "nf4"])
def test_the_gradient_through_stored_weights_needs_none_in_float32(preset):
    apply, q = stored(matmul, preset, "tpu", W, X)
    text = lowered("tpu", jax.grad(lambda q, x: (apply(q, x) ** 2).sum(), 1), q, X)
    assert dtypes_of_whole_products(text) == [("bf16", "bf16")] * 2
    assert largest_float32(text) <= X.size


@pytest.mark.parametrize("preset", ["w8", "w4", "w8a8", "w8a8-static", "fp8"])
def test_a_convolution_is_one_too(preset):
    w, x = bfloat16(3, 3, 512, 512), bfloat16(2, 8, 8, 512)
    apply, q = stored(convolve, preset, "tpu", w, x)
    text = lowered("tpu", apply, q, x)
    ((images, filters),) = products(text, "stablehlo.convolution")
    assert images[1] == filters[1] == OPERANDS.get(preset, "bf16")
    assert largest_float32(text) < w.size / 8


def test_experts_meet_their_rows_in_one_ragged_product():
    def fn(w, x):
        return lax.ragged_dot(x, w, jnp.array([100, 0, 56, 100]))

    apply, q = stored(fn, "w4", "tpu", bfloat16(4, WIDTH, WIDTH), X)
    text = jax.jit(apply).trace(q, X).lower(lowering_platforms=("tpu",)).as_text()
    assert [(X.shape, "bf16"), ((4, WIDTH, WIDTH), "bf16")] in products(text, "ragged_dot")
    assert not any(shape[-1] * shape[-2] >= WIDTH**2 for (_, (shape, _)) in products(text))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("preset", "gradients", "dtype"), [("w8a8", "int8", "i8"), ("fp8", "fp8_e5m2", "f8E5M2")]
)
def test_a_training_step_traced_here_has_three_narrow_products(platform, preset, gradients, dtype):
    text = lowered(platform, training_step(preset, gradients), W, bfloat16(512, WIDTH))
    own = OPERANDS[preset]
    assert sorted(dtypes_of_whole_products(text)) == [(own, own), (own, dtype), (own, dtype)]


def test_an_abstract_device_gives_traced_weights_its_packing():
    chip = AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=chip)):
        q = jax.eval_shape(lambda w, x: jq.convert(jq.quantized(matmul, "w4"), w, x), W, X)
    assert q.codes.dtype == jnp.int4


@pytest.mark.parametrize("preset", ["w4", "w8a8"])
def test_a_sharded_program_asks_nothing_of_this_process(preset):
    apply, q = stored(matmul, preset, "tpu", W, X)
    rows = NamedSharding(Mesh(jax.devices("cpu"), ("data",)), P("data"))
    traced = jax.jit(apply).trace(q, X.update(sharding=rows))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "num_partitions = 4" in text and "custom_call" not in text
    assert "custom_call" not in lowered("tpu", apply, q, X.update(sharding=rows))
