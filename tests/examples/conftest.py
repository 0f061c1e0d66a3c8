import json

import numpy as np
import pytest
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
}
LAYER = {
    "input_layernorm": (32,),
    "post_attention_layernorm": (32,),
    "self_attn.q_proj": (32, 32),
    "self_attn.k_proj": (16, 32),
    "self_attn.v_proj": (16, 32),
    "self_attn.o_proj": (32, 32),
    "mlp.gate_proj": (64, 32),
    "mlp.up_proj": (64, 32),
    "mlp.down_proj": (32, 64),
}


@pytest.fixture
def checkpoint(tmp_path):
    """A tiny random Llama with an untied head, in Hugging Face's format."""
    shapes = {"model.embed_tokens": (48, 32), "model.norm": (32,), "lm_head": (48, 32)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in LAYER.items()}
    rng = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype("f2")
        for name, shape in shapes.items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    vocabulary = {chr(ord("A") + i): i for i in range(48)}
    files = {
        "config": CONFIG,
        "tokenizer": {
            "version": "1.0",
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        },
        "tokenizer_config": {"chat_template": "Q{{ messages[0]['content'] }}A"},
    }
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    return tmp_path
