"""Configs and indexes that leave out keys, as people and other tools write them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxquant as jq
from tests.io.trees import assert_identical

DATA = Path(__file__).parent / "data"
DEFAULTS = {"type": "int", "num_bits": 8, "symmetric": True, "strategy": "tensor"}


def test_a_compressed_tensors_scheme_may_leave_out_its_defaults(tmp_path):
    folder = shutil.copytree(DATA / "compressed", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        scheme = {key: x for key, x in group["weights"].items() if x != DEFAULTS.get(key)}
        if scheme.get("strategy") in ("group", "channel"):
            scheme = scheme | {"strategy": None, "group_size": scheme.get("group_size", -1)}
        group["weights"] = scheme
    (folder / "config.json").write_text(json.dumps(config))
    assert_identical(jq.load_pretrained(folder), jq.load_pretrained(DATA / "compressed"))


@pytest.mark.parametrize(
    ("config", "is_packed"), [({}, False), ({"tie_word_embeddings": False}, True)]
)
def test_a_head_is_tied_unless_the_config_says_otherwise(tmp_path, config, is_packed):
    names = ("model.embed_tokens.weight", "model.fc.weight", "lm_head.weight")
    save_file(dict.fromkeys(names, np.ones((8, 64), "f4")), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    jq.quantize_file(tmp_path, tmp_path / "out", "hf-w8", like=tmp_path)
    assert isinstance(jq.load_pretrained(tmp_path / "out")[names[2]], jq.QArray) == is_packed


def test_an_index_without_a_files_name_is_refused_by_its_own(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "one.safetensors", "b": None}}))
    with pytest.raises(ValueError, match=r"index\.json must give a file's name for each tensor"):
        jq.load_pretrained(tmp_path)
