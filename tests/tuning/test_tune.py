import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from jaxquant.tree import flatten
from jaxquant.tuning import moments, tuner
from jaxquant.tuning.matrix import Problem
from jaxquant.tuning.tune import METHODS
from tests.helpers import normal, relative_error
from tests.io.trees import assert_identical

# Inputs with few strong directions, as real activations have.
X = normal(0, 600, 48) * 0.9 ** jnp.arange(48) @ normal(1, 48, 48)
W = normal(2, 2, 48, 48) / 7
UNROTATED = jq.Recipe(jq.Spec("int4", group_size=32, search=True))
CONV = nn.Sequential([nn.Conv(12, (3,), strides=2), nn.relu, nn.Conv(6, (2,), kernel_dilation=2)])

MODELS = {
    "layers": (lambda w, x: jnp.tanh(x @ w[0] / 9) @ w[1], list(W), X),
    "on the left": (lambda w, x: (w @ x.T).T, W[0], X),
    "scanned": (lambda w, x: lax.scan(lambda x, w: (x + jax.nn.relu(x) @ w, None), x, w)[0], W, X),
    "recurrent": (lambda w, x: lax.scan(lambda x, _: (x @ w, None), x, length=2)[0], W[0], X),
    "convolutions": (
        CONV.apply,
        CONV.init(jax.random.key(0), X.reshape(100, 6, 48)),
        X.reshape(100, 6, 48),
    ),
}


def errors(fn, params, batches, held_out, recipe="w4", **options):
    apply = jq.quantized(fn, recipe)
    plain = jq.convert(apply, params, held_out)
    tuned = jq.tune(apply, params, iter(batches), **options)
    assert [getattr(x, "spec", None) for x in flatten(plain)[1]] == [
        getattr(x, "spec", None) for x in flatten(tuned)[1]
    ]
    return [relative_error(apply(p, held_out), fn(params, held_out)) for p in (plain, tuned)]


@pytest.mark.slow_except("layers")
@pytest.mark.parametrize("name", MODELS)
def test_lowers_the_error_on_other_data(name):
    fn, params, x = MODELS[name]
    *batches, held_out = jnp.split(x, [len(x) // 2, len(x) * 4 // 5])
    plain, tuned = errors(fn, params, batches, held_out)
    assert tuned < 0.85 * plain


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [jq.Spec("int8"), jq.Spec("int3", group_size=20, symmetric=False), jq.Spec("fp8_e4m3")],
    ids=str,
)
def test_other_formats(spec):
    plain, tuned = errors(lambda w, x: x @ w, W[0], [X[:500]], X[500:], jq.Recipe(spec))
    assert tuned < 0.7 * plain


@pytest.mark.slow
@pytest.mark.parametrize("method", sorted(set(METHODS) - {"fisher"}))
def test_each_method_helps_alone(method):
    def fn(p, x):
        return (x @ p["first"]) @ p["second"] + p["bias"]

    # Inputs with a mean and loud channels, and weights with outliers.
    x = (X / X.std() + 2) * jnp.where(jnp.arange(48) % 16, 1, 6)
    w = W * jnp.where(jnp.arange(48) % 16 == 5, 6, 1)[:, None]
    params = {"first": w[0], "second": w[1], "bias": jnp.zeros(48)}
    plain, tuned = errors(fn, params, jnp.split(x[:480], 8), x[480:], UNROTATED, methods=method)
    assert tuned < 0.95 * plain


@pytest.mark.slow
def test_a_batch_norms_mean_takes_a_depthwise_layers_bias_correction():
    model = nn.Sequential(
        [nn.Conv(48, (3,), feature_group_count=48, padding=0, use_bias=False), nn.BatchNorm(True)]
    )
    x = X.reshape(100, 6, 48) / 9 + 2
    params = model.init(jax.random.key(0), x)
    plain, tuned = errors(model.apply, params, [x[:80]], x[80:], methods="bias")
    assert tuned < 0.5 * plain


def test_a_bias_that_scanned_layers_share_is_left_alone():
    def fn(p, x):
        return lax.scan(lambda x, own: (x @ own[0] + own[1] + p["shared"], None), x, p["own"])[0]

    def shared_first(p, x):
        return lax.scan(lambda x, own: (x @ own[0] + p["shared"] + own[1], None), x, p["own"])[0]

    params = {"own": (W, jnp.zeros((2, 48))), "shared": jnp.zeros(48)}
    tuned, other = (
        jq.tune(jq.quantized(f, "w4"), params, [X + 9], methods="bias") for f in (fn, shared_first)
    )
    assert tuned["own"][1].all() and not other["shared"].any()


@pytest.mark.slow
def test_a_weight_on_explicit_mesh_axes_stays_split():
    mesh = jax.make_mesh(
        (3,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:3]
    )
    apply, x = jq.quantized(lambda w, x: x @ w[0] @ w[1], "w4"), np.asarray(X)
    with jax.set_mesh(mesh):
        w = jax.device_put([np.asarray(W[0]), np.asarray(W[1])], [jax.P(), jax.P(None, "d")])
        tuned = jq.tune(apply, w, [x])
        assert tuned[1].codes.addressable_shards[0].data.shape[1] == 1
        errors = [relative_error(apply(p, x), apply.fn(w, x)) for p in (tuned, w)]
    assert errors[0] < 0.85 * errors[1]


def test_a_mistyped_method_is_named():
    with pytest.raises(ValueError, match="nearest is 'hadamard'"):
        jq.tune(jq.quantized(lambda w, x: x @ w, "w4"), W[0], [X], methods=["hadamar"])


@pytest.mark.slow
def test_a_tied_embedding_is_tuned_for_its_head():
    table, ids = X[:200] / 10, np.arange(200)
    plain, tuned = errors(lambda w, ids: w[ids] @ w.T, table, [ids[:150]], ids[150:])
    assert tuned < 0.9 * plain


@pytest.mark.slow
@pytest.mark.parametrize(
    "batch",
    [X[:1], X[:5], X[:9] * 0, X[:9].at[0, 0].set(jnp.nan)],
    ids=["one", "few", "zero", "nan"],
)
def test_poor_data_does_no_harm(batch):
    plain, tuned = errors(*MODELS["layers"][:2], [batch], X[500:])
    assert tuned <= plain


def test_dead_inputs_do_no_harm_even_if_they_wake():
    x = X.at[:, 10:].set(0)
    plain, tuned = errors(*MODELS["layers"][:2], [x[:300]], x[500:])
    assert tuned < plain
    plain, tuned = errors(lambda w, x: x @ w, W[0], [x[:300]], X[500:])
    assert tuned <= plain


def test_rows_that_are_not_finite_and_empty_batches_are_left_out():
    apply = jq.quantized(lambda p, x: x @ p[0] + p[1], "w4")
    params, bad = [W[0], jnp.zeros(48)], X[:300].at[0::2, 0].set(jnp.nan).at[1::2, 1].set(jnp.inf)
    expected = jq.tune(apply, params, [X[:300] + 1])
    assert expected[1].any()
    assert_identical(jq.tune(apply, params, [bad, X[:300] + 1, X[:0]]), expected)
    with pytest.raises(ValueError, match="gives '0' a row of finite inputs"):
        jq.tune(apply, params, [bad])
    with pytest.raises(ValueError, match="no batches"):
        jq.tune(apply, params, [])


def test_a_loader_may_reuse_its_buffer():
    def loader(buffer):
        for buffer[:] in (X[:300], X[300:]):
            yield buffer

    apply = jq.quantized(lambda w, x: x @ w, "w4")
    tuned = jq.tune(apply, W[0], loader(np.empty((300, 48), "f4")))
    assert_identical(tuned, jq.tune(apply, W[0], [X[:300], X[300:]]))


def test_leaves_that_are_one_object_are_tuned_as_one_weight():
    def fn(p, x):
        return jnp.tanh(x @ p[0] / 9) @ p[-1]

    apply, w = jq.quantized(fn, "w4"), W[0]
    first, second = jq.tune(apply, [w, w], [X[:300]])
    assert first is second
    assert (first.codes != jq.convert(apply, [w], X[:300])[0].codes).any()
    assert_identical(first, jq.tune(apply, [w], [X[:300]])[0])


def test_layers_that_read_one_input_measure_it_once(monkeypatch):
    measured, add = [], moments._add_products
    monkeypatch.setattr(moments, "_add_products", lambda *xs: measured.append(1) or add(*xs))
    apply = jq.quantized(lambda p, x: [x @ p[0], x @ p[1], (2 * x) @ p[2]], "w4")
    jq.tune(apply, [W[0], W[1], W[0] / 2], [X[:300]])
    assert len(measured) == 2
    tuned = jq.tune(apply, [W[0], W[1], W[0] / 2], [X[:300]], methods="gptq")
    alone = jq.tune(jq.quantized(lambda w, x: x @ w, "w4"), W[1], [X[:300]], methods="gptq")
    assert_identical(tuned[1], alone)


def test_ranges_serve_the_weights_that_learn_them_and_are_no_input():
    rules = [("0", jq.Spec("int4", learn="step"))]
    recipe = jq.Recipe(jq.Spec("int4", group_size=32, search=True), rules=rules)
    apply = jq.quantized(lambda p, x, *, shift: [x @ p[0], (x + shift) @ p[1]], recipe)
    params, shift = list(W), jnp.zeros(48)
    ranges = jq.calibrate(apply, params, [X[:300]], shift=shift)
    tuned = jq.tune(apply, params, [X[:300]], ranges=ranges, shift=shift, methods="gptq")
    assert_identical(tuned[0], jq.convert(apply, params, X, ranges=ranges, shift=shift)[0])
    alone = jq.tune(jq.quantized(lambda w, x: x @ w, UNROTATED), W[1], [X[:300]], methods="gptq")
    assert_identical(tuned[1], alone)


def test_errors_go_where_the_output_does_not_feel_them():
    mixing = normal(3, 48, 6)
    options = (lambda w, x: x @ w @ mixing, W[0], [X[:300]], X[300:])
    (_, even), (_, weighed) = (errors(*options, methods=m) for m in ("gptq", ("gptq", "fisher")))
    assert weighed < 0.8 * even
    with pytest.raises(ValueError, match="'fisher' guides 'gptq'"):
        errors(*options, methods="fisher")


def test_an_interrupted_run_resumes(tmp_path, monkeypatch):
    def fn(p, x):
        return jnp.tanh(x @ p[0] @ p[0] / 9) @ p[1] @ p[2] + p[3]

    solved, improve = [], Problem.improve

    def interrupted(*args):
        solved.append(1)
        if len(solved) == 3:
            raise KeyboardInterrupt
        return improve(*args)

    apply, params = jq.quantized(fn, "w4"), [*W, -W[0], jnp.zeros(48)]
    expected = jq.tune(apply, params, [X[:300] + 1])
    monkeypatch.setattr(Problem, "improve", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jq.tune(apply, params, [X[:300] + 1], checkpoint=tmp_path)
    assert_identical(jq.tune(apply, params, [X[:300] + 1], checkpoint=tmp_path), expected)
    assert len(solved) == 4
    with pytest.raises(ValueError, match="holds a run with other weights, batches"):
        jq.tune(apply, params, [X[:300]], checkpoint=tmp_path)


def test_weights_may_stay_on_disk(tmp_path):
    fn, params, x = MODELS["scanned"]
    np.save(tmp_path / "w.npy", params)
    apply, mapped = jq.quantized(fn, "w4"), np.load(tmp_path / "w.npy", mmap_mode="r")
    assert_identical(jq.tune(apply, mapped, [x[:300]]), jq.tune(apply, params, [x[:300]]))


def test_shared_weights_that_do_not_fit_together_take_turns(monkeypatch):
    apply = jq.quantized(lambda w, x: x @ w[0] @ w[1] @ w[0] @ w[1], "w4")
    expected = jq.tune(apply, list(W), [X[:300]])
    monkeypatch.setattr(tuner, "SHARED_BYTES", 1)
    assert_identical(jq.tune(apply, list(W), [X[:300]]), expected)


@pytest.mark.slow
def test_a_basis_keeps_its_form_and_a_head_is_centred_on_its_likely_tokens():
    likely = jnp.arange(2048) < 64
    w = normal(3, 16, 2048) / 20 + jnp.where(likely, 1, -1)
    apply, x = jq.quantized(lambda w, x: (x @ w + x[::-1] @ w) + 9 * likely, "w4"), X[:300, :16]
    plain, tuned = (
        q.basis for q in (jq.convert(apply, w, x), jq.tune(apply, w, [x / 99], outputs="logits"))
    )
    assert jax.tree.structure(tuned) == jax.tree.structure(plain)
    assert (jnp.sign(tuned.scale) == jnp.sign(plain.scale)).all()
    assert (plain.mean < -0.5).all() and (tuned.mean > 0.5).all()
