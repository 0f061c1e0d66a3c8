"""`benchmarks.transformers_check` loads such folders in transformers itself."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import jaxquant as jq
from jaxquant.io.tensors import open_tensors
from tests.helpers import normal
from tests.io.trees import assert_identical

DATA = Path(__file__).parent / "data"
TABLE, LAYER, NORM = "model.embed_tokens.weight", "model.fc.weight", "model.norm.weight"
FLOATS = {TABLE: normal(0, 10, 64), LAYER: normal(1, 6, 64), NORM: normal(2, 64)}
CONFIG = {"rope_theta": 100.0, "tie_word_embeddings": True}


@pytest.fixture
def like(tmp_path):
    (folder := tmp_path / "float").mkdir()
    save_file({name: np.asarray(x) for name, x in FLOATS.items()}, folder / "model-1.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for name in ("tokenizer.json", "pytorch_model.bin"):
        (folder / name).write_text(name)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    with open_tensors(folder / "model.safetensors") as (tensors, _):
        return {name: (x.dtype, x.shape, x.read().tobytes()) for name, x in tensors.items()}


@pytest.mark.parametrize(
    ("layers", "activations"),
    [(["w4", "w8", "w4_asym", "w3_asym", "fp8", "fp8_dynamic"], None), (["w8a8"], jq.Spec("int8"))],
)
def test_tensors_are_those_of_the_formats_own_tool(tmp_path, layers, activations):
    loaded = jq.load_pretrained(DATA / "compressed")
    weights = {f"{layer}.weight": loaded[f"{layer}.weight"] for layer in layers}
    save_file({n: np.zeros(w.shape, "f4") for n, w in weights.items()}, tmp_path / "a.safetensors")
    (tmp_path / "config.json").write_text("{}")
    jq.save_pretrained(tmp_path / "out", weights, like=tmp_path, activations=activations)
    expected = {
        name: x
        for name, x in contents(DATA / "compressed").items()
        if name.split(".")[0] in layers and "input" not in name
    }
    assert contents(tmp_path / "out") == expected
    theirs, ours = (
        {
            target: group
            for group in config_of(folder)["quantization_config"]["config_groups"].values()
            for target in group["targets"]
        }
        for folder in (DATA / "compressed", tmp_path / "out")
    )
    for layer in layers:
        assert ours[layer]["format"] == theirs[layer]["format"]
        assert ours[layer]["weights"].items() <= theirs[layer]["weights"].items()
        if activations:
            key = "input_activations"
            assert ours[layer][key].items() <= theirs[layer][key].items()


@pytest.mark.slow_except("hf-w8a8")
@pytest.mark.parametrize("preset", ["hf-w4", "hf-w8a8", "hf-fp8"])
def test_a_tied_model_comes_back_with_its_values_and_its_files(tmp_path, like, preset):
    weights, folder = jq.quantize_tree(FLOATS, preset), tmp_path / "out"
    with pytest.warns(UserWarning, match=r"embed_tokens\.weight were written as floats"):
        jq.save_pretrained(folder, weights, like=like, activations=jq.preset(preset).activations)
    loaded = jq.dequantize_tree(jq.load_pretrained(folder, dtype=jnp.float32))
    for name, w in jq.dequantize_tree(weights).items():
        assert_array_equal(loaded.pop(name), w)
    assert not loaded
    names = {file.name for file in folder.iterdir()}
    assert names == {"config.json", "model.safetensors", "tokenizer.json"}


@pytest.mark.slow
def test_tuning_stays_within_the_preset(tmp_path, like):
    apply = jq.quantized(lambda p, x: x @ p[LAYER].T, "hf-w4")
    tuned = jq.tune(apply, FLOATS, normal(3, 1, 200, 8) @ normal(4, 8, 64))
    jq.save_pretrained(tmp_path / "out", tuned, like=like)
    config = config_of(tmp_path / "out")
    assert config.pop("quantization_config")["ignore"] == ["lm_head", "model.embed_tokens"]
    assert json.dumps(config) == json.dumps(CONFIG)


@pytest.mark.parametrize(
    ("spec", "activations", "message"),
    [
        (jq.Spec("nf4"), None, "fc.weight.*nf4.*'hf-w4'"),
        (jq.Spec("int4", group_size=48), None, "fc.weight.*groups of 48 do not divide"),
        (jq.Spec("int8"), jq.Spec("fp8_e4m3"), "fc.weight.*does not go with"),
        (jq.Spec("int8"), jq.Spec("int8", group_size=32), "not int8 g32.*'hf-w8a8'"),
        (None, None, "none of the weights is quantized"),
    ],
)
def test_a_refusal_makes_no_folder(tmp_path, like, spec, activations, message):
    weights = {LAYER: jq.quantize(FLOATS[LAYER], spec, 1)} if spec else {}
    with pytest.raises(ValueError, match=message):
        jq.save_pretrained(tmp_path / "out", weights, like=like, activations=activations)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["autoawq", "fp8"])
def test_another_scheme_converts_without_its_activation_scales(tmp_path, name):
    source = shutil.copytree(DATA / name, tmp_path / "source")
    weights = jq.load_pretrained(source)
    with open_tensors(DATA / name / "model.safetensors") as (tensors, _):
        arrays = {key: x.read() for key, x in tensors.items()}
    arrays[min(weights).replace("weight", "input_scale")] = np.ones(1, "f4")
    save_file(arrays, source / "model.safetensors")
    jq.save_pretrained(tmp_path / "out", {}, like=source)
    assert_identical(jq.load_pretrained(tmp_path / "out"), weights)


def test_a_failed_write_leaves_the_old_folder_unharmed(tmp_path, like, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    folder = tmp_path / "out"
    jq.save_pretrained(folder, jq.quantize_tree({LAYER: FLOATS[LAYER]}, "hf-w8"), like=like)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    monkeypatch.setattr(shutil, "copyfile", fail)
    for target in (folder, tmp_path / "new"):
        with pytest.raises(OSError, match="No space"):
            jq.save_pretrained(target, jq.quantize_tree({LAYER: FLOATS[LAYER]}, "hf-w4"), like=like)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    assert not (tmp_path / "new").exists()


def test_a_folder_with_another_checkpoint_is_refused(tmp_path, like):
    shutil.copytree(like, tmp_path / "copy")
    with pytest.raises(ValueError, match=r"holds model-1\.safetensors of another checkpoint"):
        jq.save_pretrained(
            tmp_path / "copy", jq.quantize_tree({LAYER: FLOATS[LAYER]}, "hf-w8"), like=like
        )
