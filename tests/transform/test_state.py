"""What is not a product sees the float weights, and what is not a weight is left alone."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from tests.helpers import assert_close, normal, relative_error

X, W, OTHER = normal(0, 4, 32), normal(1, 32, 32) / 6, normal(2, 32, 32) / 6


@jax.custom_vjp
def doubled_gradient(w):
    return w


doubled_gradient.defvjp(lambda w: (w, None), lambda _, g: (2 * g,))


def on_devices(w):
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.shard_map(lambda w: w, mesh=mesh, in_specs=P("a"), out_specs=P("a"))(w)


def stored_names(tree):
    return sorted(name for name, leaf in tree.items() if isinstance(leaf, jq.QArray))


@pytest.mark.slow_except("doubled_gradient")
@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.T[:5],
        lambda w: 0.99 * w + 1,
        lambda w: (w**2).sum(),
        lambda w: w.astype(jnp.bfloat16),
        lambda w: lax.map(jnp.sin, w),
        lambda w: lax.cond(w[0, 0] > 0, lambda: w, lambda: w.T),
        doubled_gradient,
        lax.stop_gradient,
    ],
)
def test_other_uses_of_a_weight_and_their_gradients_are_exact(use):
    apply = jq.quantized(lambda w, x: (x @ w, use(w)), "w4")
    (y, used), pull_back = jax.vjp(lambda w: apply(w, X), W)
    expected, float_pull_back = jax.vjp(jax.jit(use), W)
    assert relative_error(y, X @ W) > 0.03
    assert_close(used, expected, 1e-6)
    assert_close(pull_back((0 * y, expected)), float_pull_back(expected), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("move", [doubled_gradient, on_devices])
def test_a_weight_that_passes_through_is_still_a_weight(move):
    apply = jq.quantized(lambda w, x: (x @ move(w), move(w)), "w4")
    stored = jq.convert(apply, W, X)
    assert_close(apply(W, X), (X @ jq.dequantize(stored), W))
    assert_close(apply(stored, X)[1], stored, 0)


def test_a_product_with_a_rescaled_weight_is_the_same_in_training_and_converted():
    apply = jq.quantized(lambda w, x: x @ w + jnp.sin(x) @ (w / jnp.linalg.norm(w)), "w4")
    assert_close(apply(W, X), apply(jq.convert(apply, W, X), X), 1e-3)


def test_a_training_step_starts_from_the_float_weights_and_rounds_its_products():
    def loss(p, x):
        return ((x @ p["frozen"] @ p["w"] - x) ** 2).mean()

    def step(p, x):
        return p | {"w": p["w"] - 0.01 * jax.grad(loss)(p, x)["w"]}

    params, apply = {"w": W, "frozen": OTHER}, jq.quantized(step, "w4")
    rounded = jq.dequantize_tree(stored := jq.convert(apply, params, X))
    assert stored_names(stored) == ["frozen", "w"]
    assert_close(apply(params, X), params | {"w": W - 0.01 * jax.grad(loss)(rounded, X)["w"]}, 1e-6)


def lookup(p, x):
    return x @ p["w"] @ p["book"].T


def test_a_leaf_that_the_call_changes_is_state():
    apply = jq.quantized(lambda p, x: (lookup(p, x), {"book": 0.9 * p["book"] + 0.1}), "w4")
    params = {"w": W, "book": OTHER}
    stored = jq.convert(apply, params, X)
    assert stored_names(stored) == ["w"]
    assert_close(apply(params, X), apply.fn(jq.dequantize_tree(stored), X))
    assert "state, not a weight: the call changes it" in str(jq.report(apply, params, X))

    forced = jq.quantized(apply.fn, jq.Recipe(jq.Spec("int8"), rules=[("book", jq.Spec("int4"))]))
    assert stored_names(jq.convert(forced, params, X)) == ["book", "w"]


def test_a_result_in_a_weights_position_is_not_its_new_value():
    apply = jq.quantized(lambda ws, x: (x @ ws[0] @ ws[1], x.sum()), "w8")
    assert all(isinstance(w, jq.QArray) for w in jq.convert(apply, [W, OTHER], normal(0, 32, 32)))


@pytest.mark.parametrize(
    ("collection", "name", "is_state"),
    [
        ("cache", "keys", True),
        ("vq", "embedding", True),
        ("frozen", "kernel", False),
        ("ema_params", "table", False),
    ],
)
def test_other_collections_are_state_though_the_call_only_reads_them(collection, name, is_state):
    variables = {"params": {"w": W}, collection: {name: OTHER}}
    apply = jq.quantized(lambda v, x: x @ v["params"]["w"] @ v[collection][name], "w8")
    assert isinstance(jq.convert(apply, variables, X)[collection][name], jq.QArray) != is_state


@pytest.mark.slow_except("*0")
@pytest.mark.parametrize(
    "angles",
    [
        lambda f, t: t[:, None] @ f[None],
        lambda f, t: jnp.einsum("t,f->tf", t, f),
        lambda f, t: lax.conv(t[None, None], f[:, None, None], (1,), "VALID")[0],
    ],
)
def test_a_product_of_one_term_is_no_layer(angles):
    def fn(p, x, t):
        return x @ p["w"], angles(p["frequencies"], t)

    params, t = {"w": W, "frequencies": 0.9 ** jnp.arange(16)}, jnp.arange(2000.0)
    apply = jq.quantized(fn, "w4a8")
    assert stored_names(jq.convert(apply, params, X, t)) == ["w"]
    assert_close(apply(params, X, t)[1], fn(params, X, t)[1], 1e-6)


def test_a_conversion_that_stores_nothing_raises():
    apply = jq.quantized(lambda w, x: x @ w, jq.Recipe(activations=jq.Spec("int8")))
    for store in (lambda: jq.convert(apply, W, X), lambda: jq.tune(apply, W, [X])):
        with pytest.raises(ValueError, match="nothing to store: the recipe"):
            store()


def test_a_quantized_function_inside_another_keeps_its_weights():
    inner = jq.quantized(lambda w, x: x @ w, "w4a8")
    outer = jq.quantized(lambda p, x: inner(p["inner"], x) @ p["outer"], "w8")
    params = {"inner": W, "outer": OTHER}
    stored = jq.convert(outer, params, X)
    assert [stored[name].spec.format for name in params] == ["int4", "int8"]
    expected = inner(W, X) @ jq.dequantize(stored["outer"])
    for each in (params, stored):
        assert_close(outer(each, X), expected, 1e-4)
