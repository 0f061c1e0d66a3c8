import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from tests.helpers import assert_close, normal, relative_error

KEY, IDS = jax.random.key(0), np.array([1, 7, 7])
PARAMS = {"table": normal(0, 20, 64), "layers": normal(1, 2, 64, 64) / 8}


def model(p, ids):
    x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), p["table"][ids], p["layers"])
    return x @ p["table"][3:].T


APPLY = jq.quantized(model, "w4")


def adapted():
    stored = jq.convert(APPLY, PARAMS, IDS)
    adapters = jq.lora.init(stored, KEY, rank=2)
    assert_close(APPLY(jq.lora.attach(stored, adapters), IDS), APPLY(stored, IDS), 0)
    return stored, {path: a._replace(up=normal(2, *a.up.shape)) for path, a in adapters.items()}


@pytest.mark.slow
def test_values_and_gradients_are_those_of_the_summed_weights():
    stored, adapters = adapted()
    base = jq.dequantize_tree(stored)

    def by_hand(adapters):
        change = {path: (a.down @ a.up).squeeze() for path, a in adapters.items()}
        return model(
            {
                "table": base["table"] + change["table"].T,
                "layers": base["layers"] + change["layers"],
            },
            IDS,
        )

    def ours(adapters):
        return APPLY(jq.lora.attach(stored, adapters), IDS)

    results = [
        jax.value_and_grad(lambda a, f=f: (f(a) ** 2).sum())(adapters) for f in (ours, by_hand)
    ]
    assert_close(*results, 3e-4)


@pytest.mark.slow
def test_merge_stores_the_sum():
    _, adapters = adapted()
    unrotated = jq.quantized(model, jq.Recipe(jq.Spec("int4", group_size=32, search=True)))
    stored = jq.convert(unrotated, PARAMS, IDS)
    expected = APPLY(jq.lora.attach(stored, adapters), IDS)
    merged = jq.lora.merge(stored, adapters)
    assert jax.tree.structure(merged) == jax.tree.structure(stored)
    assert (
        relative_error(APPLY(merged, IDS), expected)
        < relative_error(APPLY(stored, IDS), expected) / 2
    )
    assert_close(APPLY(jq.lora.merge(stored, adapters, jq.Spec("int8")), IDS), expected, 0.02)


@pytest.mark.slow
def test_merge_keeps_the_basis_and_all_of_the_change():
    stored, adapters = adapted()
    base, wanted = map(jq.dequantize_tree, (stored, jq.lora.attach(stored, adapters)))
    merged = jq.lora.merge(stored, adapters)
    assert jax.tree.structure(merged) == jax.tree.structure(stored)
    for w, exact, new in zip(*map(jax.tree.leaves, (base, wanted, jq.dequantize_tree(merged)))):
        assert 0.85 < jnp.vdot(new - w, exact - w) / jnp.vdot(exact - w, exact - w) < 1.15


@pytest.mark.slow
def test_merging_no_change_keeps_a_tuned_weight():
    apply, x = jq.quantized(lambda w, x: x @ w, "w4"), normal(3, 200, 64).cumsum(1)
    tuned = jq.tune(apply, PARAMS["layers"][0], [x])
    assert_close(jq.lora.merge(tuned, jq.lora.init(tuned, KEY, rank=2)), tuned, 0)


def test_merge_keeps_a_change_far_below_a_step():
    stored = jq.quantize_tree({"w": normal(0, 256, 256)}, "w4")
    adapters = {"w": jq.lora.Adapter(jnp.ones((1, 256, 1)), jnp.full((1, 1, 256), 0.02))}
    change = jq.dequantize(jq.lora.merge(stored, adapters)["w"]) - jq.dequantize(stored["w"])
    assert change.mean() == pytest.approx(0.02, rel=0.1)


def test_the_backward_pass_keeps_no_float_weights():
    apply = jq.quantized(lambda ws, x: [x := jnp.tanh(x @ w) for w in ws][-1], "w4")
    x = normal(0, 2, 256)
    stored = jq.convert(apply, [normal(i, 256, 256) for i in range(12)], x)
    adapters = jq.lora.init(stored, KEY, rank=2)
    gradient = jax.jit(jax.grad(lambda a, q, x: apply(jq.lora.attach(q, a), x).sum()))
    memory = gradient.lower(adapters, stored, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 3 * 256 * 256 * 4


def test_patterns_choose_the_weights():
    stored = jq.convert(APPLY, PARAMS, IDS)
    assert list(jq.lora.init(stored, KEY, patterns="lay*")) == ["layers"]
    with pytest.raises(ValueError, match="'tabel' matches no weight"):
        jq.lora.init(stored, KEY, patterns=["tabel"])
    with pytest.raises(ValueError, match=r"jq\.convert"):
        jq.lora.init(PARAMS, KEY)
