import warnings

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
    others = {"bias": normal(1, 4, 8), "scale": normal(2, 8, 8), "step": 3, "name": "x", "no": None}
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


def abstract(shapes):
    return {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in shapes.items()}


def planned(shapes, recipe="w8"):
    """The stored weights, and the text of any warnings."""
    with warnings.catch_warnings(record=True, action="always") as said:
        tree = jax.eval_shape(lambda p: jq.quantize_tree(p, recipe), abstract(shapes))
    stored = {path: q for path, q in tree.items() if isinstance(q, jq.QArray)}
    return stored, " ".join(str(warning.message) for warning in said)


# For each family, its leaves' shapes, and for each weight how the model multiplies by it.
FAMILIES = {
    "haiku": {
        "net/~/linear_0/w": ((3, 16, 32), "li,lio->lo"),
        "net/~/linear_0/b": ((3, 32), None),
        "net/~/embed/embeddings": ((48, 16), "i,oi->o"),
        "net/~/gru/w_h": ((16, 48), "i,io->o"),
        "net/~/layer_norm/offset": ((3, 16), None),
    },
    "keras": {
        "lstm/kernel:0": ((16, 32), "i,io->o"),
        "lstm/recurrent_kernel:0": ((8, 32), "i,io->o"),
        "table/embeddings": ((48, 16), "i,oi->o"),
        "norm/gamma": ((4, 16), None),
    },
    "equinox": {
        "head/weight": ((32, 16), "i,oi->o"),
        "cell/weight_hh": ((48, 16), "i,oi->o"),
        "layers/fc/weight": ((3, 32, 8), "li,loi->lo"),
        "layers/fc/bias": ((3, 32), None),
        "layers/first/weight": ((3, 16), None),
        "layers/first/bias": ((3, 16), None),
        "layers/rms_norm/weight": ((3, 16), None),
    },
    "gemma": {
        "embedder/input_embedding": ((48, 16), "i,oi->o"),
        "attn/q_einsum/w": ((4, 16, 8), "i,nih->nh"),
        "attn/kv_einsum/w": ((2, 2, 16, 8), "i,ckih->ckh"),
        "attn/attn_vec_einsum/w": ((4, 8, 16), "nh,nho->o"),
        "mlp/gating_einsum": ((2, 16, 32), "i,gih->gh"),
        "mlp/linear": ((32, 16), "i,io->o"),
        "other_mlp/gating_einsum/w": ((2, 32, 16), "i,ghi->gh"),
        "head/kernel": ((16, 2), "i,io->o"),
    },
    "torch": {
        "attn.in_proj_weight": ((48, 16), "i,oi->o"),
        "attn.c_attn.weight": ((16, 48), "i,io->o"),
        "attn.c_attn.bias": ((48,), None),
        "mixtral.experts.gate_up_proj": ((3, 32, 16), "ei,eoi->eo"),
        "mixtral.experts.down_proj": ((3, 16, 16), "ei,eoi->eo"),
        "oss.experts.gate_up_proj": ((3, 16, 32), "ei,eio->eo"),
        "oss.experts.down_proj": ((3, 16, 16), "ei,eio->eo"),
        "oss.experts.down_proj_bias": ((3, 16), None),
        "ffn_up_exps.weight": ((3, 32, 16), "ei,eoi->eo"),
        "cls_token": ((1, 1, 16), None),
    },
    "plain": {
        "encoder": ((16, 32), "i,io->o"),
        "w1": ((3, 16, 32), "li,lio->lo"),
        "b1": ((3, 32), None),
    },
}


@pytest.mark.parametrize("family", FAMILIES)
def test_names_give_the_weights_and_layouts_that_convert_finds(family):
    def model(params):
        for path, (shape, equation) in FAMILIES[family].items():
            if equation:
                x_axes, w_axes = equation.partition("->")[0].split(",")
                x = jnp.ones([shape[w_axes.index(axis)] for axis in x_axes])
                yield jnp.einsum(equation, x, params[path])

    shapes = {path: shape for path, (shape, _) in FAMILIES[family].items()}
    apply = jq.quantized(lambda params: list(model(params)), "w8")
    converted = jax.eval_shape(lambda params: jq.convert(apply, params), abstract(shapes))
    stored, warning = planned(shapes)
    expected = {path: q.layout for path, q in converted.items() if isinstance(q, jq.QArray)}
    assert {path: q.layout for path, q in stored.items()} == expected
    assert not warning


@pytest.mark.parametrize("weight", ["fc/kernel", "fc.weight", "fc/w", "encoder"])
def test_other_matrices_stay_float_and_are_named(weight):
    others = ["mixer.A_log", "ssm/A", "time_decay", "Lambda_re", "pos_embedding", "cached_key"]
    others += ["codebook.embed"]
    stored, warning = planned(dict.fromkeys([weight, *others], (8, 8)))
    assert list(stored) == [weight]
    assert all(f"{name}: not a weight" in warning for name in others)


def test_an_unknown_name_beside_a_frameworks_stays_float_and_is_named():
    assert list(planned({"lstm.weight_ih": (8, 8), "fc.weight.original1": (8, 8)})[0]) == [
        "lstm.weight_ih"
    ]
    stored, warning = planned(dict.fromkeys(["fc.weight", "l.0.mix", "l.1.mix", "w_mean"], (8, 8)))
    assert list(stored) == ["fc.weight"]
    assert "l.0.mix and 1 like it: an unknown name" in warning and "w_mean" in warning


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("*.mix", "l.mix"), ("*.A_log", "l.A_log"), ("*.bias", "l.bias"), ("l.*", "l.mix l.weight")],
)
def test_a_rule_stores_what_it_names_but_sweeps_up_no_known_non_weight(pattern, expected):
    shapes = dict.fromkeys(["l.A_log", "l.mix", "l.weight"], (8, 8)) | {"l.bias": (2, 8)}
    stored, _ = planned(shapes, jq.Recipe(rules=[(pattern, jq.Spec("int4"))]))
    assert list(stored) == expected.split()


def test_a_rule_that_keeps_a_leaf_float_ends_the_warning():
    recipe = jq.Recipe(jq.Spec("int8"), rules=[("mix", None)])
    assert not planned({"kernel": (8, 8), "mix": (8, 8)}, recipe)[1]


def test_a_bare_array_is_a_kernel():
    assert jq.quantize_tree(normal(0, 4, 8), "w8").layout == Layout.from_axes((4, 8), 0)


@pytest.mark.parametrize(
    ("params", "recipe", "cause"),
    [
        (nn.Dense(4), "w8", "It holds Dense, with no float array"),
        ({"kernel": np.ones((4, 4), int)}, "w8", "no float array"),
        ({"A_log": np.ones((4, 4))}, "w8", "A_log: not a weight"),
        ({"kernel": np.ones((4, 4))}, jq.Recipe(), "no float weight that the recipe quantizes"),
    ],
)
def test_storing_nothing_is_an_error(params, recipe, cause):
    with pytest.raises(ValueError, match=cause):
        jq.quantize_tree(params, recipe)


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
    params = {"key.kernel": normal(0, 8, 2, 4), "key.bias": normal(1, 2, 4), "s.scale": jnp.eye(2)}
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
