import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from examples import generate, llama

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def edit(folder, drop=(), add=None, **settings):
    """Changes the checkpoint's config and tensors, and adds the biases that `settings` ask for."""
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    tensors = load_file(folder / "model.safetensors")
    for key, block in ("attention_bias", ".self_attn."), ("mlp_bias", ".mlp."):
        for name in [name for name in tensors if block in name and settings.get(key)]:
            tensors[name.replace("weight", "bias")] = tensors[name][:, 0].copy()
    kept = {name: x for name, x in tensors.items() if name not in drop}
    save_file(kept | (add or {}), folder / "model.safetensors")


# The first logit after the tokens 0 to 23, as transformers 5.27 computes it in float32.
@pytest.mark.slow_except("changes0-*")
@pytest.mark.parametrize(
    ("changes", "logit"),
    [
        ({}, 2.346225),
        ({"attention_bias": True, "hidden_act": "gelu"}, 2.792578),
        ({"mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"}, 1.851096),
        ({"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 4.0}}, 1.745385),
        ({"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}, 3.067509),
        ({"rope_scaling": YARN}, 1.757821),
        ({"tie_word_embeddings": True}, 2.346225),
        ({"tie_word_embeddings": True, "drop": ["lm_head.weight"]}, -0.081257),
        ({"tie_word_embeddings": True, "drop": ["model.embed_tokens.weight"]}, 0.065189),
    ],
)
def test_the_model_is_the_one_that_transformers_runs(checkpoint, changes, logit):
    edit(checkpoint, **changes)
    model, params = llama.load(checkpoint)
    logits, _ = jax.jit(model.apply)(params, np.arange(24)[None])
    assert logits[0, -1, 0] == pytest.approx(logit, abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "mish"}, "hidden_act 'mish'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 1}, r"holds layers\.1\."),
        ({"drop": ["lm_head.weight"]}, r"lacks lm_head\.weight"),
        ({"add": {"lm_head.weight": np.ones((48, 32), "i1")}}, "quantized"),
    ],
)
def test_another_model_is_refused(checkpoint, changes, message):
    edit(checkpoint, **changes)
    with pytest.raises(ValueError, match=message):
        llama.load(checkpoint)


def test_both_configs_give_stop_tokens(checkpoint):
    edit(checkpoint, eos_token_id=1)
    (checkpoint / "generation_config.json").write_text('{"eos_token_id": [5, 0]}')
    assert llama.load(checkpoint)[0].config.stop_tokens == (0, 1, 5)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ bos_token + messages[0].content }}{{ pad_token }}{{ eos_token }}", "<s>é<</s>"),
        ([{"name": "rag", "template": "a"}, {"name": "default", "template": "b"}], "b"),
        ("{{ strftime_now('%%') }}{% if tools is not none %}tools{% endif %}", "%"),
        ("{% for i in 'ab' %}{{ messages[0].content | tojson }}{% break %}{% endfor %}", '"é<"'),
        ("{% generation %}a {%- endgeneration %}", "a"),
    ],
)
def test_chat_templates(tmp_path, template, expected):
    config = {"chat_template": template, "bos_token": {"content": "<s>"}, "pad_token": None}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    assert generate.as_chat("é<", tmp_path) == expected


def test_a_template_in_its_own_file_comes_first_and_may_refuse(checkpoint):
    (checkpoint / "chat_template.jinja").write_text("{{ raise_exception('No users') }}")
    with pytest.raises(ValueError, match="No users"):
        generate.as_chat("hi", checkpoint)


@pytest.mark.slow
def test_decoding_with_the_cache_matches_a_full_pass(checkpoint):
    model, params = llama.load(checkpoint)
    prompt = [3, 1, 4]
    answer = list(llama.Decoder(model.apply, model.config).generate(params, prompt, 6))
    logits, _ = model.apply(params, np.array([prompt + answer]))
    assert logits[0, 2:-1].argmax(-1).tolist() == answer
    decoder = llama.Decoder(model.apply, model.config, int8_cache=True)
    assert list(decoder.generate(params, prompt, 6)) == answer


def test_generate_prints_size_and_divergence(checkpoint, capsys):
    generate.main(["--model", str(checkpoint), "--recipe=w8a8", "--prompt=HELLO", "--tokens=4"])
    name, _, kl, *_ = capsys.readouterr().out.splitlines()[-1].split()
    assert name == "w8a8" and 0 < float(kl) < 0.01


def test_variables_go_back_under_the_names_of_their_checkpoint(checkpoint):
    edit(checkpoint, attention_bias=True)
    tensors = llama.to_checkpoint(llama.load(checkpoint)[1])
    jax.tree.map(
        np.testing.assert_array_equal, tensors, load_file(checkpoint / "model.safetensors")
    )


@pytest.mark.slow
def test_generate_tunes_on_text_that_the_model_writes(checkpoint, capsys, monkeypatch):
    monkeypatch.setattr(generate, "TUNING_WINDOWS", 4)
    divergences = []
    for options in ([], ["--tune"]):
        generate.main(["--model", str(checkpoint), "--prompt=HELLO", "--tokens=16", *options])
        divergences.append(float(capsys.readouterr().out.splitlines()[-1].split()[2]))
    assert divergences[1] < divergences[0]
