"""Every format, and every way that a stored weight reaches a product."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

import jaxquant as jq
from jaxquant import Recipe, Spec
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.qarray import Adapter
from tests.helpers import assert_close, normal

TABLE, IDS, X = normal(0, 500, 300), jnp.array([[3, 499], [0, -2]]), normal(1, 3, 300)
INT4 = Spec("int4", group_size=32, search=True)


def tied(table, ids, x):
    return [table[ids], x @ table.T, jnp.sin(x) @ table.T]


@pytest.mark.slow_except("int8-*", "nf4*")
@pytest.mark.parametrize(
    ("spec", "kernel"),
    [
        (INT4, "MatMulNBits"),
        (Spec("int8"), "MatMulNBits"),
        (Spec("int4", group_size=64, symmetric=False), "MatMulNBits"),
        (Spec("int3", per_tensor=True, symmetric=False), "MatMulNBits"),
        *((Spec(name), "MatMul") for name in ("int16", "nf4", "nvfp4", "mxfp8")),
    ],
    ids=str,
)
def test_a_tied_table_is_stored_once_at_its_own_width(export, spec, kernel):
    q = jq.quantize(TABLE, spec, contract_axes=1)
    model = export(jq.quantized(tied, Recipe(spec)), q, IDS, X)
    assert_close(model(IDS, X), tied(jq.dequantize(q), IDS, X))
    assert model.path.stat().st_size < 1.15 * q.nbytes
    assert model.kernels[kernel] == 2


def test_the_file_is_standard_and_holds_int4(export):
    model = export(jq.quantized(tied, "w4a8"), jq.quantize(TABLE, INT4, 1), IDS, X)
    saved = onnx.load(model.path)
    assert [(opset.domain, opset.version) for opset in saved.opset_import] == [("", 21)]
    assert [x.dims for x in saved.graph.initializer if x.data_type == x.INT4] == [[300, 500]]


def test_a_checkpoints_float16_scales_and_float_zero_points(export):
    q = jq.quantize(TABLE, Spec("int4", group_size=32, symmetric=False), 1)
    q = dataclasses.replace(q, scale=q.scale.astype("f2"), zero_point=q.zero_point + 0.3)
    model = export(jq.quantized(tied, "w4"), q, IDS, X)
    assert_close(model(IDS, X), tied(jq.dequantize(q), IDS, X))


@pytest.mark.slow_except("w8a8")
@pytest.mark.parametrize(
    "recipe",
    ["w8a8", "w8a8-static", "fp8", Recipe(Spec("int4"), Spec("int6"), static=True)],
    ids=["w8a8", "static", "fp8", "w4a6"],
)
def test_activations_round_as_ours_and_large_codes_do_not_saturate(export, recipe):
    """Signed weight bytes would overflow a 16-bit sum of two products here."""
    w, x = 1 + normal(2, 64, 32) / 20, 1 + normal(3, 5, 64) / 20
    apply = jq.quantized(lambda w, x: [x @ w, (w.T @ x.T)], recipe)
    ranges = (
        {name: jq.Range(0.0, 1.1, 1.0) for name in jq.calibrate(apply, w, [x])}
        if apply.recipe.static
        else None
    )
    q = jq.convert(apply, w, x)
    assert_close(export(apply, q, x, ranges=ranges)(x), apply(q, x, ranges=ranges))


def stacked(w, ids, x):
    x, ys = lax.scan(lambda x, layer: (jnp.tanh(x @ layer.T[:, :64]), x), x, w, reverse=True)
    return [ys, w[0][ids], jnp.einsum("bk,snk->sbn", x, w), x[:, 5:50] @ w[1, 17:, 5:50].T]


@pytest.mark.slow
def test_a_stack_with_a_basis_and_an_adapter(export):
    w, x, ids = normal(4, 2, 80, 64) / 8, normal(5, 3, 64), jnp.array([79, 2])
    order = jnp.array([np.random.default_rng(i).permutation(64) for i in (0, 1)])
    q = dataclasses.replace(
        jq.quantize(w, INT4, 2, stack_axes=0),
        basis=Basis(jnp.exp(normal(6, 2, 1, 64) / 2), order[:, None], 32),
        adapter=Adapter(normal(7, 2, 1, 64, 4) / 8, normal(8, 2, 1, 4, 80) / 8),
    )
    model = export(jq.quantized(stacked, "w4"), q, ids, x)
    assert_close(model(ids, x), jax.jit(stacked)(jq.dequantize(q), ids, x))
    assert model.kernels["MatMulNBits"] == 5 and not model.kernels["Loop"]


def test_a_weight_that_the_input_picks_or_that_reaches_no_product(export):
    def experts(w, which, x):
        return [x @ w[which], jnp.sin(w).sum(0)]

    q, x = jq.quantize(normal(9, 3, 64, 32), INT4, 1, stack_axes=0), normal(5, 3, 64)
    model = export(jq.quantized(experts, "w4"), q, jnp.array(0), x)
    assert_close(model(np.int32(2), x), experts(jq.dequantize(q), 2, x))


@pytest.mark.slow
def test_float_weights_are_stored_as_convert_stores_them(export):
    apply = jq.quantized(lambda w, x: [x @ w.T], "w4a8")
    model = export(apply, TABLE, X)
    assert_close(model(X), apply(jq.convert(apply, TABLE, X), X))
    assert model.path.stat().st_size < TABLE.nbytes / 6


def test_a_bfloat16_model_runs_in_float32(export):
    def model(p, x):
        return [jax.nn.gelu(x @ p["w"].T) * p["gain"]]

    p = {"w": jq.quantize(TABLE.astype("bfloat16"), Spec("int8"), 1), "gain": normal(2, 500)}
    p["gain"], x = p["gain"].astype("bfloat16"), X.astype("bfloat16")
    exported = export(jq.quantized(model, "w8"), p, x)
    wide = {"w": jq.dequantize(dataclasses.replace(p["w"], dtype=X.dtype)), "gain": p["gain"]}
    assert_close(exported(x.astype("f4")), model(wide, x.astype("f4")))
