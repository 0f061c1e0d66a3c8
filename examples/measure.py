"""The measures that examples and benchmarks print."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tokenizers import CompiledTokenizer, Tokenizer

from examples.llama import Decoder

WINDOW = 256


def load_tokenizer(folder: Path) -> CompiledTokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json")).compile()


def read_windows(path: Path, tokenizer: CompiledTokenizer, count: int) -> np.ndarray:
    """Up to `count` windows of tokens from a UTF-8 file, spread evenly over it."""
    tokens = np.asarray(tokenizer.encode(path.read_text(encoding="utf-8-sig")).ids, np.int32)
    if not len(tokens):
        raise ValueError(f"{path} holds no text.")
    length = min(WINDOW, len(tokens))
    windows = tokens[: len(tokens) // length * length].reshape(-1, length)
    return windows[:: max(len(windows) // count, 1)][:count]


def size_in_bytes(params: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(params))


@jax.jit
def kl_divergence(float_logits: Array, logits: Array) -> Array:
    """The mean over positions, in nats, of KL(float model || other model)."""
    p, q = jax.nn.log_softmax(float_logits), jax.nn.log_softmax(logits)
    return (jnp.exp(p) * (p - q)).sum(-1).mean()


def agreement(float_logits: np.ndarray, logits: np.ndarray) -> float:
    """The share of examples in which both models pick the same class."""
    return float((float_logits.argmax(-1) == logits.argmax(-1)).mean())


def tokens_per_second(decoder: Decoder, params: Any, prompt: Sequence[int], count: int) -> float:
    """The speed of decoding after the prompt's pass and the first step, which may compile."""
    tokens = decoder.generate(params, prompt, count + 2)
    next(tokens), next(tokens)
    return count / seconds(lambda: list(tokens))


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start
