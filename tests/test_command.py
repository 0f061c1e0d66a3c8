import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxquant as jq
from jaxquant.__main__ import main
from tests.helpers import normal
from tests.io.gguf_files import read_values, write_floats


def test_quantize_and_then_inspect(tmp_path, capsys):
    source, target = str(tmp_path / "float.safetensors"), str(tmp_path / "stored.safetensors")
    w = np.ones((16, 64), np.float32)
    save_file({"fc.weight": w, "head.weight": w}, source)
    main(["quantize", source, target, "--recipe", "w8", "--skip", "head.*"])
    assert capsys.readouterr().out.startswith(f"Wrote {target}")
    main(["inspect", target])
    assert capsys.readouterr().out.splitlines() == [
        "tensor       format   shape           size   bits",
        "fc.weight    int8     [16, 64]      1.09kB   8.50",
        "head.weight  float32  [16, 64]      4.10kB  32.00",
        "total                 2,048 values  5.18kB  20.25",
    ]


def test_quantize_lists_what_it_left_float(tmp_path, capsys):
    source, target = str(tmp_path / "float.safetensors"), str(tmp_path / "stored.safetensors")
    names = ["fc.weight", "l.0.A_log", "l.1.A_log", "mix", "named", "rel_bias"]
    save_file(dict.fromkeys(names, np.ones((16, 64), np.float32)), source)
    main(["quantize", source, target, "--recipe", "w8", "--include", "named"])
    assert capsys.readouterr().out.splitlines()[2:] == [
        "  l.0.A_log and 1 like it: not a weight, by its name",
        "  mix: an unknown name",
        "  rel_bias: a bias, a scale or another vector",
    ]
    assert isinstance(jq.load(target)["named"], jq.QArray)


def test_inspect_counts_a_tied_weight_once_and_shows_recipes(tmp_path, capsys):
    w = np.ones(4, np.float32)
    jq.save(tmp_path / "file", {"a": w, "b": {"c": w}, "recipe": jq.Recipe(jq.Spec("nf4"))})
    main(["inspect", str(tmp_path / "file")])
    *_, tied, total, recipe = capsys.readouterr().out.splitlines()
    assert tied.split() == ["b/c", "tied", "to", "a", "[4]"]
    assert total.split() == ["total", "4", "values", "16B", "32.00"]
    assert recipe.startswith("recipe: Recipe(")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "missing"], "No such file.*missing"),
        (["inspect", __file__], "test_command.py: .*not a safetensors file"),
        (["quantize", "a", "b", "-r", "w44"], "nearest is 'w4'"),
    ],
)
def test_an_error_is_one_message(arguments, message):
    with pytest.raises(SystemExit, match=f"^jaxquant: .*{message}"):
        main(arguments)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A float Llama, as the folder `float` and as `float.gguf`."""
    monkeypatch.chdir(tmp_path)
    table, key = (np.asarray(normal(rows, rows, 64)) for rows in (3, 8))
    (tmp_path / "float").mkdir()
    tensors = {"model.embed_tokens.weight": table, "model.layers.0.self_attn.k_proj.weight": key}
    save_file(tensors, "float/model.safetensors")
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = {"model_type": "llama", "num_hidden_layers": 1} | heads
    (tmp_path / "float/config.json").write_text(json.dumps(config))
    paired = key[[0, 2, 1, 3, 4, 6, 5, 7]]
    write_floats("float.gguf", {"token_embd.weight": table, "blk.0.attn_k.weight": paired}, "llama")


@pytest.mark.filterwarnings("ignore:The rounded values")
def test_every_way_to_a_gguf_file_gives_the_same_weights(model):
    for line in [
        "quantize float.gguf a.gguf",
        "quantize float b.gguf --like float.gguf",
        "convert a.gguf ours.safetensors",
        "convert ours.safetensors c.gguf --like float.gguf",
        "convert a.gguf folder --like float",
        "convert folder d.gguf --like float.gguf",
    ]:
        main(line.split())
    assert [kind for kind, _ in read_values("a.gguf").values()] == ["Q4_0", "Q4_0"]
    assert len({Path(f"{name}.gguf").read_bytes() for name in "abc"}) == 1
    # A folder holds the embedding as floats.
    assert [kind for kind, _ in read_values("d.gguf").values()] == ["F32", "Q4_0"]
    for (_, direct), (_, back) in zip(*(read_values(f"{name}.gguf").values() for name in "ad")):
        np.testing.assert_array_equal(back, direct)


def test_a_folder_is_written_with_the_activations_of_the_recipe(model):
    main(["quantize", "float", "out/", "-r", "hf-w8a8"])
    scheme = json.loads(Path("out/config.json").read_text())["quantization_config"]
    assert scheme["format"] == "int-quantized"
    tables = (jq.load_pretrained(name)["model.embed_tokens.weight"] for name in ("float", "out"))
    np.testing.assert_array_equal(*tables)
    assert scheme["config_groups"]["group_0"]["input_activations"]["strategy"] == "token"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize float out.gguf", "like= must be the float model as a GGUF file"),
        ("quantize float.gguf out.gguf -r w8", "'token_embd.weight'.*'q8_0'"),
        ("quantize float float/", "part of the source"),
        ("convert float.gguf out/", "like= must be the float model's folder"),
    ],
)
def test_a_target_that_cannot_be_written(model, line, message):
    with pytest.raises(SystemExit, match=f"^jaxquant: .*{message}"):
        main(line.split())
    assert sorted(file.name for file in Path().iterdir()) == ["float", "float.gguf"]
