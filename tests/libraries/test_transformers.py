import jax
import numpy as np
import pytest
import transformers

import jaxquant as jq

IDS = np.random.default_rng(0).integers(3, 100, (2, 6), np.int32)
SHARED = {"vocab_size": 100, "pad_token_id": 0, "eos_token_id": 1}


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes, **SHARED)
    return transformers.FlaxLlamaForCausalLM(config)


def gpt2():
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=32, **SHARED)
    return transformers.FlaxGPT2LMHeadModel(config)


def test_the_page_transcribes_as_the_float_model_does(run_section):
    page = run_section("Transformers")
    expected = jax.jit(page["transcribe"])(page["model"].params, page["features"])
    np.testing.assert_array_equal(page["tokens"], expected)
    report = jq.report(page["apply"], page["qparams"], page["features"])
    assert report.bits_per_weight < 8.3
    assert "closed-over" not in str(report)


@pytest.mark.parametrize(("build", "beams"), [(llama, 1), (gpt2, 2)])
def test_generate_gives_the_tokens_of_the_rounded_weights(build, beams):
    model = build()

    def generate(params, ids):
        return model.generate(ids, params=params, max_new_tokens=8, num_beams=beams).sequences

    apply = jq.quantized(generate, jq.Recipe(jq.Spec("int4")))
    stored = jq.convert(apply, model.params, IDS)
    expected = jax.jit(generate)(jq.dequantize_tree(stored), IDS)
    np.testing.assert_array_equal(jax.jit(apply)(stored, IDS), expected)
    rows = jq.report(apply, stored, IDS).rows
    assert all(row.weights for row in rows if len(row.shape) > 1)


def test_a_model_in_the_place_of_a_function_says_what_to_do():
    with pytest.raises(TypeError, match="params=params"):
        jq.quantized(gpt2(), "w8")
