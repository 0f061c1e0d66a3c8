import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxquant as jq
from jaxquant.__main__ import main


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
