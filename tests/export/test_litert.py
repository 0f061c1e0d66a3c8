"""Files for LiteRT, run in its interpreter."""

import collections
import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from jax import lax

import jaxquant as jq
from jaxquant import Recipe, Spec
from tests.export.models import quantized
from tests.helpers import assert_close, normal, relative_error

W, X = normal(0, 80, 48), normal(1, 4, 80)


class Exported:
    def __init__(self, path):
        self.size, self.interpreter = path.stat().st_size, Interpreter(str(path))
        self.interpreter.allocate_tensors()
        self.run = self.interpreter.get_signature_runner()
        self.tensors = self.interpreter.get_tensor_details()
        self.operators = self.interpreter._get_ops_details()

    def __call__(self, x):
        return self.run(input_0=np.asarray(x))["output_0"]

    def kernels(self):
        """How often each operator occurs, with the dtypes of its first two operands."""
        dtypes = {tensor["index"]: np.dtype(tensor["dtype"]).name for tensor in self.tensors}
        return collections.Counter(
            " ".join([each["op_name"], *(dtypes[i] for i in each["inputs"][:2])])
            for each in self.operators
        )

    def is_wholly_delegated(self):
        """Whether XNNPACK takes the model's input and gives its output, in one piece."""
        parts = [each for each in self.operators if each["op_name"] == "DELEGATE"]
        ends = self.interpreter.get_input_details(), self.interpreter.get_output_details()
        (x,), (y,) = ([end["index"] for end in side] for side in ends)
        return len(parts) == 1 and x in parts[0]["inputs"] and y in parts[0]["outputs"]


@pytest.fixture
def export(tmp_path):
    def run(*args, **options):
        jq.export_litert(tmp_path / "model.tflite", *args, **options)
        return Exported(tmp_path / "model.tflite")

    return run


def matmul(params, x):
    return x @ params["w"]


@pytest.mark.slow_except("pooled-w8a8-full-*", "cnn-w8-*", "stack-*")
@pytest.mark.parametrize(
    ("name", "recipe", "kernels"),
    [
        ("cnn", "w8a8-full", {"CONV_2D int8 int8": 2, "ADD int8 int8": 1}),
        ("cnn", "w8a8-static", {"DEPTHWISE_CONV_2D int8 int8": 1}),
        ("cnn", "w8", {"CONV_2D float32 float32": 2}),
        ("cnn", "litert-w8a8", {"CONV_2D float32 int8": 2}),
        ("pooled", "w8a8-full", {"MAX_POOL_2D int8": 1}),
        ("pooled", "w8", {"MAX_POOL_2D float32": 1}),
        ("llama", "litert-w8a8", {"FULLY_CONNECTED float32 int8": 8}),
        ("llama", "litert-w4a8", {"FULLY_CONNECTED float32 int8": 8}),
        ("stack", "w8a8-static", {"FULLY_CONNECTED float32 float32": 8}),
    ],
)
def test_a_model_agrees_is_small_and_runs_on_quantized_kernels(export, name, recipe, kernels):
    apply, q, ranges, x, exact = quantized(name, recipe)
    exported = export(lambda *a, **k: jax.tree.leaves(apply(*a, **k))[0], q, x, ranges=ranges)
    ours = jax.tree.leaves(apply(q, x, ranges=ranges))[0]
    # A value on the border of two codes may go either way.
    # An integer convolution also rounds its result before it adds a residual.
    share = 1 if "ADD int8 int8" in kernels else 0.5
    assert relative_error(exported(x), ours) < share * relative_error(ours, exact)
    assert exported.size < 1.3 * sum(x.nbytes for x in jax.tree.leaves(q))
    assert {name: exported.kernels()[name] for name in kernels} == kernels
    assert exported.is_wholly_delegated() or name in ("llama", "stack") or recipe == "litert-w8a8"


@pytest.mark.slow_except("w8-1")
@pytest.mark.parametrize("size", [1, 1e-7, 1e7])
@pytest.mark.parametrize("recipe", ["w8", "litert-w4a8"])
def test_a_table_holds_our_very_values(export, recipe, size):
    table = (size * W.T).at[3].set(0)
    apply, ids = jq.quantized(lambda table, ids: table[ids], recipe), jnp.arange(48)
    q = jq.convert(apply, table, ids)
    np.testing.assert_array_equal(export(apply, q, ids)(ids), jq.dequantize(q))


def test_weights_in_groups_warn_that_their_inputs_are_rounded(export):
    apply = jq.quantized(matmul, Recipe(Spec("int4", group_size=32)))
    with pytest.warns(UserWarning, match="rounds the inputs.*'litert-w4a8'"):
        exported = export(apply, jq.convert(apply, {"w": W}, X), X)
    rounding = jq.quantized(matmul, "litert-w4a8")
    assert_close(exported(X), rounding({"w": W}, X))


def test_a_basis_and_an_adapter_become_float_operators(export):
    apply = jq.quantized(matmul, Recipe(Spec("int8", rotate=True)))
    q = jq.convert(apply, {"w": W}, X)["w"]
    adapter = jq.lora.Adapter(normal(2, 1, 80, 4), normal(3, 1, 4, 48))
    params = {"w": dataclasses.replace(q, adapter=adapter)}
    assert_close(export(apply, params, X)(X), apply(params, X))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["litert-w4a8", "w8a8-static"])
def test_tuned_weights_fit(export, recipe):
    apply = jq.quantized(matmul, recipe)
    ranges = jq.calibrate(apply, {"w": W}, [X]) if apply.recipe.static else None
    tuned = jq.tune(apply, {"w": W}, [normal(4, 200, 80)])
    ours = apply(tuned, X, ranges=ranges)
    error = relative_error(export(apply, tuned, X, ranges=ranges)(X), ours)
    assert error < relative_error(ours, X @ W) / 10


def test_a_mask_stays_a_mask(export):
    def model(params, x):
        return x @ params["w"] + jnp.where(jnp.arange(48) < 40, 0, -1e9)

    apply = jq.quantized(model, "w8a8-full")
    ranges = jq.calibrate(apply, {"w": W}, [X])
    y, ours = export(apply, {"w": W}, X, ranges=ranges)(X), apply({"w": W}, X, ranges=ranges)
    assert_close([y[:, :40], y[:, 40:]], [ours[:, :40], ours[:, 40:]])


@pytest.mark.slow
def test_a_trained_wrapper_with_narrow_lopsided_formats(export):
    spec = Spec("int3", symmetric=False, learn="step")
    model = jq.linen.quantized(
        nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(8)]), Recipe(spec, spec, static=True)
    )
    stored = jq.linen.convert(model, model.init(jax.random.key(0), X), X)
    exported = export(model.apply, stored, X)
    assert_close(exported(3 * X), model.apply(stored, 3 * X))
    assert exported.kernels()["FULLY_CONNECTED int8 int8"] == 1


def test_inputs_and_outputs_in_dicts_take_their_keys(export):
    apply = jq.quantized(lambda p, b: {"z": b["x"] @ p["w"] - b["a\n'"], "a": b["x"]}, "w8")
    batch = jax.device_get({"x": X, "a\n'": X[:, :48]})
    assert_close(export(apply, {"w": W}, batch).run(**batch), apply({"w": W}, batch))


@pytest.mark.slow_except("w4-*", "fp8-*")
@pytest.mark.parametrize(
    ("recipe", "cause", "advice"),
    [
        ("w4", "negative scales", "litert-w4a8"),
        ("nf4", "not integers", "litert-w4a8"),
        ("fp8", "not integers", "litert-w8a8"),
        ("w8a8", "dynamic int8", "litert-w8a8"),
        (Recipe(Spec("int8", symmetric=False)), "beyond symmetric int8", "litert-w8a8"),
        (Recipe(Spec("int4", group_size=16)), "multiples of 32", "litert-w4a8"),
    ],
)
def test_a_refusal_names_the_weight_and_a_recipe_and_keeps_the_file(
    tmp_path, recipe, cause, advice
):
    (path := tmp_path / "model.tflite").write_bytes(b"old")
    apply = jq.quantized(lambda p, x: x * p["gain"] @ p["head"]["w"], recipe)
    q = jq.convert(apply, {"gain": X[0], "head": {"w": W}}, X)
    with pytest.raises(ValueError, match=f"'head/w'.*{cause}.*'{advice}'"):
        jq.export_litert(path, apply, q, X)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_what_litert_cannot_run_is_named(export):
    def in_loop(params, x):
        return lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ params["w"] @ W.T, x)

    with pytest.raises(NotImplementedError, match="inside 'while'"):
        export(jq.quantized(in_loop, "w8"), jq.quantize_tree({"w": W}, "w8"), X)
    experts = jq.quantized(lambda p, x: lax.ragged_dot(x, p["w"], jnp.array([1, 3])), "w8")
    with pytest.raises(NotImplementedError, match="'w' is chosen while running"):
        export(experts, jq.convert(experts, {"w": jnp.stack([W, W])}, X), X)
    with pytest.raises(NotImplementedError, match="gives bfloat16"):
        export(lambda _, x: x.astype(jnp.bfloat16), None, X)
    with pytest.raises(NotImplementedError, match="cannot run"):
        export(lambda _, x: jnp.linalg.cholesky(x @ x.T), None, X)
    with pytest.raises(ValueError, match="fixed shapes, but 'input_0'"):
        export(lambda _, x: x, None, jax.export.symbolic_args_specs(X, "batch, _"))
