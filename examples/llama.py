"""A Llama-architecture language model in Flax. It is an ordinary float model."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from huggingface_hub import snapshot_download
from jax import Array, lax

from jaxquant import KVCache, QArray, load_pretrained
from jaxquant.io import transpose

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# For each layer, the keys and values so far: `[batch, head, position, feature]`.
Cache = list[tuple[Array | KVCache, Array | KVCache]]

ACTIVATIONS = {
    "silu": nn.silu,
    "swish": nn.silu,
    "relu": nn.relu,
    "gelu": partial(nn.gelu, approximate=False),
    "gelu_new": nn.gelu,
    "gelu_pytorch_tanh": nn.gelu,
}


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
    activation: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    score_gain: float = 1.0


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: Array, start: Array, past: Any, rotation: Any) -> tuple[Array, Any]:
        c, (batch, length, _) = self.config, x.shape

        def heads(name: str, count: int) -> Array:
            y = nn.Dense(count * c.head_width, use_bias=c.attention_bias, name=name)(x)
            return y.reshape(batch, length, count, c.head_width).swapaxes(1, 2)

        q = rotate(heads("q_proj", c.heads), *rotation)
        k = rotate(heads("k_proj", c.kv_heads), *rotation)
        v = heads("v_proj", c.kv_heads)
        if past is not None:
            past, (k, v) = zip(*(remember(*pair, start) for pair in zip(past, (k, v))))

        # Several query heads share each key head.
        q = q.reshape(batch, c.kv_heads, -1, length, c.head_width)
        scores = jnp.einsum("bhgqd,bhkd->bhgqk", q, k) * (c.score_gain * c.head_width**-0.5)
        is_visible = jnp.arange(k.shape[2]) <= start + jnp.arange(length)[:, None]
        attention = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
        y = attention.reshape(batch, c.kv_heads, -1, k.shape[2]) @ v
        y = y.reshape(batch, c.heads, length, -1).swapaxes(1, 2).reshape(batch, length, -1)
        return nn.Dense(c.width, use_bias=c.attention_bias, name="o_proj")(y), past or (k, v)


class FeedForward(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense = partial(nn.Dense, use_bias=self.config.mlp_bias)
        gate = ACTIVATIONS[self.config.activation](dense(self.config.hidden, name="gate_proj")(x))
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
    generation = read_json(folder / "generation_config.json")
    config = read_config(read_json(folder / "config.json"), generation)
    whole = folder / "model.safetensors"
    tensors = {
        name.removeprefix("model."): tensor
        for name, tensor in load_pretrained(whole if whole.exists() else folder).items()
        if not name.endswith(".inv_freq")
    }
    if any(isinstance(tensor, QArray) for tensor in tensors.values()):
        raise ValueError(f"{folder} is already quantized. This example starts from float weights.")
    if config.tied and "lm_head.weight" in tensors:
        # As in transformers, the tied matrix may have either name, and two that differ stay two.
        head = tensors["lm_head.weight"]
        if jnp.array_equal(head, tensors.setdefault("embed_tokens.weight", head)):
            del tensors["lm_head.weight"]
        else:
            config = replace(config, tied=False)
    if odd := min(tensors.keys() ^ tensor_names(config), default=None):
        fault = "holds {}, which is no" if odd in tensors else "lacks {}, which is"
        raise ValueError(f"{folder} {fault.format(odd)} part of the model in its config.json.")

    params = {}
    for name in list(tensors):
        *path, kind = name.replace("layers.", "layers_").split(".")
        tensor = tensors.pop(name)
        if kind == "weight":
            kind = "scale" if tensor.ndim == 1 else "embedding" if "embed" in path[-1] else "kernel"
        params[*path, kind] = (tensor.T if kind == "kernel" else tensor).astype(jnp.float32)
    return Llama(config), {"params": unflatten_dict(params)}


def to_checkpoint(variables: dict[str, Any]) -> dict[str, Any]:
    """Float or stored variables under Hugging Face's names, as `jq.save_pretrained` takes them."""
    tensors = {}
    for (*path, kind), tensor in flatten_dict(variables["params"]).items():
        layer = ".".join(path).replace("layers_", "layers.")
        layer = layer if layer == "lm_head" else f"model.{layer}"
        name = f"{layer}.{'bias' if kind == 'bias' else 'weight'}"
        tensors[name] = transpose(tensor) if kind == "kernel" else tensor
    return tensors


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the checkpoint has no such file."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def tensor_names(c: Config) -> set[str]:
    """What a checkpoint of this model must hold."""
    has_bias = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), False)
    has_bias |= {f"self_attn.{x}_proj": c.attention_bias for x in "qkvo"}
    has_bias |= {f"mlp.{x}_proj": c.mlp_bias for x in ("gate", "up", "down")}
    layer = [f"{name}.weight" for name in has_bias]
    layer += [f"{name}.bias" for name in has_bias if has_bias[name]]
    names = {f"layers.{i}.{name}" for i in range(c.layers) for name in layer}
    return names | {"embed_tokens.weight", "norm.weight", *([] if c.tied else ["lm_head.weight"])}


def read_config(c: dict[str, Any], generation: dict[str, Any]) -> Config:
    """From `config.json` and `generation_config.json`, with the defaults of transformers."""
    if (family := c.get("model_type")) != "llama":
        raise ValueError(f"Expected a config.json with the model_type 'llama', got {family!r}.")
    if (activation := c.get("hidden_act", "silu")) not in ACTIVATIONS:
        raise ValueError(f"hidden_act {activation!r} is not one of {', '.join(ACTIVATIONS)}.")
    head_width = c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
    frequencies, amplitude = rotary_embedding(c, head_width)
    stops = [c.get("eos_token_id", 2), generation.get("eos_token_id")]
    return Config(
        vocabulary=c["vocab_size"],
        width=c["hidden_size"],
        hidden=c["intermediate_size"],
        layers=c["num_hidden_layers"],
        heads=c["num_attention_heads"],
        kv_heads=c.get("num_key_value_heads") or c["num_attention_heads"],
        head_width=head_width,
        frequencies=tuple(frequencies.tolist()),
        epsilon=c.get("rms_norm_eps", 1e-6),
        tied=c.get("tie_word_embeddings", False),
        stop_tokens=tuple(sorted(set(jax.tree.leaves(stops)))),  # Each is None, one or a list.
        activation=activation,
        attention_bias=bool(c.get("attention_bias")),
        mlp_bias=bool(c.get("mlp_bias")),
        score_gain=amplitude**2,
    )


def rotary_embedding(c: dict[str, Any], head_width: int) -> tuple[np.ndarray, float]:
    """The frequencies, and the factor that queries and keys each gain."""
    rope = c | (c.get("rope_scaling") or c.get("rope_parameters") or {})
    if (part := rope.get("partial_rotary_factor") or 1) != 1:
        raise ValueError(f"A partial_rotary_factor of {part} is not supported, only 1.")
    base = float(rope.get("rope_theta") or 10_000)
    frequencies = base ** -(np.arange(0, head_width, 2) / head_width)
    kind = rope.get("rope_type") or rope.get("type", "default")
    if kind == "default":
        return frequencies, 1.0
    if kind not in ("linear", "llama3", "yarn"):
        raise ValueError(f"Rotary scaling {kind!r} is not supported, only linear, llama3 and yarn.")

    # Llama 3 and YaRN slow only the frequencies that turn few times in the original context.
    factor, kept, amplitude = rope["factor"], 0.0, 1.0
    context = rope.get("original_max_position_embeddings") or c.get("max_position_embeddings", 2048)
    if kind == "llama3":
        turns = frequencies * context / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    if kind == "yarn":
        turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
        first, last = head_width / 2 * np.log(context / (2 * np.pi * turns)) / np.log(base)
        if rope.get("truncate", True):
            first, last = np.floor(first), np.ceil(last)
        ramp = [max(first, 0), min(last, head_width - 1)]
        kept = np.interp(np.arange(len(frequencies)), ramp, [1, 0])
        weights = rope.get("mscale"), rope.get("mscale_all_dim")
        gains = 1 + 0.1 * np.log(max(factor, 1)) * np.array(weights if all(weights) else (1, 0))
        amplitude = float(rope.get("attention_factor") or gains[0] / gains[1])
    return frequencies * (kept + (1 - kept) / factor), amplitude
