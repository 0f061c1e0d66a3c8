"""Tuning reaches weights in loops, branches, slices, experts and all kinds of convolution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from tests.helpers import relative_error
from tests.tuning.test_tune import W, X

X = X / X.std()


def generate(w, x):
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + s[1] @ w), (0, x))[1]


def generate_each(w, x):
    def one(x):
        start = 1 * (x[0] > 0), x
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + s[1] @ w), start)[1]

    return jax.vmap(one)(x)


def convolution(**options):
    def fn(w, x):
        numbers = "NWC", "WIO", "NWC"
        images = x.reshape(-1, 4, 48)
        return lax.conv_general_dilated(
            images, w, (1,), [(1, 0)], dimension_numbers=numbers, **options
        )

    return fn


MODELS = {
    "while": (generate, W[0]),
    "while under vmap": (generate_each, W[0]),
    "cond": (lambda w, x: lax.cond(x.size > 0, lambda: x @ w[0], lambda: x @ w[1]), list(W)),
    "joined columns": (lambda w, x: x @ jnp.concatenate(w, 1), list(W)),
    "joined rows": (lambda w, x: jnp.hstack([x, x[:, ::-1]]) @ jnp.concatenate(w), list(W)),
    "sliced columns": (lambda w, x: x @ w[:, :24] + x @ w[:, 24:], W[0]),
    "sliced rows": (lambda w, x: x[:, :32] @ w[:32] + x[:, :16] @ w[32:], W[0]),
    "batched experts": (lambda w, x: jnp.stack([x, x[:, ::-1]]) @ w, W),
    "ragged experts": (
        lambda w, x: lax.ragged_dot(jnp.vstack([x, x[:, ::-1]]), w, jnp.array([len(x)] * 2)),
        W,
    ),
    "gathered experts": (
        lambda w, x: jnp.einsum("ni,nio->no", x, w[(x[:, 0] > 0).astype(int)]),
        W,
    ),
    "grouped convolution": (convolution(feature_group_count=2), W[:, :24]),
    "transposed convolution": (convolution(lhs_dilation=(2,), rhs_dilation=(2,)), W[:, :, :16]),
}


@pytest.mark.slow_except("while", "joined columns", "sliced columns")
@pytest.mark.parametrize("name", MODELS)
def test_lowers_the_error_on_other_data(name):
    fn, params = MODELS[name]
    apply, batch, held_out = jq.quantized(fn, "w4"), X[:300], X[300:]
    both = jq.convert(apply, params, batch), jq.tune(apply, params, [batch], methods="gptq")
    plain, tuned = (relative_error(apply(p, held_out), fn(params, held_out)) for p in both)
    assert tuned < 0.8 * plain


def test_batches_may_take_different_branches_and_the_report_names_what_stayed_plain():
    def fn(p, x, way):
        x = lax.switch(way, [lambda name=name: x @ p[name] for name in ("a", "b", "unused")])
        y = lax.ragged_dot(x, p["experts"], jnp.array([0, len(x)]))
        return y + p["table"][way]

    params = {"a": W[0], "b": W[1], "unused": -W[0], "experts": W, "table": -W[1]}
    apply, batches = jq.quantized(fn, "w4"), [(X[:300], jnp.int32(i)) for i in range(2)]
    tuned = jq.tune(apply, params, batches)
    report = jq.report(apply, params, *batches[0], stored=tuned)
    notes = {row.path: row.plain for row in report.rows}
    assert notes["a"] is None and notes["b"] is None
    assert notes["unused"].startswith("plain rounding: no batch")
    assert notes["experts"].startswith("plain rounding in 1 of 2 matrices")
    assert "only looked up" in notes["table"] and notes["table"] in str(report)


def test_weights_out_of_reach_are_named():
    mesh = jax.make_mesh(
        (1,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:1]
    )
    mapped = jax.shard_map(lambda w, x: x @ w, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    with pytest.raises(ValueError, match=r"(?s)nothing to tune.*inside shard_map"):
        jq.tune(jq.quantized(mapped, "w4"), W[0], [X[:300]])
    apply = jq.quantized(lambda w, x: mapped(w[1], x @ w[0]), "w4")
    with pytest.warns(UserWarning, match="'1': it is used inside shard_map"):
        jq.tune(apply, list(W), [X[:300]])


def test_a_function_with_no_gradient_is_tuned_without_one():
    def error(stored):
        return relative_error(X[300:] @ jq.dequantize(stored), X[300:] @ W[0])

    apply = jq.quantized(lambda w, x: jax.pure_callback(np.sin, x, x @ w), "w4")
    with pytest.warns(UserWarning, match="without 'fisher'"):
        opaque = jq.tune(apply, W[0], [X[:300]])
    discrete = jq.tune(jq.quantized(lambda w, x: (x @ w).argmax(1), "w4"), W[0], [X[:300]])
    assert max(error(opaque), error(discrete)) < 0.8 * error(jq.convert(apply, W[0], X[:300]))
