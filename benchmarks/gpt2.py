"""GPT-2 as a plain function of its checkpoint: a second family to measure tuning on."""

from pathlib import Path
from typing import Any

import jax
from jax import Array
from safetensors.flax import load_file

HEAD_WIDTH = 64


def load(folder: Path) -> dict[str, Array]:
    tensors = load_file(folder / "model.safetensors")
    # Each layer's causal mask is saved too.
    return {
        name.removeprefix("transformer.").replace(".", "/"): tensor
        for name, tensor in tensors.items()
        if tensor.ndim < 4
    }


def apply(params: dict[str, Array], tokens: Array) -> tuple[Array, Any]:
    def dense(name: str, x: Array) -> Array:
        return x @ params[f"{name}/weight"] + params[f"{name}/bias"]

    def norm(name: str, x: Array) -> Array:
        return jax.nn.standardize(x) * params[f"{name}/weight"] + params[f"{name}/bias"]

    x = params["wte/weight"][tokens] + params["wpe/weight"][: tokens.shape[1]]
    for layer in (f"h/{i}" for i in range(sum(name.endswith("ln_1/bias") for name in params))):
        heads = dense(f"{layer}/attn/c_attn", norm(f"{layer}/ln_1", x))
        heads = heads.reshape(*tokens.shape, 3, -1, HEAD_WIDTH)
        y = jax.nn.dot_product_attention(*jax.numpy.unstack(heads, axis=2), is_causal=True)
        x += dense(f"{layer}/attn/c_proj", y.reshape(x.shape))
        y = jax.nn.gelu(dense(f"{layer}/mlp/c_fc", norm(f"{layer}/ln_2", x)))
        x += dense(f"{layer}/mlp/c_proj", y)
    return norm("ln_f", x) @ params["wte/weight"].T, None
