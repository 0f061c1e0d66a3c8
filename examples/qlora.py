"""Fine-tunes a 4-bit language model on a text, through low-rank adapters."""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from tqdm import tqdm, trange

import jaxquant as jq
from examples import llama, measure

README = Path(__file__).parents[1] / "README.md"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="Hugging Face name or folder")
    parser.add_argument("--text", type=Path, default=README, help="a UTF-8 file to learn")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rank", type=int, default=8)
    args = parser.parse_args(argv)

    folder = llama.fetch(args.model)
    model, params = llama.load(folder)
    windows = measure.read_windows(args.text, measure.load_tokenizer(folder), args.steps)[:, None]
    apply = jq.quantized(model.apply, "w4a8")
    qparams = jq.convert(apply, params, windows[0])
    del params

    @jax.jit
    def loss(weights: Any, tokens: Array) -> Array:
        logits, _ = apply(weights, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()

    adapters = jq.lora.init(qparams, jax.random.key(0), args.rank, patterns="**/self_attn/**")
    optimizer = optax.adam(2e-3)

    @jax.jit
    def step(adapters: Any, state: Any, qparams: Any, tokens: Array) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(lambda a: loss(jq.lora.attach(qparams, a), tokens))(
            adapters
        )
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(adapters, updates), state, value

    state = optimizer.init(adapters)
    for number in trange(args.steps, desc="Training", leave=False):
        adapters, state, value = step(adapters, state, qparams, windows[number % len(windows)])
        if number % 5 == 0:
            tqdm.write(f"step {number:3}  loss {value:.3f}")

    print(f"{'':10} {'size, MB':>9} {'loss':>7}")
    for name, weights in {
        "before": qparams,
        "adapters": jq.lora.attach(qparams, adapters),
        "merged": jq.lora.merge(qparams, adapters),
        "as int8": jq.lora.merge(qparams, adapters, jq.Spec("int8")),
    }.items():
        mean = np.mean([loss(weights, tokens) for tokens in windows[:8]])
        print(f"{name:10} {measure.size_in_bytes(weights) / 1e6:9.1f} {mean:7.3f}")


if __name__ == "__main__":
    main()
