import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import jaxquant as jq
from tests.helpers import assert_close, normal, relative_error
from tests.transform.checks import stored_leaves

KEY, X, TOKENS = jax.random.key(0), normal(0, 6, 16), np.array([[1, 5, 9]])
TRAINING = {"train": True, "mutable": ["batch_stats"], "rngs": {"dropout": KEY}}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.Dropout(0.5)(nn.BatchNorm(not train)(nn.Dense(16)(x)), not train)


class Parent(nn.Module):
    block: type = Block

    @nn.compact
    def __call__(self, x, train=False):
        shared = self.block()
        x = shared(shared(x, train=train), train)
        return nn.Dropout(0.5)(nn.Dense(4)(x), not train)


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("whole", [True, False])
def test_parameters_masks_and_statistics_are_the_float_models(whole):
    model = (
        jq.linen.quantized(Parent(), "w8a8") if whole else Parent(jq.linen.quantized(Block, "w8a8"))
    )
    variables = model.init(KEY, X)
    assert_close(variables, Parent().init(KEY, X), 0)
    (y, state), (expected, expected_state) = (
        m.apply(variables, X, **TRAINING) for m in (model, Parent())
    )
    assert ((y == 0) == (expected == 0)).all()
    assert 1e-4 < relative_error(y, expected) < 0.05
    assert_close(state, expected_state, 0.05)

    stored = jq.linen.convert(model, variables, X)
    assert len(stored_leaves(stored)) == (2 if whole else 1)
    assert_close(jax.jit(model.apply)(stored, X), model.apply(variables, X))


class Tied(nn.Module):
    embed: type = nn.Embed

    def setup(self):
        self.table = self.embed(10, 32)

    def __call__(self, tokens):
        return self.decode(self.table(tokens))

    def decode(self, x):
        return self.table.attend(x)

    def width(self):
        return self.table.features


@pytest.mark.slow_except("True-decode0")
@pytest.mark.parametrize("method", ["decode", Tied.decode, lambda m, x: m.table.attend(x)])
@pytest.mark.parametrize("whole", [True, False])
def test_other_methods_are_quantized(whole, method):
    model = jq.linen.quantized(Tied, "w4")() if whole else Tied(jq.linen.quantized(nn.Embed, "w4"))
    variables, x = model.init(KEY, TOKENS), normal(1, 2, 32)
    stored = jq.linen.convert(model, variables, TOKENS)
    expected = Tied().apply(jq.dequantize_tree(stored), x, method="decode")
    for each in (variables, stored):
        assert_close(model.apply(each, x, method=method), expected, 1e-4)
    assert model.apply(stored, method="width") == 32


class Stack(nn.Module):
    recipe: object

    @nn.compact
    def __call__(self, x):
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        dense = jq.linen.quantized(nn.Dense(16, kernel_init=init), self.recipe)
        options = {"split_rngs": {"params": True}, "metadata_params": {nn.PARTITION_NAME: None}}
        axes = {"params": 0, "quant_ranges": 0}
        return nn.scan(lambda d, x, _: (d(x) * 3, None), variable_axes=axes, length=3, **options)(
            dense, x, None
        )[0]


@pytest.mark.slow_except("static")
@pytest.mark.parametrize(
    "recipe",
    ["w4a8", "w8a8-static", jq.Recipe(jq.Spec("int3", learn="step"))],
    ids=["w4a8", "static", "lsq"],
)
def test_a_partitioned_layer_under_scan(recipe):
    model = Stack(recipe)
    variables = model.init(KEY, X)
    assert nn.get_partition_spec(variables)["params"]["Dense_0"]["kernel"] == jax.P(
        None, None, "model"
    )
    stored = jq.linen.convert(model, variables, X)
    assert [q.shape for q in stored_leaves(stored)] == [(3, 16, 16)]
    assert_close(model.apply(stored, X), model.apply(variables, X), 1e-4)


@pytest.mark.slow
def test_a_wrapped_cell_and_a_wrapper_that_holds_its_parents_module():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.RNN(jq.linen.quantized(nn.GRUCell, "w8a8")(8))(x)
            return jq.linen.quantized(nn.RNN, "w8a8")(nn.SimpleCell(8))(x)

    variables = Model().init(KEY, X[None])
    stored = jq.linen.convert(Model(), variables, X[None])
    assert len(stored_leaves(stored)) == 8
    assert_close(Model().apply(stored, X[None]), Model().apply(variables, X[None]))


@pytest.mark.parametrize(
    "model", [jq.linen.quantized(nn.Dense(4), "w8a8-static"), jq.linen.FakeQuant()]
)
def test_ranges_forget_inits_input_and_move_only_when_mutable(model):
    variables = model.init(KEY, X * 100)
    y, state = model.apply(variables, X, mutable=["quant_ranges"])
    assert jax.tree.structure(state["quant_ranges"]) == jax.tree.structure(
        variables["quant_ranges"]
    )
    (kept,) = state["quant_ranges"].values()
    assert (kept.lower, kept.upper) == (X.min(), X.max())
    assert_close(model.apply(variables | state, X), y)
    assert_close(
        model.apply(variables | state, X * 9),
        model.apply(variables | state, jnp.clip(X * 9, -4, 4)),
    )


@pytest.mark.slow
def test_training_lowers_the_loss_and_converts_to_the_same_model():
    model, target = jq.linen.quantized(Parent(), "w4a8"), normal(1, 6, 4)
    variables, optimizer = model.init(KEY, X), optax.adam(0.02)

    @jax.jit
    def step(params, state):
        def loss(params):
            return ((model.apply({**variables, "params": params}, X) - target) ** 2).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    params, state, first = step(variables["params"], optimizer.init(variables["params"]))
    for _ in range(40):
        params, state, last = step(params, state)
    assert last < first / 10
    trained = {**variables, "params": params}
    assert_close(model.apply(jq.linen.convert(model, trained, X), X), model.apply(trained, X))


def test_wrapping_again_replaces_the_recipe():
    once = jq.linen.quantized(nn.Dense(4), "w4")
    twice = jq.linen.quantized(jq.linen.quantized(nn.Dense(4), "w8a8"), "w4")
    assert_close(twice.apply(twice.init(KEY, X), X), once.apply(once.init(KEY, X), X), 0)


def test_init_starts_the_ranges_of_a_decoder_and_of_a_named_method():
    model = jq.linen.quantized(nn.MultiHeadAttention(2, decode=True), "w8a8-static")
    variables = jax.eval_shape(model.init, KEY, X[None])
    assert variables["cache"]["cached_key"].shape == (1, 6, 2, 8)
    assert len(variables["quant_ranges"]) == 2
    table = jq.linen.quantized(nn.Embed(10, 16), "w8a8-static")
    variables = jax.eval_shape(lambda: table.init(KEY, X, method=nn.Embed.attend))
    assert list(variables["quant_ranges"]) == ["params/embedding:matmul"]


def test_a_float_checkpoint_converts_without_ranges_and_runs_with_the_transforms():
    model, variables = jq.linen.quantized(nn.Dense(4), "w8a8-static"), nn.Dense(4).init(KEY, X)
    stored = jq.linen.convert(model, variables, X)
    with pytest.raises(ValueError, match=r"no ranges.*mutable=\['quant_ranges'\]"):
        model.apply(stored, X)
    apply = jq.quantized(nn.Dense(4).apply, "w8a8-static")
    ranges = jq.calibrate(apply, variables, [X])
    assert_close(model.apply(stored | {"quant_ranges": ranges}, X), apply(stored, X, ranges=ranges))


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["w4a8", "w8a8-static", jq.Recipe(jq.Spec("int3", learn="step"))]
)
def test_a_wrapper_inside_a_wrapper_keeps_its_recipe(recipe):
    plain = Parent(jq.linen.quantized(Block, recipe))
    model = jq.linen.quantized(plain, jq.Recipe(jq.Spec("int16")))
    variables = model.init(KEY, X)
    variables |= model.apply(variables, X, mutable=["quant_ranges"])[1]
    stored = jq.linen.convert(model, variables, X)
    assert len({q.spec for q in stored_leaves(stored)}) == 2
    for each in (variables, stored):
        assert_close(model.apply(each, X), plain.apply(variables, X), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["w8a8", "w8a8-static"])
@pytest.mark.parametrize("norm", [nn.WeightNorm, nn.SpectralNorm])
def test_a_wrapper_inside_a_norm_stays_unstored_and_right(norm, recipe):
    class Model(nn.Module):
        dense: type

        @nn.compact
        def __call__(self, x):
            options = {"update_stats": False} if norm is nn.SpectralNorm else {}
            return self.dense(4)(norm(self.dense(16))(x, **options))

    model = Model(jq.linen.quantized(nn.Dense, recipe))
    variables = model.init(KEY, X)
    variables |= model.apply(variables, X, mutable=["quant_ranges"])[1]
    stored = jq.linen.convert(model, variables, X)
    assert len(stored_leaves(stored)) == 1
    assert_close(model.apply(stored, X), model.apply(variables, X), 1e-4)
    assert 1e-4 < relative_error(model.apply(stored, X), Model(nn.Dense).apply(variables, X)) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["w8a8", "w8a8-static"])
@pytest.mark.parametrize("wraps_bridge", [True, False])
@pytest.mark.filterwarnings("error:Found unknown module paths")
def test_both_bridges_convert(recipe, wraps_bridge):
    def linear(rngs, wrap=lambda m: m):
        return wrap(nnx.Linear(16, 4, rngs=rngs))

    if wraps_bridge:
        model = jq.linen.quantized(nnx.bridge.to_linen(linear), recipe)
        other = jq.nnx.quantized(nnx.bridge.ToNNX(nn.Dense(4), nnx.Rngs(0)).lazy_init(X), recipe)
    else:
        model = nnx.bridge.to_linen(
            lambda rngs: linear(rngs, lambda m: jq.nnx.quantized(m, recipe))
        )
        other = nnx.bridge.ToNNX(jq.linen.quantized(nn.Dense(4), recipe), nnx.Rngs(0)).lazy_init(X)
    variables = model.init(KEY, X)
    stored = jq.linen.convert(model, variables, X)
    assert len(stored_leaves(stored)) == 1
    assert_close(model.apply(stored, X), model.apply(variables, X), 1e-4)

    y, stored = other(X), jq.nnx.convert(other, X)
    assert len(stored_leaves(nnx.state(stored))) == 1
    assert_close(stored(X), y, 1e-4)


def test_wrapped_classes_and_instances_can_be_pickled():
    model = jq.linen.quantized(Parent(jq.linen.quantized(Block, "w4a8")), "w8")
    copy = pickle.loads(pickle.dumps(model))
    assert type(copy) is type(model) and copy.block is model.block


@pytest.mark.slow
def test_flax_serializes_stored_weights_and_refuses_another_format():
    def stored(seed, recipe):
        model = jq.linen.quantized(nn.Dense(32), recipe)
        return jq.linen.convert(model, model.init(jax.random.key(seed), X), X)

    cache = jq.KVCache.zeros((6, 16))
    for recipe in ("w4", "nvfp4"):
        saved = stored(0, recipe), cache.update(X, 0, 0)
        data = serialization.to_bytes(saved)
        assert_close(serialization.from_bytes((stored(1, recipe), cache), data), saved, 0)
    with pytest.raises(ValueError, match=r"kernel' was saved as nvfp4 .* but is mxfp4"):
        serialization.from_bytes((stored(0, "mxfp4"), cache), data)
