"""The KL divergence of a 4-bit language model, plainly rounded and tuned, on several texts."""

import argparse
import resource
import time
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

import jaxquant as jq
from benchmarks import gpt2
from examples import llama, measure
from jaxquant.recipe import PRESETS
from jaxquant.tuning.tune import METHODS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tune_on", type=Path, help="a UTF-8 file")
    parser.add_argument("texts", type=Path, nargs="+", help="UTF-8 files to measure KL on")
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a Llama or a GPT-2")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--layers-only", action="store_true", help="w4, with float embeddings")
    parser.add_argument("--windows", type=int, default=32, help="how many of each text to measure")
    args = parser.parse_args()

    folder = llama.fetch(args.model)
    if "gpt2" in args.model:
        fn, params, table = gpt2.apply, gpt2.load(folder), "wte/*"
    else:
        model, params = llama.load(folder)
        fn, table = model.apply, "**/embedding"
    layers_only = jq.Recipe(PRESETS["w4"].weights, rules=[(table, None)])
    apply = jq.quantized(fn, layers_only if args.layers_only else "w4a8")
    tokenizer = measure.load_tokenizer(folder)
    batches = measure.read_windows(args.tune_on, tokenizer, 32)[:, None]

    start = time.perf_counter()
    tuned = jq.tune(apply, params, batches, methods=args.methods)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"Tuning took {time.perf_counter() - start:.0f} s and {gigabytes:.1f} GB.")
    rivals, exact = (jq.convert(apply, params, batches[0]), tuned), jax.jit(fn)
    for text in args.texts:
        divergences = []
        for window in tqdm(
            measure.read_windows(text, tokenizer, args.windows)[:, None], leave=False
        ):
            logits, _ = exact(params, window)
            divergences.append([measure.kl_divergence(logits, apply(p, window)[0]) for p in rivals])
        print("{}: plain {:.4f}, tuned {:.4f}".format(text.name, *np.mean(divergences, axis=0)))


if __name__ == "__main__":
    main()
