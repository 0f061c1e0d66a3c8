"""The size and KL divergence of a language model under each preset, with no data."""

import argparse
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

import jaxquant as jq
from benchmarks import gpt2
from examples import llama, measure

PRESETS = ["w8", "w8a8", "w4a8", "nf4", "mxfp4"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file to measure KL on")
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a Llama or a GPT-2")
    parser.add_argument("--presets", nargs="+", default=PRESETS)
    parser.add_argument("--windows", type=int, default=32)
    args = parser.parse_args()

    folder = llama.fetch(args.model)
    if "gpt2" in args.model:
        fn, params = gpt2.apply, gpt2.load(folder)
    else:
        model, params = llama.load(folder)
        fn = model.apply
    windows = measure.read_windows(args.text, measure.load_tokenizer(folder), args.windows)[:, None]
    rivals, exact = {}, jax.jit(fn)
    for name in args.presets:
        apply = jq.quantized(fn, name)
        rivals[name] = jax.jit(apply), jq.convert(apply, params, windows[0]), []
    for window in tqdm(windows, "Measuring KL", leave=False):
        logits, _ = exact(params, window)
        for apply, stored, divergences in rivals.values():
            divergences.append(float(measure.kl_divergence(logits, apply(stored, window)[0])))
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    for name, (_, stored, divergences) in rivals.items():
        bits = 8 * measure.size_in_bytes(stored) / count
        print(f"{name:6} {bits:.2f} bits, KL {np.mean(divergences):.4f}")


if __name__ == "__main__":
    main()
