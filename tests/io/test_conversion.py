import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxquant as jq
from jaxquant.io import conversion
from tests.helpers import normal
from tests.io.trees import assert_identical


@pytest.fixture
def convert(tmp_path):
    def convert(tensors, recipe, save=lambda path, tree: save_file(tree, path), **options):
        save(tmp_path / "float", jax.tree.map(np.asarray, tensors))
        jq.quantize_file(tmp_path / "float", tmp_path / "stored", recipe, **options)
        return jq.load(tmp_path / "stored")

    return convert


@pytest.mark.slow_except("w8")
@pytest.mark.parametrize("recipe", ["w8", "nvfp4"])
def test_chunks_give_what_the_whole_weight_gives(convert, monkeypatch, recipe):
    monkeypatch.setattr(conversion, "CHUNK", 1)
    tree = {"params": {"layers": {"kernel": normal(0, 2, 16, 37, dtype=jnp.bfloat16)}}}
    assert_identical(convert(tree, recipe, jq.save), jq.quantize_tree(tree, recipe))


@pytest.mark.slow
def test_chunks_share_the_basis_of_the_whole_weight(convert, monkeypatch):
    monkeypatch.setattr(conversion, "CHUNK", 2**14)
    tree = {"embedding": normal(0, 2048, 32) * normal(1, 32) + 1}
    assert_identical(convert(tree, "w4"), jq.quantize_tree(tree, "w4"))


def test_pytorch_layouts_are_those_that_convert_finds(convert):
    def model(p, x):
        x = jax.lax.conv(x, p["conv.weight"], (1, 1), "VALID").reshape(1, 4) + p["token"]
        return (x @ p["fc.weight"].T + p["fc.bias"]) @ p["c_proj.weight"]

    shapes = {"conv.weight": (4, 3, 2, 2), "fc.weight": (5, 4), "c_proj.weight": (5, 2)}
    shapes |= {"fc.bias": (5,), "token": (1, 4)}
    params = {name: normal(0, *shape) for name, shape in shapes.items()}
    expected = jq.convert(jq.quantized(model, "w8"), params, normal(1, 1, 3, 2, 2))
    assert_identical(convert(params, "w8", input_first=iter(["c_*"])), expected)


def test_flax_names_may_be_joined_by_dots(convert):
    tensors = {"embed.embedding": normal(0, 5, 4), "fc.kernel": normal(0, 5, 2)}
    stored = convert(tensors, jq.Recipe(jq.Spec("int8"), rules=[("fc.*", jq.Spec("int4"))]))
    assert stored["fc.kernel"].spec.bits == 4
    assert [q.layout.matrices_shape for q in stored.values()] == [(1, 4, 5), (1, 5, 2)]


@pytest.mark.parametrize("weight", ["fc.weight", "fc/kernel", "encoder"])
def test_a_file_gives_what_a_tree_of_the_same_names_gives(convert, weight):
    tensors = dict.fromkeys([weight, "A_log", "mix", "experts.up"], normal(0, 5, 4))
    tensors = dict(sorted(tensors.items()))
    recipe = jq.Recipe(jq.Spec("int8"), rules=[("mix", jq.Spec("int8"))])
    with pytest.warns(UserWarning, match="A_log") as said:
        stored = convert(tensors, recipe)
        assert_identical(stored, jq.quantize_tree(tensors, recipe))
    assert [path for path, x in stored.items() if not isinstance(x, jq.QArray)] == ["A_log"]
    assert [(str(w.message), w.filename) for w in said] == [(str(said[0].message), __file__)] * 2


def test_leaves_that_spell_one_path_keep_their_own_values(convert):
    tree = {"a": {"kernel": normal(0, 5, 4)}, "a/kernel": normal(1, 5, 4)}
    assert_identical(convert(tree, "w8", jq.save), jq.quantize_tree(tree, "w8"))


def test_stored_weights_count_among_the_names_and_stay_as_they_are(tmp_path):
    tree = {"a": {"kernel": jq.quantize(normal(0, 5, 4), jq.Spec("int4"))}, "mix": normal(1, 5, 4)}
    jq.save(tmp_path / "half", tree | {"w": tree["mix"]})
    with pytest.warns(UserWarning, match="mix: an unknown name"):
        jq.quantize_file(tmp_path / "half", tmp_path / "stored", "w8")
    expected = tree | jq.quantize_tree({"w": tree["mix"]}, "w8")
    assert_identical(jq.load(tmp_path / "stored"), expected)


def test_float_weights_are_never_held_together(tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "CHUNK", 2**16)
    w = np.asarray(normal(0, 512, 512))
    save_file({f"{i}.weight": w for i in range(12)}, tmp_path / "float")
    arguments = tmp_path / "float", tmp_path / "stored", "w8"
    jq.quantize_file(*arguments)  # Compiles.
    tracemalloc.start()
    jq.quantize_file(*arguments)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "stored").stat().st_size + 3 * w.nbytes


def test_bad_requests_write_nothing(convert, tmp_path):
    w = np.ones((5, 4), np.float32)
    with pytest.raises(ValueError, match=r"float: the weight 'fc\.weight' holds NaN"):
        convert({"fc.weight": w * np.nan}, "w8")
    with pytest.raises(ValueError, match="no float weight"):
        convert({"fc.bias": w[0]}, "w8")
    with pytest.raises(ValueError, match=r"'fx\.\*' matches no weight"):
        convert({"fc.weight": w}, "w8", input_first=["fx.*"])
    with pytest.raises(ValueError, match="input_first is for PyTorch's names"):
        convert({"fc.kernel": w}, "w8", input_first="fc.*")
    with pytest.raises(ValueError, match="part of the source"):
        jq.quantize_file(tmp_path / "float", tmp_path / "float", "w8")
    with pytest.raises(ValueError, match="a folder that exists"):
        jq.quantize_file(tmp_path / "float", tmp_path / "missing" / "stored", "w8")
    assert [path.name for path in tmp_path.iterdir()] == ["float"]
