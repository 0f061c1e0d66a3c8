import gguf
import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.kernels.cpu.panel import IntegerProduct
from tests.helpers import normal, relative_error
from tests.io.gguf_files import read_values, write

FORMATS = {
    "Q4_0": "int4 g32",
    "Q4_1": "int4 g32 asym",
    "Q5_0": "int5 g32",
    "Q5_1": "int5 g32 asym",
    "Q8_0": "int8 g32",
    "IQ4_NL": "iq4_nl g32",
    "Q4_K": "q4_k g32 asym",
    "Q5_K": "q5_k g32 asym",
    "Q6_K": "int6 g16",
    "IQ4_XS": "iq4_nl g32",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.slow_except("shape0")
@pytest.mark.parametrize("shape", [(20, 512), (2, 3, 256)])
def test_tensors_are_what_the_package_dequantizes(path, shape):
    expected = write(path, FORMATS, shape)
    loaded = jq.load_pretrained(path)
    assert {kind: str(getattr(x, "spec", x.dtype)) for kind, x in loaded.items()} == FORMATS
    for kind, values in jax.jit(jq.dequantize_tree)(loaded).items():
        # A minimum becomes a float32 zero point.
        tolerance = 1e-6 if "asym" in FORMATS[kind] else 0
        np.testing.assert_allclose(np.float32(values), expected[kind], 0, tolerance, err_msg=kind)


@pytest.mark.slow
def test_they_run_on_the_kernels_at_little_more_than_their_size(path):
    expected, x = write(path, list(FORMATS)[:-3], (32, 512)), normal(1, 2, 512)
    apply = jq.quantized(lambda tree, x: {kind: x @ w.T for kind, w in tree.items()}, "w4")
    loaded = jq.load_pretrained(path)
    for kind, y in jax.jit(apply)(loaded, x).items():
        assert relative_error(y, x @ expected[kind].T) < 1e-3
    for tensor in gguf.GGUFReader(path).tensors:
        q = loaded[tensor.name]
        assert IntegerProduct.choose(q.matrices(), None, precise=False, static=False)
        assert q.nbytes <= 1.5 * tensor.n_bytes


def test_every_type_is_written_back_with_its_values(path, tmp_path):
    expected = write(path, [*FORMATS, "Q2_K"], (20, 512))
    weights = jq.load_pretrained(path, others_as_float=True)
    del weights["Q2_K"]
    jq.save_pretrained(tmp_path / "copy.gguf", weights, like=path)
    for name, (kind, values) in read_values(tmp_path / "copy.gguf").items():
        assert kind == name
        np.testing.assert_array_equal(values, expected.pop(name), name)
    assert not expected


def test_another_type_is_named_or_dequantized_on_request(path):
    expected = write(path, ["Q2_K"], (2, 256))
    with pytest.raises(ValueError, match=r"model\.gguf: .*GGUF's Q2_K is not supported"):
        jq.load_pretrained(path)
    loaded = jq.load_pretrained(path, others_as_float=True)
    np.testing.assert_array_equal(loaded["Q2_K"], expected["Q2_K"])


def word(number):
    return number.to_bytes(8, "little")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "truncated"),
        (lambda data: data[:30], "truncated"),
        (lambda data: b"<html>" + data, "magic"),
        (lambda data: data[:4] + b"\x09" + data[5:], "version 9"),
        (lambda data: data.replace(word(3) + b"\x0b", word(2**60) + b"\x0b"), "claims more"),
        (lambda data: data.replace(word(64) + word(20), word(64) + word(2**40)), "claims more"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(path, damage, message):
    write(path, ["Q4_0"])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"model.gguf: .*{message}"):
        jq.load_pretrained(path)
