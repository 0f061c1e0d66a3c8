import gguf
import jax
import numpy as np
import pytest

import jaxquant as jq
from tests.helpers import normal, relative_error

Kind = gguf.GGMLQuantizationType


def write(path, kinds, shape=(20, 64)):
    """Returns each tensor as the `gguf` package dequantizes it."""
    w, expected = np.array(normal(0, *shape)), {}
    # Blocks that are zero, constant, too flat for a float16 scale, and far from zero.
    w[..., 0, :32], w[..., 0, 32:] = 0, 0.5
    w[..., 1, :32], w[..., 1, 32:] = 1e-3 + 1e-8 * w[..., 1, :32], 3 + 0.1 * w[..., 1, 32:]
    writer = gguf.GGUFWriter(path, "test")
    writer.add_array("list", [11, 22, 33])
    for kind in kinds:
        data = gguf.quantize(w, Kind[kind])
        writer.add_tensor(kind, data, raw_dtype=Kind[kind])
        expected[kind] = gguf.dequantize(data, Kind[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return expected


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("shape", [(20, 64), (2, 3, 64)])
def test_tensors_are_what_the_package_dequantizes(path, shape):
    expected = write(path, ["Q4_0", "Q4_1", "Q8_0", "F32", "F16", "BF16"], shape)
    loaded = jq.load_pretrained(path)
    formats = [str(getattr(x, "spec", x.dtype)) for x in loaded.values()]
    assert formats == ["int4 g32", "int4 g32 asym", "int8 g32", "float32", "float16", "bfloat16"]
    for kind, values in jax.jit(jq.dequantize_tree)(loaded).items():
        # Q4_1's minimum becomes a float32 zero point.
        tolerance = 1e-6 if kind == "Q4_1" else 0
        np.testing.assert_allclose(np.float32(values), expected[kind], 0, tolerance)


def test_they_run_on_the_kernels(path):
    expected, x = write(path, ["Q4_0", "Q4_1", "Q8_0"]), normal(1, 2, 64)
    apply = jq.quantized(lambda tree, x: {kind: x @ w.T for kind, w in tree.items()}, "w4")
    for kind, y in apply(jq.load_pretrained(path), x).items():
        assert relative_error(y, x @ expected[kind].T) < 1e-3


def test_another_type_is_named_or_dequantized_on_request(path):
    expected = write(path, ["Q5_0"])
    with pytest.raises(ValueError, match=r"model\.gguf: .*GGUF's Q5_0 is not supported"):
        jq.load_pretrained(path)
    loaded = jq.load_pretrained(path, others_as_float=True)
    np.testing.assert_array_equal(loaded["Q5_0"], expected["Q5_0"])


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
