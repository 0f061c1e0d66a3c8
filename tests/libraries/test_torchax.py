import jax
import numpy as np
import pytest
import torch
import torchax
import transformers
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE

import jaxquant as jq
from tests.libraries.checks import assert_nearly_greedy

IDS = np.random.default_rng(0).integers(0, 100, (4, 4, 32), np.int32)


def test_the_page_generates_what_the_float_model_does(run_section):
    page = run_section("PyTorch, through torchax")
    logits = page["model"](page["tokens"]).logits.detach()
    assert_nearly_greedy(page["tokens"][0], logits[0], prompt_length=page["ids"].size)
    assert page["run"]._cache_size() == 2


@pytest.fixture
def granite(monkeypatch):
    """A small mixture of experts. Its class gets its own `forward` back after the test."""
    monkeypatch.setattr(GraniteMoeMoE, "forward", GraniteMoeMoE.forward)
    torch.manual_seed(0)
    config = transformers.GraniteMoeConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_local_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.3,
    )
    return transformers.GraniteMoeForCausalLM(config).eval()


def test_the_pages_experts_match_granites_and_can_be_tuned(granite, run_section):
    expected = granite(torch.tensor(IDS[0])).logits.detach().numpy()
    run_section("A mixture of experts")
    weights, fn = torchax.extract_jax(granite)

    def forward(weights, ids):
        return fn(weights, (ids,), {"use_cache": False}).logits

    np.testing.assert_allclose(jax.jit(forward)(weights, IDS[0]), expected, atol=1e-4)

    recipe = jq.Recipe(rules=[("*_linear.weight", jq.Spec("int4"))])
    apply = jq.quantized(forward, recipe)
    plain, tuned = jq.convert(apply, weights, IDS[0]), jq.tune(apply, weights, IDS[1:])
    rows = [row for row in jq.report(apply, tuned, IDS[0]).rows if row.weights]
    assert len(rows) == 2 and not any("dequantized" in row.note for row in rows)
    plain_error, tuned_error = (np.var(apply(w, IDS[0]) - expected) for w in (plain, tuned))
    assert tuned_error < plain_error


def test_a_module_in_the_place_of_a_function_says_what_to_do():
    with pytest.raises(TypeError, match=r"torchax\.extract_jax"):
        jq.quantized(torch.nn.Linear(4, 4), "w8")
