"""Habits of other libraries' models, in a form that needs none of those libraries."""

import jax
import jax.numpy as jnp
from flax import struct

import jaxquant as jq
from jaxquant.export.call import _names

W, X = jax.random.normal(jax.random.key(0), (2, 32, 32))


def test_a_report_counts_only_the_float_products_that_run():
    def fn(w, x):
        unused = jax.jit(jnp.dot)(x @ W, W)
        return x @ w + jnp.zeros_like(unused) + x @ x

    report = jq.report(jq.quantized(fn, "w8"), W, X)
    assert report.float_products == ("1 x dot_general in float: no operand is a weight.",)


def test_the_attention_output_of_keras_is_no_convolution():
    weights = {"attention/attention_output/kernel": W.reshape(2, 16, 32)}

    def fn(weights, x):
        return jnp.einsum("bhd,hdo->bo", x, *weights.values())

    converted = jq.convert(jq.quantized(fn, "w4"), weights, X.reshape(32, 2, 16))
    assert jax.tree.structure(jq.quantize_tree(weights, "w4")) == jax.tree.structure(converted)


def test_an_output_that_is_both_a_dict_and_a_dataclass_is_named_by_its_keys():
    @struct.dataclass
    class Output(dict):
        logits: jax.Array

    assert _names((X, Output(X)), "output") == ["output_0", "logits"]
