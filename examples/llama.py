"""A Llama-architecture language model in Flax. It is an ordinary float model."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from huggingface_hub import snapshot_download
from jax import Array, lax
from safetensors.flax import load_file

from jaxquant import KVCache

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# For each layer, the keys and values so far: `[batch, head, position, feature]`.
Cache = list[tuple[Array | KVCache, Array | KVCache]]


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    frequencies: tuple[float, ...]
    epsilon: float = 1e-5
    tied: bool = True
    stop_tokens: tuple[int, ...] = ()


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: Array, start: Array, past: Any, rotation: Any) -> tuple[Array, Any]:
        c, (batch, length, _) = self.config, x.shape

        def heads(name: str, count: int) -> Array:
            y = nn.Dense(count * c.head_width, use_bias=False, name=name)(x)
            return y.reshape(batch, length, count, c.head_width).swapaxes(1, 2)

        q = rotate(heads("q_proj", c.heads), *rotation)
        k = rotate(heads("k_proj", c.kv_heads), *rotation)
        v = heads("v_proj", c.kv_heads)
        if past is not None:
            past, (k, v) = zip(*(remember(*pair, start) for pair in zip(past, (k, v))))

        # Several query heads share each key head.
        q = q.reshape(batch, c.kv_heads, -1, length, c.head_width)
        scores = jnp.einsum("bhgqd,bhkd->bhgqk", q, k) * c.head_width**-0.5
        is_visible = jnp.arange(k.shape[2]) <= start + jnp.arange(length)[:, None]
        attention = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
        y = attention.reshape(batch, c.kv_heads, -1, k.shape[2]) @ v
        y = y.reshape(batch, c.heads, length, -1).swapaxes(1, 2).reshape(batch, length, -1)
        return nn.Dense(c.width, use_bias=False, name="o_proj")(y), past or (k, v)


class FeedForward(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense = partial(nn.Dense, use_bias=False)
        gate = nn.silu(dense(self.config.hidden, name="gate_proj")(x))
        up = dense(self.config.hidden, name="up_proj")(x)
        return dense(self.config.width, name="down_proj")(gate * up)


class Layer(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: Array, start: Array, past: Any, rotation: Any) -> tuple[Array, Any]:
        norm = partial(nn.RMSNorm, self.config.epsilon)
        attention = Attention(self.config, name="self_attn")
        y, past = attention(norm(name="input_layernorm")(x), start, past, rotation)
        x += y
        x += FeedForward(self.config, name="mlp")(norm(name="post_attention_layernorm")(x))
        return x, past


class Llama(nn.Module):
    config: Config

    @nn.compact
    def __call__(
        self, tokens: Array, cache: Cache | None = None, start: Any = 0
    ) -> tuple[Array, Cache]:
        """The logits after each token or, given a cache that is full up to `start`, the last."""
        c = self.config
        embed = nn.Embed(c.vocabulary, c.width, name="embed_tokens")
        angles = (start + jnp.arange(tokens.shape[1]))[:, None] * jnp.array(c.frequencies)
        rotation = jnp.cos(angles)[:, None], jnp.stack([-jnp.sin(angles), jnp.sin(angles)], 1)
        x, new_cache = embed(tokens), []
        for i in range(c.layers):
            x, past = Layer(c, name=f"layers_{i}")(x, start, cache and cache[i], rotation)
            new_cache.append(past)
        x = nn.RMSNorm(c.epsilon, name="norm")(x if cache is None else x[:, -1:])
        head = embed.attend if c.tied else nn.Dense(c.vocabulary, use_bias=False, name="lm_head")
        return head(x), new_cache


def remember(past: Any, new: Array, start: Array) -> tuple[Any, Array]:
    """The keys or values with the new ones written in: as they are kept, and as floats."""
    if isinstance(past, KVCache):
        past = past.update(new, start, axis=2)
        return past, past.read()
    past = lax.dynamic_update_slice_in_dim(past, new, start, axis=2)
    return past, past


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    halves = x.reshape(*x.shape[:-1], 2, -1)
    return (halves * cos + halves[..., ::-1, :] * sin).reshape(x.shape)


class Decoder:
    """Greedy decoding with a KV cache, for any function with the signature of `Llama.apply`."""

    def __init__(self, apply: Callable[..., Any], config: Config, int8_cache: bool = False) -> None:
        def step(params: Any, tokens: Array, cache: Cache, start: Array) -> tuple[Array, Cache]:
            logits, cache = apply(params, tokens, cache, start)
            return logits.argmax(-1), cache

        self.config, self._step = config, jax.jit(step, donate_argnames="cache")
        self._empty = KVCache.zeros if int8_cache else jnp.zeros

    def generate(self, params: Any, prompt: Sequence[int], count: int) -> Iterator[int]:
        c = self.config
        shape = (1, c.kv_heads, len(prompt) + count, c.head_width)
        cache = [(self._empty(shape), self._empty(shape)) for _ in range(c.layers)]
        tokens, cache = self._step(params, jnp.array([prompt]), cache, 0)
        for start in range(len(prompt), len(prompt) + count - 1):
            # The next step is queued before this one's token is awaited, which hides its dispatch.
            ready, (tokens, cache) = tokens, self._step(params, tokens, cache, start)
            yield ready.item()
        yield tokens.item()


def fetch(name: str) -> Path:
    """The folder of a checkpoint: `name` itself, or a download from Hugging Face."""
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))


def load(folder: Path) -> tuple[Llama, dict[str, Any]]:
    """The model and its float32 variables, from a checkpoint in Hugging Face's format."""
    config = read_config(json.loads((folder / "config.json").read_bytes()))
    params = {}
    for file in sorted(folder.glob("model*.safetensors")):
        for name, tensor in load_file(file).items():
            *path, kind = name.removeprefix("model.").replace("layers.", "layers_").split(".")
            if kind == "inv_freq" or (path == ["lm_head"] and config.tied):
                continue
            if kind != "weight":
                raise ValueError(f"{file} holds {name}, which a Llama model does not have.")
            kind = "scale" if tensor.ndim == 1 else "embedding" if "embed" in path[-1] else "kernel"
            params[*path, kind] = (tensor.T if kind == "kernel" else tensor).astype(jnp.float32)
    if not params:
        raise FileNotFoundError(f"{folder} holds no model*.safetensors file.")
    return Llama(config), {"params": unflatten_dict(params)}


def read_config(c: dict[str, Any]) -> Config:
    if c.get("model_type") != "llama":
        raise ValueError(
            f"Expected a checkpoint of model_type 'llama', got {c.get('model_type')!r}."
        )
    head_width = c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
    return Config(
        vocabulary=c["vocab_size"],
        width=c["hidden_size"],
        hidden=c["intermediate_size"],
        layers=c["num_hidden_layers"],
        heads=c["num_attention_heads"],
        kv_heads=c.get("num_key_value_heads") or c["num_attention_heads"],
        head_width=head_width,
        frequencies=tuple(rotary_frequencies(c, head_width).tolist()),
        epsilon=c["rms_norm_eps"],
        tied=c.get("tie_word_embeddings", False),
        stop_tokens=tuple(np.ravel(c.get("eos_token_id", ())).tolist()),
    )


def rotary_frequencies(c: dict[str, Any], head_width: int) -> np.ndarray:
    rope = c.get("rope_parameters") or c.get("rope_scaling") or {}
    base = rope.get("rope_theta") or c.get("rope_theta", 10_000)
    frequencies = float(base) ** -(np.arange(0, head_width, 2) / head_width)
    kind = rope.get("rope_type") or rope.get("type", "default")
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / rope["factor"]
    if kind != "llama3":
        raise ValueError(f"Rotary scaling {kind!r} is not supported; 'linear' and 'llama3' are.")
    # Llama 3 slows the frequencies that turn few times in its original context.
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return frequencies * (kept + (1 - kept) / rope["factor"])
