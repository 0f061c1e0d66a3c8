"""Decoding speed, size and KL divergence of a language model, beside float JAX and GGUF."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import gguf
import jax
import numpy as np
from tqdm import tqdm

import jaxquant as jq
from examples import llama, measure


def rounded_by_gguf(params: Any, kind: gguf.GGMLQuantizationType) -> Any:
    """Float weights with the values that GGUF's own code gives every matrix."""

    def round_matrix(path: Any, w: jax.Array) -> jax.Array:
        if w.ndim == 1:
            return w
        is_kernel = path[-1].key == "kernel"  # GGUF's blocks run along the last axis.
        rows = gguf.dequantize(gguf.quantize(np.asarray(w.T if is_kernel else w), kind), kind)
        return jax.numpy.asarray(rows.T if is_kernel else rows)

    return jax.tree.map_with_path(round_matrix, params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file to measure KL on")
    parser.add_argument("--model", default=llama.DEFAULT_MODEL)
    parser.add_argument("--recipes", nargs="+", default=["w4a8", "w8a8", "w4", "w8"])
    parser.add_argument("--tune-on", type=Path, help="a UTF-8 file; also tunes and searches on it")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    folder = llama.fetch(args.model)
    model, params = llama.load(folder)
    tokenizer = measure.load_tokenizer(folder)
    windows = measure.read_windows(args.text, tokenizer, args.windows)
    models = {"float32": (jax.jit(model.apply), params)}
    for recipe in args.recipes:
        apply = jq.quantized(model.apply, recipe)
        models[recipe] = apply, jq.convert(apply, params, windows[:1])
    if args.tune_on:
        apply, start = jq.quantized(model.apply, "w4a8"), time.perf_counter()
        batches = measure.read_windows(args.tune_on, tokenizer, 32)[:, None]
        models["w4a8 tuned"] = apply, jq.tune(apply, params, batches)
        print(f"Tuning took {time.perf_counter() - start:.0f} s.")
        apply = jq.quantized(
            model.apply, jq.search(model.apply, params, batches, bits_per_weight=5)
        )
        models["searched"] = apply, jq.convert(apply, params, windows[:1])

    decoders = {name: llama.Decoder(apply, model.config) for name, (apply, _) in models.items()}
    speeds = {name: [] for name in models}
    prompt = windows[0, :32].tolist()
    for _ in tqdm(range(args.rounds), "Decoding", leave=False):
        for name, (_, weights) in models.items():
            speeds[name].append(measure.tokens_per_second(decoders[name], weights, prompt, 96))

    float_apply = models["float32"][0]
    peer = float_apply, rounded_by_gguf(params, gguf.GGMLQuantizationType.Q4_0)
    divergences = {name: [] for name in [*list(models)[1:], "GGUF Q4_0"]}
    for window in tqdm(windows[:, None], "Measuring KL", leave=False):
        float_logits, _ = float_apply(params, window)
        for name, values in divergences.items():
            apply, weights = models.get(name, peer)
            values.append(float(measure.kl_divergence(float_logits, apply(weights, window)[0])))

    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    print(f"jax {jax.__version__}\n{'':10} {'bits':>6} {'KL':>7} {'tokens/s':>9} {'speed-up':>9}")
    for name, (_, weights) in models.items():
        bits, kl = 8 * measure.size_in_bytes(weights) / count, np.mean(divergences.get(name, 0))
        ratio = statistics.median(np.divide(speeds[name], speeds["float32"]))
        print(
            f"{name:10} {bits:6.2f} {kl:7.4f} {statistics.median(speeds[name]):9.1f} {ratio:8.2f}x"
        )
    print(f"{'GGUF Q4_0':17} {np.mean(divergences['GGUF Q4_0']):7.4f}")


if __name__ == "__main__":
    main()
