import functools
import gc
import itertools
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxquant as jq
from jaxquant.arrays.packing import PLATFORMS
from tests.helpers import normal
from tests.io.data import write_orbax
from tests.io.trees import arbitrary, assert_identical, with_extras

RELEASED = Path(__file__).parent / "data" / "orbax"
SPECS = {
    "int4": jq.Spec("int4", group_size=32, symmetric=False),
    "int8": jq.Spec("int8"),
    "fp8": jq.Spec("fp8_e4m3"),
}


def save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def restore(path, template):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, template)


def round_trip(folder, tree):
    save(folder / "checkpoint", tree)
    return restore(folder / "checkpoint", jax.tree.map(ocp.utils.to_shape_dtype_struct, tree))


def template_of(make, platform):
    """As docs/files.md makes it."""
    here = jax.device_put(0).sharding
    shapes = jq.repack(jax.eval_shape(make), platform)
    return jax.tree.map(lambda x: x.update(sharding=here), shapes)


def weights():
    return {name: jq.quantize(normal(0, 64, 21), spec) for name, spec in SPECS.items()}


@functools.cache
def packed_for(platform):
    return jq.repack(weights(), platform)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A folder with a checkpoint in each platform's packing."""
    folder = tmp_path_factory.mktemp("written")
    for platform in PLATFORMS:
        save(folder / platform, packed_for(platform))
    return folder


@pytest.mark.slow_except("cpu")
@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_the_first_releases_checkpoint_restores_whole(platform):
    # Orbax raises if the template lacks one of the checkpoint's arrays, or has one more.
    restored = restore(RELEASED / "checkpoint", template_of(write_orbax.state, "cpu"))
    values = jq.dequantize_tree(jq.repack(restored["weights"], platform))
    with np.load(RELEASED / "expected.npz") as expected:
        assert set(expected) == set(values) == set(write_orbax.WEIGHTS)
        for name, layer in values.items():
            # Only a basis and an adapter make sums, whose order XLA may choose.
            tolerance = 1e-5 if name == "adapted" else 0
            np.testing.assert_allclose(layer["kernel"], expected[name], 0, tolerance, err_msg=name)
    assert jax.tree.map(lambda x: x.tolist(), restored["ranges"]) == {
        "plain": jq.Range(-1.5, 2.0, 3.0),
        "window": jq.Range(-0.5, 4.0, 2.0, [[-0.5, 1.0], [0.0, 4.0]]),
    }


def test_the_platforms_pack_these_weights_differently():
    dtypes = {p: [q.codes.dtype.name for q in packed_for(p).values()] for p in PLATFORMS}
    assert dtypes == {
        "cpu": ["uint8", "uint8", "uint8"],
        "cuda": ["float8_e4m3fn", "uint8", "int8"],
        "tpu": ["float8_e4m3fn", "int4", "int8"],
    }


@pytest.mark.slow_except("cpu-tpu")
@pytest.mark.parametrize(("writer", "reader"), list(itertools.permutations(PLATFORMS, 2)))
def test_a_checkpoint_opens_on_another_platform(written, writer, reader):
    template = template_of(lambda: jq.repack(weights(), reader), writer)
    restored = jq.repack(restore(written / writer, template), reader)
    assert_identical(restored, packed_for(reader))
    assert_identical(jq.dequantize_tree(restored), jq.dequantize_tree(packed_for(writer)))


# Orbax abandons its other reads when one fails.
@pytest.mark.slow_except("cpu-tpu-int8")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize(("writer", "reader"), [("cpu", "tpu"), ("tpu", "cpu")])
def test_a_template_in_another_packing_is_refused(tmp_path, name, writer, reader):
    # At this size both packings of 8-bit codes have 16 x 64 bytes, so only their ranks differ.
    def make():
        return {name: jq.quantize(normal(0, 64, 16), SPECS[name])}

    save(tmp_path / "checkpoint", jq.repack(make(), writer))
    with pytest.raises(ValueError, match="not compatible with the stored shape"):
        restore(tmp_path / "checkpoint", template_of(make, reader))
    gc.collect()


@pytest.mark.parametrize("writer", PLATFORMS)
def test_our_files_hold_any_packing_and_load_in_the_devices_own(tmp_path, writer):
    jq.save(tmp_path / "file", packed_for(writer))
    for like in (None, packed_for(writer)):
        assert_identical(jq.load(tmp_path / "file", like=like), weights())


@pytest.mark.slow_except("cpu-*")
@pytest.mark.parametrize(("writer", "reader"), list(itertools.product(PLATFORMS, repeat=2)))
def test_flax_restores_any_packing_in_the_templates(writer, reader):
    saved = serialization.to_bytes(packed_for(writer))
    restored = serialization.from_bytes(packed_for(reader), saved)
    assert_identical(jax.device_put(restored), packed_for(reader))


def test_stored_weights_come_back(tmp_path):
    specs = jq.Spec("int4", group_size=24, symmetric=False), jq.Spec("mxfp4"), jq.Spec("nvfp4")
    tree = {spec.format: with_extras(arbitrary(spec, (64, 21))) for spec in specs}
    assert_identical(round_trip(tmp_path, tree), tree)


@pytest.mark.slow
def test_training_resumes_where_it_stopped(tmp_path):
    recipe = jq.Recipe(jq.Spec("int8"), jq.Spec("int8", symmetric=False), static=True)
    apply = jq.observe(jq.quantized(lambda p, x: x @ p["a"]["w"], recipe))
    optimizer, x = optax.adam(0.1), normal(0, 2, 8)

    @jax.jit
    def step(state):
        def loss(params):
            y, ranges = apply(params, x, ranges=state["ranges"])
            return (y**2).mean(), ranges

        gradients, ranges = jax.grad(loss, has_aux=True)(state["params"])
        updates, moments = optimizer.update(gradients, state["moments"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "moments": moments, "ranges": ranges}

    params = {"a": {"w": normal(1, 8, 4)}}
    state = step(
        {
            "params": params,
            "moments": optimizer.init(params),
            "ranges": apply(params, x, ranges=None)[1],
        }
    )
    jq.save(tmp_path / "file", state)
    for restored in (round_trip(tmp_path, state), jq.load(tmp_path / "file", like=state)):
        assert_identical(step(restored), step(state))


def test_weights_with_no_basis_never_restore_as_rotated_ones(tmp_path):
    params, x = {"kernel": normal(0, 64, 16)}, normal(1, 2, 64)
    recipe = jq.Recipe(jq.Spec("int8"), jq.Spec("int8", group_size=32))
    old = jq.quantize_tree(params, recipe)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", old)
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match="basis"):
            checkpointer.restore(tmp_path / "old", jq.quantize_tree(params, "w8a8"))
        restored = checkpointer.restore(tmp_path / "old", jq.quantize_tree(params, recipe))
    then, now = (jq.quantized(lambda p, x: x @ p["kernel"], each) for each in (recipe, "w8a8"))
    assert_identical(now(restored, x), then(old, x))
