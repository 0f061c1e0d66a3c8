"""Llama as other libraries implement it, unchanged, behind one signature."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Llama(NamedTuple):
    """`step(params, tokens, cache, start)` gives the last token's logits and the new cache."""

    step: Callable[..., Any]
    params: Any
    empty_cache: Callable[[int], Any]


def in_flax(folder: Path) -> Llama:
    """The Flax Linen model of transformers."""
    from transformers import FlaxLlamaModel

    model = FlaxLlamaModel.from_pretrained(folder)

    def step(params: Any, tokens: jax.Array, cache: Any, start: jax.Array) -> Any:
        positions = start + jnp.arange(tokens.shape[1])[None]
        result = model(tokens, cache["mask"], positions, params, cache["past"])
        logits = result.last_hidden_state[:, -1] @ params["embed_tokens"]["embedding"].T
        return logits, cache | {"past": result.past_key_values}

    def empty_cache(length: int) -> Any:
        shapes = jax.eval_shape(lambda: model.init_cache(1, length))
        return {"past": jax.tree.map(jnp.zeros_like, shapes), "mask": jnp.ones((1, length), "i4")}

    return Llama(step, jax.tree.map(lambda w: jnp.asarray(w, "f4"), model.params), empty_cache)


def in_torch(folder: Path) -> Llama:
    """The PyTorch model of transformers, through torchax."""
    import torch
    import torchax
    from torchax.interop import jax_view, torch_view
    from transformers import LlamaForCausalLM, StaticCache

    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    config, environment = model.config, torchax.default_env()
    weights = dict([*model.named_parameters(), *model.named_buffers()])

    def step(params: Any, tokens: jax.Array, cache: Any, start: jax.Array) -> Any:
        with environment:
            past = StaticCache(config, cache[0][0].shape[2])
            for layer, pair in zip(past.layers, torch_view(cache)):
                (layer.keys, layer.values), layer.is_initialized = pair, True
            positions = torch_view(start + jnp.arange(tokens.shape[1]))
            options = {"past_key_values": past, "cache_position": positions, "logits_to_keep": 1}
            result = torch.func.functional_call(
                model, torch_view(params), torch_view(tokens), options
            )
            return jax_view((result.logits[:, 0], [(x.keys, x.values) for x in past.layers]))

    def empty_cache(length: int) -> Any:
        shape = 1, config.num_key_value_heads, length, config.head_dim
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config.num_hidden_layers)]

    return Llama(step, {k: jnp.asarray(w.detach()) for k, w in weights.items()}, empty_cache)


def in_keras(folder: Path) -> Llama:
    """The model of KerasHub, whose cache is one array for all layers."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    import keras_hub

    backbone = keras_hub.models.Llama3Backbone.from_preset(str(folder), dtype="float32")
    model = keras_hub.models.Llama3CausalLM(backbone)

    def step(params: Any, tokens: jax.Array, cache: Any, start: jax.Array) -> Any:
        with keras.StatelessScope(list(zip(model.weights, params))):
            _, hidden, cache = model.call_with_cache(tokens, cache, start)
            return backbone.token_embedding(hidden[:, -1], reverse=True), cache

    def empty_cache(length: int) -> Any:
        heads = backbone.num_key_value_heads, backbone.hidden_dim // backbone.num_query_heads
        return jnp.zeros((1, backbone.num_layers, 2, length, *heads))

    return Llama(step, [w.value for w in model.weights], empty_cache)


IMPLEMENTATIONS = {"flax": in_flax, "torch": in_torch, "keras": in_keras}
