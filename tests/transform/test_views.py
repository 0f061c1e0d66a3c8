"""Weights on their way to a product, and the forms that the product takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxquant as jq
from jaxquant.arrays import Layout
from tests.helpers import assert_close, normal, relative_error, rounded_rows
from tests.transform.checks import check

X = normal(0, 5, 40)

# Name: the weight's shape, the function, and the contracted and stacked axes that it implies.
CASES = {
    "plain": ((40, 24), lambda w, x: x @ w, 0, ()),
    "transposed": ((24, 40), lambda w, x: x @ w.T, 1, ()),
    "on the left": ((24, 40), lambda w, x: w @ x.T, 1, ()),
    "vector input": ((24, 40), lambda w, x: w @ x[0], 1, ()),
    "heads": ((40, 3, 8), lambda w, x: jnp.einsum("bi,ihd->hbd", x, w), 0, ()),
    "two axes": (
        (8, 5, 24),
        lambda w, x: jnp.einsum("bhd,dho->bo", x.reshape(5, 5, 8), w),
        (0, 1),
        (),
    ),
    "batched": ((40, 5, 7), lambda w, x: jnp.einsum("bi,ibo->bo", x, w), 0, 1),
    "merged": ((5, 8, 4, 6), lambda w, x: x @ w.reshape(40, 24), (0, 1), ()),
    "columns": ((40, 70), lambda w, x: x @ w[:, 19:51], 0, ()),
    "rows": ((110, 24), lambda w, x: x @ w[37:77], 0, ()),
    "strided": ((80, 48), lambda w, x: x @ lax.slice(w, (1, 0), (80, 48), (2, 3)), 0, ()),
    "reversed": ((40, 24), lambda w, x: x @ jnp.flip(w), 0, ()),
    "split": ((40, 48), lambda w, x: [x @ part for part in jnp.split(w, 3, 1)], 0, ()),
    "indexed": ((40, 3, 8), lambda w, x: x @ w[:, 2] + x @ w[:, 0], 0, 1),
    "unstacked": ((3, 40, 8), lambda w, x: [x @ layer for layer in jnp.unstack(w)], 1, 0),
    "dynamic": ((3, 40, 8), lambda w, x: x @ w[x[0].argmax() % 2 + 1], 1, 0),
    "clamped": ((3, 40, 8), lambda w, x: x @ w[x[0].argmax() + 7], 1, 0),
    "broadcast": (
        (40, 8),
        lambda w, x: jnp.einsum("bi,bio->bo", x, jnp.broadcast_to(w, (5, 40, 8))),
        0,
        (),
    ),
    "copied": ((40, 8), lambda w, x: x @ lax.optimization_barrier(jnp.copy(w)), 0, ()),
}


@pytest.mark.slow_except("transposed", "reversed", "unstacked")
@pytest.mark.parametrize("name", CASES)
def test_one_weight(name):
    shape, fn, contract, stack = CASES[name]
    assert check(fn, normal(1, *shape), X).layout == Layout.from_axes(shape, contract, stack)


def test_scales_follow_the_reshape_of_a_flat_weight():
    w = normal(1, 40 * 24)
    stored = check(lambda w, x: x @ w.reshape(24, 40).T, w, X)
    expected = jq.dequantize(jq.quantize(w.reshape(24, 40), stored.spec, 1))
    assert_array_equal(jq.dequantize(stored), expected.ravel())


JOINS = {
    "outputs": lambda w, x: x @ jnp.concatenate(w, 1),
    "depths": lambda w, x: jnp.tile(x, 2) @ jnp.concatenate(w, 0),
    "stacked": lambda w, x: jnp.einsum("bi,eio->beo", x, jnp.stack(w)),
    "batched": lambda w, x: jnp.stack([x, -x]) @ jnp.stack(w),
    "then moved": lambda w, x: jnp.einsum("bi,hdi->bhd", x, jnp.hstack(w).T.reshape(4, 6, 40)[1:]),
    "nested": lambda w, x: jnp.tile(x, 2) @ jnp.block([w, w[::-1]]),
    "scanned": lambda w, x: lax.map(lambda layer: x @ layer, jnp.stack(w)),
}


@pytest.mark.slow_except("then moved")
@pytest.mark.parametrize("name", JOINS)
def test_joined_weights(name):
    check(JOINS[name], [normal(1, 40, 12), normal(2, 40, 12)], X, weights=2)


def test_joined_weights_each_follow_their_own_rule():
    w = [normal(1, 40, 12), normal(2, 40, 12)]
    apply = jq.quantized(
        JOINS["outputs"], jq.Recipe(jq.Spec("int4"), jq.Spec("int8"), rules=[("0", None)])
    )
    y = apply(jq.convert(apply, w, X), X)
    assert_close(y[:, :12], X @ w[0])
    assert relative_error(y[:, 12:], X @ w[1]) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "group"), [("w8a8", 40), ("w4a8", 32)])
def test_value_and_gradients_are_those_of_rounded_operands(preset, group):
    w, g = normal(1, 40, 24), normal(2, 5, 24)
    apply = jq.quantized(lambda w, x: x @ w, preset)
    stored = jq.convert(apply, w, X)
    levels = jnp.asarray(rounded_rows(stored.basis.inputs(X[None]), group))
    x_rounded, w_rounded = stored.basis.from_inputs(levels)[0], jq.dequantize(stored)
    y, pull_back = jax.vjp(apply, w, X)
    assert_close((y, pull_back(g)), (x_rounded @ w_rounded, (x_rounded.T @ g, g @ w_rounded.T)))
    assert_close(jax.vjp(lambda x: apply(stored, x), X)[1](g)[0], g @ w_rounded.T)


IDS = np.array([[3, 49, -1], [0, 17, 17]])
LOOKUPS = {
    "take": lambda w, ids: jnp.take(w, ids, axis=0),
    "index": lambda w, ids: w[ids],
    "scalar": lambda w, ids: w[jnp.asarray(ids)[0, 1]],
    "columns": lambda w, ids: jnp.take(w, ids % 40, axis=1),
    "part": lambda w, ids: w[20:, 8:][ids % 30],
    "tied": lambda w, ids: w[ids] @ w.T,
    "per table": lambda w, ids: jax.vmap(lambda t, i: t[i])(w.reshape(2, 25, 40), ids % 25),
    "scanned": lambda w, ids: lax.map(lambda t: t[ids % 25], w.reshape(2, 25, 40)),
}


@pytest.mark.slow_except("take")
@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups(name):
    check(LOOKUPS[name], normal(1, 50, 40), IDS)


@pytest.mark.slow_except("False-*")
@pytest.mark.parametrize("options", [{}, {"mode": "clip"}, {"fill_value": 2.0}], ids=str)
@pytest.mark.parametrize("rotate", [False, True])
def test_lookups_keep_their_rule_for_ids_out_of_range(options, rotate):
    def fn(w, ids):
        return jnp.take(w, ids, axis=0, **options)

    apply = jq.quantized(fn, jq.Recipe(jq.Spec("int4", group_size=32, rotate=rotate)))
    stored = jq.convert(apply, normal(1, 20, 40), IDS)
    # Only a rotation makes sums, whose order XLA may choose.
    assert_allclose(apply(stored, IDS), fn(jq.dequantize(stored), IDS), 0, 1e-6 * rotate)


@pytest.mark.slow
def test_uses_that_the_codes_cannot_serve_are_dequantized():
    w = normal(1, 40, 40)
    check(lambda w, x: jnp.tanh(x @ w / 6) @ w.T, w, X, on_kernels=False)
    choose = jax.checkpoint(lambda w: w[X[:2].argmax(1) % 3])
    check(lambda w, x: x @ choose(w), normal(1, 3, 40, 8), X, on_kernels=False)


@pytest.mark.slow_except("one each")
@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: jnp.einsum("bi,bio->bo", x, w[1][x.argmax(1) % 3]),
        lambda w, x: jnp.einsum("bi,bcio->bco", x, jnp.take(w[0], x[:, :4].argsort(1) % 3, axis=0)),
        lambda w, x: jax.vmap(lambda row: row @ w[row.argmin() % 2, row.argmax() % 3])(x),
        lambda w, x: jnp.einsum("bi,lbio->lbo", x, w[:, x.argmax(1) % 3][..., 2:]),
        lambda w, x: lax.map(lambda layer: x @ layer[x[:2].argmax(1) % 3][::-1], w),
    ],
    ids=["one each", "several each", "two indices", "a middle axis", "under scan"],
)
def test_gathered_experts_are_read_where_they_are_stored(fn):
    check(fn, normal(1, 2, 3, 40, 8), X)


@pytest.mark.parametrize("options", [{}, {"mode": "clip"}, {"fill_value": 2.0}], ids=str)
def test_gathered_experts_keep_their_rule_for_choices_out_of_range(options):
    def fn(w, chosen):
        return X[0] @ jnp.take(w, chosen, axis=0, **options)

    apply, chosen = jq.quantized(fn, "w8"), jnp.array([2, 7, -1])
    stored = jq.convert(apply, normal(1, 3, 40, 8), chosen)
    assert_allclose(apply(stored, chosen), fn(jq.dequantize(stored), chosen), atol=1e-2)


def test_a_tree_stored_as_a_stack_serves_a_product_over_all_of_it():
    stored = jq.quantize_tree({"kernel": normal(1, 3, 40, 8)}, "w4")
    apply = jq.quantized(lambda p, x: jnp.einsum("bi,eio->beo", x, p["kernel"]), "w4")
    assert_close(apply(stored, X), apply.fn(jq.dequantize_tree(stored), X), 1e-4)
    assert "dequantized" not in str(jq.report(apply, stored, X))
