"""The call's arguments, the dynamic batch, and what happens when it fails."""

import collections
import importlib
import types

import jax
import jax.numpy as jnp
import onnx
import pytest
from jax import lax

import jaxquant as jq
from tests.helpers import assert_close, normal

W, X = jq.quantize(normal(0, 64, 32), jq.Spec("int8")), normal(1, 4, 64)


def test_arrays_become_inputs_and_other_arguments_stay_fixed(export):
    def model(w, pair, *, gain, mode):
        return {"b": pair[0] @ w * gain, "a": pair[1] + len(mode), "c": mode}

    apply, gain = jq.quantized(model, "w8a8"), jnp.float32(2)
    exported = export(apply, W, (X, X[0]), gain=gain, mode="abc")
    expected = apply(W, (-X, X[1]), gain=gain + 1, mode="abc")
    assert_close(exported(-X, X[1], gain + 1), [expected["a"], expected["b"]])


def test_the_batch_size_may_be_counted_scanned_over_and_indexed_by(export):
    def model(_, x, gain):
        rows = lax.map(lambda row: row * x.mean(0), x)
        return [
            x[jnp.arange(x.shape[0]), x.argmax(1)] * gain,
            rows.T,
            jnp.concatenate([x, x]),
            x @ x.T,
        ]

    gain = jnp.float32(3)
    exported = export(model, None, X[:2], gain, dynamic_batch=True)
    for x in (X[:1], X):
        assert_close(exported(x, gain), jax.jit(model)(None, x, gain))
    assert [y.shape for y in exported.session.get_inputs()] == [["batch", 64], []]


def any_sizes(example, shapes):
    return jax.export.symbolic_args_specs(example, shapes)


def test_any_axis_may_be_symbolic(export):
    def model(_, x, y):
        rows, length = x.shape
        total = lax.scan(lambda total, row: (total + row / length, None), x[0], x)[0]
        return [
            total,
            x / jnp.sqrt(length),
            x[: rows // 2, 1:].sum(0),
            jnp.tril(x[:, :, None] * x[:, None]),
            jnp.pad(x, ((0, length), (1, 0))).reshape(-1),
            lax.dynamic_slice_in_dim(y, x.argmax(), 1) + y.reshape(-1, 2).cumsum(0).sum(),
            jnp.sort(x, 1).at[:, -1].set(2.0),
            x[:, ::-1] @ x.T + jnp.arange(rows),
        ]

    exported = export(model, None, *any_sizes((X, X[0]), ("rows, length", "2*pairs + 4")))
    for x, y in ((X[:2, :3], X[0, :6]), (X, X[1])):
        assert_close(exported(x, y), jax.jit(model)(None, x, y))
    assert [x.shape for x in exported.session.get_inputs()] == [["rows", "length"], ["2*pairs + 4"]]


def test_a_size_that_cannot_be_known_is_explained(export):
    with pytest.raises(TypeError, match=r"Write x.shape\[0\]"):
        export(lambda _, x: x.reshape(len(x), -1), None, X, dynamic_batch=True)
    with pytest.raises(ValueError, match="size 'a' cannot be read"):
        export(lambda _, x: x / (x.shape[0] + 1), None, any_sizes(X, "a*b, 64"))


def test_arrays_in_dicts_are_named_by_their_keys(export):
    def model(_, batch, x, *, cache):
        return {"t1": batch["mask"] - batch["ids"], "cache": [x + cache[0]], "a": {"b": -x}}, x

    session = export(model, None, {"mask": X, "ids": X}, X, cache=[X]).session
    assert [x.name for x in session.get_inputs()] == ["ids", "mask", "input_2", "cache.0"]
    names = [y.name for y in session.get_outputs()]
    assert names == ["a.b", "output.0.cache.0", "t1", "output_3"]
    x = jax.device_get(X)
    feed = {"mask": 3 * x, "ids": x, "input_2": x, "cache.0": -x}
    assert_close(session.run(["t1", "output.0.cache.0"], feed), [2 * x, 0 * x])
    with pytest.raises(ValueError, match=r"named 'input.0.a.b'"):
        export(lambda _, batch: batch["a.b"], None, {"a.b": X, "a": {"b": X}})


def test_bad_arguments_are_named(export):
    with pytest.raises(ValueError, match=r"first axes.*\(4, 64\), \(64,\)"):
        export(lambda _, x, y: x + y, None, X, X[0], dynamic_batch=True)
    with pytest.raises(TypeError, match="must be in params"):
        export(lambda x, w: x @ jq.dequantize(w), X, W)
    with pytest.raises(TypeError, match="dtype key"):
        export(lambda _, key: jax.random.normal(key), None, jax.random.key(0))
    apply = jq.quantized(lambda p, x: x @ p["w"], "w8a8-static")
    with pytest.raises(ValueError, match="got no ranges"):
        export(apply, {"w": W}, X)
    with pytest.raises(NotImplementedError, match="range that has never seen a value"):
        export(apply, {"w": W}, X, ranges={"w:matmul": jq.Range.empty()})


def test_a_tokenizers_mapping_gives_inputs_and_hidden_arrays_are_refused(tmp_path):
    path = tmp_path / "model.onnx"
    jq.export_onnx(path, lambda _, batch: batch["x"] + 1, None, collections.UserDict(x=X))
    assert len(onnx.load(path).graph.input) == 1
    with pytest.raises(TypeError, match="SimpleNamespace would become constants"):
        jq.export_onnx(path, lambda _, batch: batch.x + 1, None, types.SimpleNamespace(x=X))


def test_an_unsupported_primitive_is_named_and_the_old_file_is_kept(tmp_path):
    path = tmp_path / "model.onnx"
    jq.export_onnx(path, lambda _, x: (lax.lgamma(x), x)[1], None, X)  # Unused, it is no error.
    before = path.read_bytes()
    with pytest.raises(NotImplementedError, match="'lgamma'"):
        jq.export_onnx(path, lambda _, x: lax.map(lax.lgamma, x), None, X)
    with pytest.raises(NotImplementedError, match=r"'reduce_and' .* with integers"):
        jq.export_onnx(path, lambda _, x: lax.reduce_and(x.astype(int), [0]), None, X)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_a_write_that_fails_half_way_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(model, path, format):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    monkeypatch.setattr("onnx.save_model", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        jq.export_onnx(path, lambda _, x: -x, None, X)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_a_large_model_keeps_its_weights_in_a_second_file(export, tmp_path, monkeypatch):
    monkeypatch.setattr(
        importlib.import_module("jaxquant.export.onnx.export"), "MOST_INLINE_BYTES", 2000
    )
    monkeypatch.chdir(tmp_path)
    apply = jq.quantized(lambda w, x: [x @ w], "w8a8")
    for _ in range(2):  # The second replaces the first.
        assert_close(export(apply, W, X)(X), apply(W, X))
        assert (tmp_path / "model.onnx.data").stat().st_size == W.size
