"""Quantizes a pretrained language model in three lines, and compares it with the float one."""

import argparse
import itertools
import json
import re
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jinja2.sandbox import SandboxedEnvironment
from tqdm import tqdm

import jaxquant as jq
from examples import llama, measure

TUNING_WINDOWS = 32


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="Hugging Face name or folder")
    parser.add_argument("--recipe", default="w4a8", help="w8, w4, w8a8 or w4a8")
    parser.add_argument("--prompt", default="Explain why the sky is blue.")
    parser.add_argument("--tokens", type=int, default=96, help="the most tokens to generate")
    parser.add_argument("--text", type=Path, help="a UTF-8 file for KL; else the float answer")
    parser.add_argument("--tune", action="store_true", help="tune on text that the model writes")
    args = parser.parse_args(argv)
    if args.tokens < 1:
        parser.error(f"--tokens must be at least 1, got {args.tokens}")

    folder = llama.fetch(args.model)
    model, params = llama.load(folder)
    tokenizer = measure.load_tokenizer(folder)
    chat = as_chat(args.prompt, folder)
    prompt = list(tokenizer.encode(chat or args.prompt, add_special_tokens=not chat).ids)
    windows = args.text and measure.read_windows(args.text, tokenizer, count=8)

    apply = jq.quantized(model.apply, args.recipe)
    if args.tune:
        # The chat template up to the user's words, which the model then makes up.
        opening = (as_chat("\0", folder) or "").partition("\0")[0]
        text = write_text(model, params, tokenizer.encode(opening, add_special_tokens=False).ids)
        qparams = jq.tune(apply, params, text[:, None])
    else:
        qparams = jq.convert(apply, params, np.array([prompt]))
    decoder = llama.Decoder(apply, model.config)

    float_decoder = llama.Decoder(model.apply, model.config)
    runs = {"float32": (float_decoder, params), args.recipe: (decoder, qparams)}
    answers, speeds = {}, {}
    for name, (each, weights) in tqdm(runs.items(), "Compiling and decoding", leave=False):
        tokens = each.generate(weights, prompt, args.tokens + 2)
        answer = itertools.takewhile(lambda token: token not in model.config.stop_tokens, tokens)
        answers[name] = list(itertools.islice(answer, args.tokens))
        speeds[name] = measure.tokens_per_second(each, weights, prompt, args.tokens)
        tqdm.write(f"[{name}] {tokenizer.decode(answers[name])}\n")

    float_apply, divergences = jax.jit(model.apply), []
    windows = np.array([prompt + answers["float32"]]) if windows is None else windows
    for window in tqdm(windows[:, None], "Measuring KL", leave=False):
        logits = float_apply(params, window)[0], apply(qparams, window)[0]
        divergences.append(measure.kl_divergence(*logits))

    print(f"{'':8} {'size, MB':>9} {'KL':>8} {'tokens/s':>9} {'speed-up':>9}")
    for (name, (_, weights)), kl in zip(runs.items(), (0, np.mean(divergences))):
        size, speed = measure.size_in_bytes(weights) / 1e6, speeds[name]
        print(f"{name:8} {size:9.1f} {kl:8.4f} {speed:9.1f} {speed / speeds['float32']:8.1f}x")


def write_text(model: llama.Llama, params: dict, opening: Sequence[int]) -> np.ndarray:
    """Samples windows of tokens. Half start with `opening`, and the rest with a random token."""
    c = model.config

    @jax.jit(donate_argnames="cache")
    def step(params: dict, tokens: Array, cache: llama.Cache, at: int) -> tuple[Array, llama.Cache]:
        logits, cache = model.apply(params, tokens[:, None], cache, at)
        return jax.random.categorical(jax.random.key(at), logits[:, 0]), cache

    text = np.random.default_rng(0).integers(
        c.vocabulary, size=(TUNING_WINDOWS, measure.WINDOW), dtype=np.int32
    )
    shape = (TUNING_WINDOWS, c.kv_heads, measure.WINDOW, c.head_width)
    cache = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(c.layers)]
    for at in tqdm(range(measure.WINDOW - 1), "Writing text to tune on", leave=False):
        if at < len(opening):
            text[::2, at] = opening[at]
        text[:, at + 1], cache = step(params, text[:, at].copy(), cache, at)
    return text


def as_chat(prompt: str, folder: Path) -> str | None:
    """The prompt in the checkpoint's chat template, if it has one."""
    config = llama.read_json(folder / "tokenizer_config.json")
    file = folder / "chat_template.jinja"
    template = file.read_text(encoding="utf-8") if file.exists() else config.get("chat_template")
    if not template:
        return None
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}
    if isinstance(template, dict) and not (template := template.get("default")):
        raise ValueError(f"{folder} has several chat templates, and none is called 'default'.")

    if "added_tokens_decoder" not in config:  # Older checkpoints keep their special tokens apart.
        config |= llama.read_json(folder / "special_tokens_map.json")
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return render(template, special_tokens, [{"role": "user", "content": prompt}])


def render(template: str, special_tokens: dict[str, str], messages: list[dict[str, str]]) -> str:
    """Gives a chat template the variables, functions and tags that transformers does."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(f"The chat template refuses the prompt: {message}")

    extensions = ["jinja2.ext.loopcontrols"]
    jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    jinja.globals.update(raise_exception=refuse, strftime_now=time.strftime)
    jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML.
    # A `generation` block only marks the assistant's text for training, so `with` can stand in.
    template = re.sub(r"({%[-+]?\s*(?:end)?)generation\b", r"\1with", template)
    return jinja.from_string(template).render(
        special_tokens, messages=messages, tools=None, documents=None, add_generation_prompt=True
    )


if __name__ == "__main__":
    main()
