import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict

import jaxquant as jq
from jaxquant.arrays import Layout
from tests.helpers import assert_close, normal


def test_only_weights_are_stored():
    others = {"bias": normal(1, 4, 8), "decay": normal(2, 8, 8), "step": 3, "name": "x", "no": None}
    others |= {"ids": np.ones((4, 4), int), "key": jax.random.key(0)}
    kernel = nn.Partitioned(np.array(normal(0, 64, 8)), (None, "model"))
    stored = jq.quantize_tree(FrozenDict(kernel=kernel, **others), "w8")
    assert isinstance(stored["kernel"].value, jq.QArray)
    assert all(stored[name] is leaf for name, leaf in others.items())
    assert_close(jq.dequantize_tree(stored)["kernel"], kernel, 0.01)
    assert jq.quantize_tree(stored, "w4")["kernel"].value is stored["kernel"].value


@pytest.mark.parametrize(
    ("layer", "kernel", "bias", "contract", "stack"),
    [
        ("dense", (8, 6), (6,), 0, ()),
        ("scanned", (3, 8, 6), (3, 6), 1, 0),
        ("scanned", (3, 8, 6), None, 1, 0),
        ("query", (8, 2, 4), (2, 4), 0, ()),
        ("key", (8, 2, 4), None, 0, ()),
        ("value", (3, 8, 2, 4), (3, 2, 4), 1, 0),
        ("out", (2, 4, 8), None, (0, 1), ()),
        ("Conv_0", (3, 3, 4, 8), (8,), (0, 1, 2), ()),
        ("Conv_0", (3, 4, 8), None, (0, 1), ()),
    ],
)
def test_flax_layouts(layer, kernel, bias, contract, stack):
    params = {layer: {"kernel": normal(0, *kernel), "bias": bias and jnp.zeros(bias)}}
    stored = jq.quantize_tree(params, "w8")[layer]["kernel"]
    assert stored.layout == Layout.from_axes(kernel, contract, stack)


def test_contract_axes_may_be_a_function():
    params = {"a": normal(0, 4, 8), "b": normal(1, 4, 8)}
    stored = jq.quantize_tree(params, "w8", contract_axes=lambda path, _: {"a": 1}.get(path))
    assert stored["a"].layout == Layout.from_axes((4, 8), 1)
    assert stored["b"] is params["b"]


def test_an_array_that_appears_twice_is_stored_once():
    first, second = jq.quantize_tree([normal(0, 8, 8)] * 2, "w4")
    assert first is second


def test_errors_name_the_leaf_or_rule():
    params = {"head": {"kernel": jnp.full((4, 4), jnp.nan)}}
    with pytest.raises(ValueError, match="'head/kernel' holds NaN"):
        jq.quantize_tree(params, "w8")
    (donated := jnp.ones((4, 4))).delete()
    with pytest.raises(ValueError, match="'w' has been deleted"):
        jq.quantize_tree({"w": donated}, "w8")
    with pytest.raises(ValueError, match=r"'haed/\*' matches no weight.*'head/kernel'"):
        jq.quantize_tree(params, jq.Recipe(jq.Spec("int8"), rules=[("haed/*", None)]))


def test_flax_names_may_be_joined_by_dots():
    params = {"key.kernel": normal(0, 8, 2, 4), "key.bias": normal(1, 2, 4), "s.decay": jnp.eye(2)}
    stored = jq.quantize_tree(params, "w8")
    assert stored.pop("key.kernel").layout == Layout.from_axes((8, 2, 4), 0)
    assert all(leaf is params[name] for name, leaf in stored.items())


def test_leaves_whose_keys_spell_one_path_keep_their_own_ranges():
    params, x = {"a": {"b": normal(0, 8, 8)}, "a/b": normal(1, 8, 8) * 50}, normal(2, 4, 8)
    recipe = jq.Recipe(jq.Spec("int8", learn="range"))
    apply = jq.quantized(lambda p, x: x @ p["a/b"] @ p["a"]["b"], recipe)
    ranges = jq.calibrate(apply, params, [x])
    assert sorted(ranges) == ["a/b", "a/b#2"]
    assert_close(jq.dequantize_tree(jq.convert(apply, params, x, ranges=ranges)), params, 0.01)
