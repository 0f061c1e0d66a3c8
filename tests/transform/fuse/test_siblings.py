"""Matmuls that share an input run in one call, and give what each gives alone."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxquant as jq
from tests.helpers import assert_close, normal
from tests.transform.fuse.equations import equations

WIDTHS = {"q": 300, "k": 20, "v": 20, "gate": 300}
PARAMS = {name: normal(i, 96, n) / 10 for i, (name, n) in enumerate(WIDTHS.items())}
PARAMS |= {"gain": normal(5, 96), "bias": normal(6, 2, 10)}


def norm(p, x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True)) * p["gain"]


def attention_inputs(p, x):
    h = norm(p, x)
    q = jnp.cumsum(h @ p["q"], -1)  # The first is read before the others' turn.
    return q, h @ p["k"] + p["bias"].ravel(), h @ p["v"] + x[..., :20]


def gated(p, x):
    h = norm(p, x)
    return nn.silu(h @ p["gate"]) * (h @ p["q"])


def adds_one_to_the_other(p, x):
    h = norm(p, x)
    return h @ p["v"] + jnp.flip(h @ p["k"], -1)


def group_sizes(apply, *args):
    found = [eqn for eqn in equations(apply, *args) if eqn.primitive.name == "sibling_products"]
    return [len(eqn.outvars) for eqn in found]


def one_by_one(monkeypatch):
    monkeypatch.setattr("jaxquant.transform.fuse.siblings.MOST_SIBLINGS", 1)


# The residual of `v` is sliced from the data only later, so that one runs alone.
@pytest.mark.parametrize(
    ("fn", "sizes"), [(attention_inputs, [2]), (gated, [2]), (adds_one_to_the_other, [])]
)
@pytest.mark.slow_except("w4a8-*")
@pytest.mark.parametrize("recipe", ["w4a8", "w8a8", "w8", "fp8"])
def test_siblings_give_what_each_gives_alone(fn, sizes, recipe, monkeypatch):
    inputs = [normal(0, 1, 96), normal(1, 3, 67, 96)]
    apply = jq.quantized(fn, recipe)
    stored = jq.convert(apply, PARAMS, inputs[0])
    assert [group_sizes(apply, stored, x) for x in inputs] == [sizes] * 2
    together, notes = [apply(stored, x) for x in inputs], jq.report(apply, stored, inputs[0]).rows
    one_by_one(monkeypatch)
    alone = jq.quantized(fn, recipe)
    assert not group_sizes(alone, stored, inputs[0])
    assert_close(together, [alone(stored, x) for x in inputs], 1e-6)
    assert notes == jq.report(alone, stored, inputs[0]).rows


def test_siblings_of_different_formats_and_their_gradients():
    recipe = jq.Recipe(jq.Spec("int8"), rules=[("gate", jq.Spec("int4", group_size=32))])
    apply, x = jq.quantized(gated, recipe), normal(0, 2, 5, 96)
    stored = jq.convert(apply, PARAMS, x)
    assert group_sizes(apply, stored, x) == [2]

    def results(fn):
        return jax.jit(lambda x: (fn(x), jax.vmap(fn)(x), jax.grad(lambda x: fn(x).sum())(x)))(x)

    assert_close(
        results(partial(apply, stored)), results(partial(gated, jq.dequantize_tree(stored))), 2e-4
    )


def test_a_norm_that_a_residual_reads_too_runs_in_one_pass():
    def post_norm(p, x):
        h = norm(p, x)
        return h[..., :20] + h @ p["k"]

    apply, x = jq.quantized(post_norm, "w8"), normal(0, 3, 67, 96)
    stored = jq.convert(apply, PARAMS, x)

    def results(fn):
        return jax.jit(lambda x: (fn(x), jax.grad(lambda x: jnp.sin(fn(x)).sum())(x)))(x)

    assert_close(
        results(partial(apply, stored)),
        results(partial(post_norm, jq.dequantize_tree(stored))),
        2e-4,
    )
    text = jax.jit(apply).lower(stored, x).compile().as_text()
    assert ("jaxquant_Norm" in text) == (jax.default_backend() == "cpu")
