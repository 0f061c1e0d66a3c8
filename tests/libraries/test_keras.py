import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from keras import layers
from keras_hub.models import GPT2Backbone, GPT2CausalLM

import jaxquant as jq
from tests.libraries.checks import assert_nearly_greedy

X = jax.random.normal(jax.random.key(0), (4, 6, 32))
PROMPT = {"token_ids": np.arange(16, dtype=np.int32)[None], "padding_mask": np.arange(16)[None] < 3}


@pytest.fixture(autouse=True)
def fresh_names_and_seeds():
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)


def sequential(*stack):
    return keras.Sequential([keras.Input(X.shape[1:]), *stack], name="net")


def stored_names(weights):
    return {name for name, leaf in weights.items() if isinstance(leaf, jq.QArray)}


def test_the_page_generates_what_the_float_model_does(run_section):
    page = run_section("Keras 3")
    inputs = page["model"].preprocessor.generate_preprocess([page["text"]], sequence_length=16)
    logits = jax.jit(page["fn"])(page["weights"], inputs)
    assert inputs["padding_mask"].all()
    assert_nearly_greedy(inputs["token_ids"][0], logits[0], prompt_length=6)
    assert len(stored_names(page["qweights"])) == 1 + 6 * 6
    assert page["gradients"]["mlp/hidden/kernel"].any()


def test_rules_reports_and_files_have_the_names_of_keras(tmp_path):
    def build():
        return sequential(layers.Dense(32, name="hidden"), layers.Dense(8, name="head"))

    recipe = jq.Recipe(jq.Spec("int8"), rules=[("net/head/*", None)])
    fn, weights = jq.keras.split(build())
    apply = jq.quantized(fn, recipe)
    stored = jq.convert(apply, weights, X)
    assert [row.path for row in jq.report(apply, stored, X).rows if row.weights] == [
        "net/hidden/kernel"
    ]

    jq.save(tmp_path / "model.safetensors", stored)
    other = jq.quantized(jq.keras.split(build())[0], recipe)
    np.testing.assert_array_equal(
        other(jq.load(tmp_path / "model.safetensors"), X), apply(stored, X)
    )


def attention():
    x = keras.Input(X.shape[1:])
    return keras.Model(x, layers.MultiHeadAttention(2, 16)(x, x))


@pytest.mark.parametrize(
    "build",
    [
        lambda: sequential(layers.Conv1D(8, 3), layers.BatchNormalization(), layers.ReLU()),
        lambda: sequential(layers.SeparableConv1D(8, 3), layers.Conv1DTranspose(8, 3)),
        lambda: sequential(layers.Bidirectional(layers.LSTM(16, return_sequences=True))),
        lambda: sequential(layers.GRU(16), layers.Dense(8, trainable=False)),
        lambda: sequential(layers.TimeDistributed(layers.Dense(8))),
        attention,
    ],
    ids=["conv", "separable", "lstm", "frozen", "time_distributed", "attention"],
)
def test_every_kernel_is_stored_and_used(build):
    model = build()
    fn, weights = jq.keras.split(model)
    apply = jq.quantized(fn, jq.Recipe(jq.Spec("int4")))
    stored = jq.convert(apply, weights, X)
    assert stored_names(stored) == {name for name in weights if "kernel" in name}
    model.set_weights([jq.dequantize_tree(stored[name]) for name in weights])
    np.testing.assert_allclose(jax.jit(apply)(stored, X), model(X), atol=1e-3)


def test_weights_with_one_path_are_kept_apart():
    blocks = [sequential(layers.Dense(32, name="fc")) for _ in range(2)]
    blocks[1].name = "renamed"  # Its weights keep the paths that they were made with.
    x = keras.Input(X.shape[1:])
    model = keras.Model(x, blocks[1](blocks[0](x)))
    fn, weights = jq.keras.split(model)
    assert list(weights) == ["net/fc/kernel", "net/fc/bias", "net/fc/kernel#2", "net/fc/bias#2"]
    np.testing.assert_array_equal(fn(weights, X), model(X))


def test_state_follows_keras_through_training_and_the_model_is_unchanged():
    model = sequential(layers.Dense(8), layers.BatchNormalization(name="norm"), layers.Dropout(0.5))
    fn, weights = jq.keras.split(model)
    apply = jax.jit(jq.quantized(fn, "w8"), static_argnames="training")
    first, state = apply(weights, X, training=True, state={})
    second, state = apply(weights, X, training=True, state=state)
    for y in first, second:
        np.testing.assert_array_equal(y == 0, model(X, training=True) == 0)
    assert ((first == 0) != (second == 0)).any()
    np.testing.assert_allclose(
        state["net/norm/moving_mean"], model.layers[1].moving_mean, atol=1e-4
    )
    assert apply(jq.convert(jq.quantized(fn, "w8"), weights | state, X), X).shape == (4, 6, 8)
    with pytest.raises(
        ValueError, match=r"changes the variable 'net/norm/moving_mean'.*state=\{\}"
    ):
        apply(weights, X, training=True)


def test_frozen_weights_get_no_gradient():
    model = sequential(layers.Dense(8, name="body", trainable=False), layers.Dense(8, name="head"))
    fn, weights = jq.keras.split(model)
    gradients = jax.grad(lambda w: jq.quantized(fn, "w8")(w, X).sum())(weights)
    assert {name for name, g in gradients.items() if g.any()} == {
        "net/head/kernel",
        "net/head/bias",
    }


def test_the_weights_of_another_model_are_refused():
    (fn, own), (_, others) = (jq.keras.split(sequential(layers.Dense(8))) for _ in range(2))
    with pytest.raises(
        ValueError, match=r"lack the model's 'net/dense/kernel'.*'net/dense_1/kernel'"
    ):
        fn(others, X)
    with pytest.raises(ValueError, match="no variable 'net/dense_1/kernel'"):
        fn(own | others, X)


def test_mistakes_say_what_to_do():
    model = sequential(layers.Dense(8))
    with pytest.raises(TypeError, match=r"jq\.keras\.split"):
        jq.quantized(model, "w8")
    with pytest.raises(ValueError, match="not built"):
        jq.keras.split(layers.Dense(8))
    fn, weights = jq.keras.split(model)
    with pytest.raises(TypeError, match="model that generates"):
        jq.keras.generate_with(model, jq.quantized(fn, "w8"), weights)


def test_stateless_call_keeps_its_numbered_weights():
    model = sequential(layers.Dense(32), layers.Dense(8))
    apply = jq.quantized(model.stateless_call, jq.Recipe(jq.Spec("int8"), rules=[("2", None)]))
    stored = jq.convert(apply, [v.value for v in model.trainable_variables], [], X)
    assert [isinstance(leaf, jq.QArray) for leaf in stored] == [True, False, False, False]


@pytest.mark.parametrize("sampler", ["greedy", "beam", "random"])
def test_generate_reads_the_given_weights_and_advances_the_sampler(sampler):
    model = GPT2CausalLM(GPT2Backbone(100, 1, 2, 32, 64, max_sequence_length=16))
    fn, weights = jq.keras.split(model)
    # Larger weights than the model's own, which give other tokens.
    weights = {name: 30 * w if w.ndim > 1 else w for name, w in weights.items()}
    apply = jq.quantized(fn, "w8")
    stored = jq.convert(apply, weights, PROMPT)

    def start():
        keras.utils.set_random_seed(1)
        model.compile(sampler=sampler)

    def generate_twice():
        return [model.generate(PROMPT, stop_token_ids=[99])["token_ids"] for _ in range(2)]

    start()
    jq.keras.generate_with(model, apply, stored)
    tokens = generate_twice()
    model.set_weights([jq.dequantize_tree(stored[name]) for name in weights])
    start()
    np.testing.assert_array_equal(tokens, generate_twice())
    assert jnp.array_equal(*tokens) == (sampler != "random")


def test_quantize_tree_finds_what_convert_does():
    fn, weights = jq.keras.split(attention())
    converted = jq.convert(jq.quantized(fn, "w4"), weights, X)
    assert jax.tree.structure(jq.quantize_tree(weights, "w4")) == jax.tree.structure(converted)
