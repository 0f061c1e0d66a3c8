import dataclasses

import gguf
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxquant as jq
from jaxquant.arrays.basis import Basis
from tests.helpers import normal, relative_error
from tests.io.gguf_files import read_values, write_floats

# Small enough for subnormal float16 scales.
FLOATS = {
    "a.weight": normal(0, 32, 512) * jnp.logspace(-5, -1, 32)[:, None],
    "a.bias": normal(1, 32),
    "b.weight": normal(2, 5, 32),
}


@pytest.fixture
def like(tmp_path):
    return write_floats(tmp_path / "float.gguf", FLOATS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def check_file(path, like, weights):
    """The package reads our values, and we read our codes. Returns the matrices' types."""
    jq.save_pretrained(path, weights, like=like)
    written, loaded = read_values(path), jq.load_pretrained(path)
    for name, w in weights.items():
        values = np.asarray(jq.dequantize_tree(w))
        # A zero point that is no integer is a float32 quotient.
        inexact = getattr(w, "zero_point", None) is not None
        unit = abs(values).max(-1, keepdims=True) if inexact else 1
        assert_allclose(written[name][1] / unit, values / unit, 0, 5e-7 * inexact, err_msg=name)
        if isinstance(w, jq.QArray):
            assert_array_equal(loaded[name].matrices().unpack()[0], w.matrices().unpack()[0])
    return [kind for kind, values in written.values() if values.ndim > 1]


@pytest.mark.slow_except("q4_0-*")
@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("q4_0", ["Q4_0", "Q4_0"]),
        ("q8_0", ["Q8_0", "Q8_0"]),
        ("q4_k", ["Q4_K", "Q5_0"]),
        ("q5_k", ["Q5_K", "Q8_0"]),
        ("iq4_nl", ["IQ4_NL", "IQ4_NL"]),
    ],
)
def test_the_file_has_our_codes_and_scales(path, like, name, kinds):
    weights = jq.quantize_tree(jq.load_pretrained(like), jq.Recipe(jq.Spec(name)))
    assert check_file(path, like, weights) == kinds


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["q4_0", "q4_k"])
def test_a_tuned_model_is_written_whole(path, like, preset):
    def model(p, x):
        return jnp.tanh(x @ p["a.weight"].T + p["a.bias"]) @ p["b.weight"].T

    batches = normal(3, 2, 600, 16) @ normal(4, 16, 512) * 0.1 + 0.1
    apply, x = jq.quantized(model, preset), batches[0]
    plain, tuned = jq.convert(apply, FLOATS, x), jq.tune(apply, FLOATS, batches)
    errors = [relative_error(apply(p, x), model(FLOATS, x)) for p in (plain, tuned)]
    assert errors[1] < errors[0] / 2
    assert check_file(path, like, tuned)[0] == preset.upper()


def test_longer_groups_are_written_if_float16_holds_their_scales(path, like):
    w = jq.quantize(normal(0, 32, 512), jq.Spec("int4", group_size=128), 1)
    assert check_file(path, like, {"a.weight": w})[0] == "Q4_0"


def test_like_gives_the_metadata_and_the_other_tensors(path, like):
    w = jq.quantize(FLOATS["a.weight"], jq.Spec("q8_0"), 1)
    jq.save_pretrained(path, {"a.weight": w, "a.bias": np.ones(32, "f2")}, like=like)
    old, new = (gguf.GGUFReader(file).fields for file in (like, path))
    assert new.pop("general.file_type").contents() == gguf.LlamaFileType.MOSTLY_Q8_0
    assert new.pop("general.quantization_version").contents() == gguf.GGML_QUANT_VERSION
    for key in old.keys() - {"general.file_type", "GGUF.kv_count"}:
        assert list(map(bytes, new[key].parts)) == list(map(bytes, old[key].parts))
    written = read_values(path)
    assert [kind for kind, _ in written.values()] == ["Q8_0", "F32", "F32"]
    assert_array_equal(written["b.weight"][1], FLOATS["b.weight"])
    assert_array_equal(written["a.bias"][1], 1)


def test_floats_keep_their_dtype_if_that_of_like_would_round_them(path, tmp_path):
    like = write_floats(tmp_path / "half.gguf", dict.fromkeys("ab", np.ones((2, 2), "f2")))
    weights = {"a": jnp.full((2, 2), 0.1), "b": jnp.full((2, 2), 0.5)}
    assert check_file(path, like, weights) == ["F32", "F16"]


@pytest.mark.parametrize(
    ("architecture", "order"), [("llama", [0, 2, 1, 3, 4, 6, 5, 7]), ("qwen2", range(8))]
)
def test_hugging_face_names(path, tmp_path, architecture, order):
    shapes = {"token_embd.weight": (3, 32), "blk.0.attn_k.weight": (8, 32), "blk.0.attn_k.bias": 8}
    zeros = {name: np.zeros(shape, "f4") for name, shape in shapes.items()}
    like, layer = write_floats(tmp_path / "float.gguf", zeros, architecture), "model.layers.0"
    key, bias = jq.quantize(normal(0, 8, 32), jq.Spec("q4_0"), 1), np.arange(8, dtype="f4")
    weights = {f"{layer}.self_attn.k_proj.weight": key, f"{layer}.self_attn.k_proj.bias": bias}
    weights |= dict.fromkeys(("lm_head.weight", "model.embed_tokens.weight"), normal(1, 3, 32))
    jq.save_pretrained(path, weights, like=like)
    written = read_values(path)
    assert_array_equal(written["blk.0.attn_k.bias"][1], order)
    assert_array_equal(written["blk.0.attn_k.weight"][1], jq.dequantize(key)[np.array(order)])
    assert_array_equal(written["token_embd.weight"][1], normal(1, 3, 32))
    with pytest.raises(ValueError, match="ties the output head"):
        jq.save_pretrained(path, weights | {"lm_head.weight": normal(2, 3, 32)}, like=like)
    with pytest.raises(ValueError, match=r"no tensor for 'blk\.0\.attn_k\.bais'. The nearest"):
        jq.save_pretrained(path, {"blk.0.attn_k.bais": bias}, like=like)


def stored(name, axis=1, **options):
    return jq.quantize(FLOATS["a.weight"], jq.Spec(name, **options), axis)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (lambda: stored("int8"), "scales that Q8_0 would round.*'q8_0'"),
        (lambda: stored("int4", group_size=32, symmetric=False), "Q4_1 or Q4_K would round"),
        (lambda: stored("nf4", group_size=32), "no type for nf4 g32.*'q4_0'"),
        (lambda: dataclasses.replace(stored("q4_0"), basis=Basis(block=32)), "basis.*'q4_0'"),
        (lambda: stored("q4_0", 0), "do not run along its last axis"),
        (lambda: FLOATS["a.weight"].T, r"\(512, 32\), but like= has.*transpose"),
        (lambda: np.ones((32, 512), "i4"), "int32, but like= has F32"),
    ],
)
def test_a_refusal_names_the_weight_and_harms_nothing(path, like, weight, message):
    path.write_text("old")
    with pytest.raises(ValueError, match=rf"model\.gguf: .*'a\.weight'.*{message}"):
        jq.save_pretrained(path, {"a.weight": weight()}, like=like)
    assert path.read_text() == "old"
    assert set(path.parent.iterdir()) == {path, like}


def test_other_mistakes(path, like, tmp_path):
    odd = write_floats(tmp_path / "odd.gguf", {"w": np.ones((2, 48), "f4")})
    q = jq.quantize(np.ones((2, 48), "f4"), jq.Spec("q4_0"), 1)
    for target, weights, template, message in [
        (path, {"w": q}, odd, "48 inputs, and GGUF needs a multiple of 32"),
        (path, {"w": q}, like, "no tensor 'w'. For the architecture 'test'"),
        (like, {}, like, "it is the checkpoint that like= names"),
        (path, {}, tmp_path, "convert_hf_to_gguf"),
        (tmp_path / "model.guf", {}, like, r"must end in \.gguf"),
    ]:
        with pytest.raises(ValueError, match=message):
            jq.save_pretrained(target, weights, like=template)
    with pytest.raises(TypeError, match=r"flat dict.*a dict at 'params'"):
        jq.save_pretrained(path, {"params": FLOATS}, like=like)
