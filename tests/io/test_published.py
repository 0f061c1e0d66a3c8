"""The checkpoints in `data` were written by their formats' own tools."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxquant as jq
from tests.helpers import normal, relative_error
from tests.io.trees import assert_identical

DATA = Path(__file__).parent / "data"
FORMATS = {
    "autogptq": "int4 g16 asym, int8, int4 g16, int3 g16 asym",
    "gptqmodel_gptq": "int2 g16 asym, int3 g16 asym, int4 g16 asym",
    "gptqmodel_gptq_v2": "int4 g16 asym",
    "autoawq": "int4 g16 asym",
    "compressed_act_order": "int4 g16",
    "compressed": "fp8_e4m3 g32, fp8_e4m3 tensor, fp8_e4m3, mxfp4 g32, mxfp8 g32, nvfp4 g16, "
    "int3 g16 asym, int4 g32, int4 g16 asym, int4 g16, int8, int8",
}


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_what_their_own_tool_dequantizes(name):
    loaded = jq.load_pretrained(DATA / name)
    with np.load(DATA / name / "expected.npz") as archive:
        expected = dict(archive)
    stored = {key: q for key, q in loaded.items() if isinstance(q, jq.QArray)}
    assert stored.keys() == expected.keys()
    assert ", ".join(str(q.spec) for q in stored.values()) == FORMATS[name]
    for key, values in jax.jit(jq.dequantize_tree)(stored).items():
        np.testing.assert_array_equal(np.asarray(values, np.float32), expected[key], key)


def test_an_act_order_layer_runs_as_a_flax_kernel_and_saves(tmp_path):
    q = jq.load_pretrained(DATA / "autogptq", dtype=jnp.float32)["act_order.weight"]
    kernel, x = jq.io.transpose(q), normal(0, 3, 64)
    apply = jq.quantized(lambda w, x: x @ w, "w4")
    with np.load(DATA / "autogptq" / "expected.npz") as expected:
        assert relative_error(apply(kernel, x), x @ expected["act_order.weight"].T) < 1e-3
    assert "dequantized" not in str(jq.report(apply, kernel, x))
    jq.save(tmp_path / "file", kernel)
    assert_identical(jq.load(tmp_path / "file"), kernel)


@pytest.fixture
def sharded(tmp_path):
    """The AWQ layer, with its tensors spread over two shards, and a float tensor."""
    tensors = load_file(DATA / "autoawq" / "model.safetensors") | {"bias": np.ones(2, "f2")}
    index = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(index.values()):
        save_file({n: x for n, x in tensors.items() if index[n] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    shutil.copy(DATA / "autoawq" / "config.json", tmp_path)
    return tmp_path


def test_shards_load_with_an_index_or_without(sharded):
    expected = jq.load_pretrained(DATA / "autoawq") | {"bias": jnp.ones(2, jnp.float16)}
    index = sharded / "model.safetensors.index.json"
    assert_identical(jq.load_pretrained(sharded), expected)
    assert_identical(jq.load_pretrained(index), expected)
    index.unlink()
    (sharded / "._part-0.safetensors").write_bytes(b"What macOS knows of the file.")
    assert_identical(jq.load_pretrained(sharded), expected)
    shutil.copy(sharded / "part-0.safetensors", sharded / "copy.safetensors")
    with pytest.raises(ValueError, match="another file has"):
        jq.load_pretrained(sharded)


def test_a_config_may_be_spelled_otherwise(tmp_path):
    shutil.copy(DATA / "autoawq" / "model.safetensors", tmp_path)
    config = {"quantization_config": {"quant_method": "AWQ", "bits": 4.0, "group_size": 16.0}}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert_identical(jq.load_pretrained(tmp_path), jq.load_pretrained(DATA / "autoawq"))


def test_a_bad_shard_is_named(sharded):
    shard = sharded / "part-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"part-1\.safetensors: it is truncated"):
        jq.load_pretrained(sharded)
    save_file({}, shard)
    with pytest.raises(ValueError, match=r"the index lists 'bias', which no shard has"):
        jq.load_pretrained(sharded)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=r"part-1\.safetensors"):
        jq.load_pretrained(sharded)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("autoawq", {"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
        ("autoawq", {"version": "GEMV"}, "'gemv' with 4 bits is not supported"),
        ("autoawq", {"group_size": 8}, "'layer.weight': scale should have the shape"),
        ("autoawq", {"quant_method": "gptq"}, "qweight should be int32"),
        ("autoawq", None, "no config.json"),
        ("gptqmodel_gptq", {"checkpoint_format": "marlin"}, "'marlin' format is not supported"),
        ("compressed", {"format": "marlin-24"}, "'marlin-24' format is not supported"),
        ("compressed", {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        ("compressed", {"transform_config": {"config_groups": {}}}, "transforms"),
        ("compressed", {"config_groups": {"a": {"weights": {"num_bits": "4"}}}}, "bits .* got '4'"),
        ("compressed", {"config_groups": {}}, "fit no supported scheme"),
    ],
)
def test_another_scheme_is_named(tmp_path, name, changes, message):
    shutil.copy(DATA / name / "model.safetensors", tmp_path)
    if changes:
        config = json.loads((DATA / name / "config.json").read_text())
        config["quantization_config"] |= changes
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"{tmp_path.name}: .*{message}"):
        jq.load_pretrained(tmp_path)
