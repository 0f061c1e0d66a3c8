"""What an int8 KV cache costs a language model in KL divergence, and gains it in speed."""

import argparse
import statistics
from pathlib import Path

import jax
import jax.numpy as jnp
from tqdm import tqdm

import jaxquant as jq
from examples import llama, measure

STRIDE, STEPS = 16, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file to measure KL on")
    parser.add_argument("--model", default=llama.DEFAULT_MODEL)
    parser.add_argument("--context", type=int, default=2048, help="the tokens in it when timing")
    args = parser.parse_args()

    folder = llama.fetch(args.model)
    model, params = llama.load(folder)
    windows = measure.read_windows(args.text, measure.load_tokenizer(folder), 8)
    c, run, divergences = model.config, jax.jit(model.apply), []
    empty = jq.KVCache.zeros((1, c.kv_heads, windows.shape[1], c.head_width))
    for window in tqdm(windows[:, None], "Measuring KL", leave=False):
        expected, cache = run(params, window)[0], [(empty, empty)] * c.layers
        for end in range(STRIDE, window.size + 1, STRIDE):
            logits, cache = run(params, window[:, end - STRIDE : end], cache, end - STRIDE)
            divergences.append(measure.kl_divergence(expected[:, end - 1 : end], logits))
    print(f"jax {jax.__version__}\nKL of the cache alone: {jnp.array(divergences).mean():.5f}")

    apply, prompt = jq.quantized(model.apply, "w4a8"), [0] * (args.context - STEPS - 2)
    stored = jq.convert(apply, params, windows[:1])
    rivals = {
        "float32": (llama.Decoder(model.apply, c), params),
        "w4a8": (llama.Decoder(apply, c), stored),
        "w4a8, int8 cache": (llama.Decoder(apply, c, int8_cache=True), stored),
    }
    speeds = {name: [] for name in rivals}
    for _ in tqdm(range(3), "Decoding", leave=False):
        for name, (decoder, weights) in rivals.items():
            speeds[name].append(measure.tokens_per_second(decoder, weights, prompt, STEPS))
    for name, values in speeds.items():
        print(f"{name:18} {statistics.median(values):6.1f} tokens/s")


if __name__ == "__main__":
    main()
