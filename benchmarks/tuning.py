"""The KL divergence of a quantized language model, plainly rounded and tuned, on several texts."""

import argparse
import resource
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

import jaxquant as jq
from benchmarks import gpt2
from examples import llama, measure
from jaxquant.tuning.tune import METHODS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tune_on", type=Path, help="a UTF-8 file")
    parser.add_argument("texts", type=Path, nargs="+", help="UTF-8 files to measure KL on")
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a Llama or a GPT-2")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--layers-only", action="store_true", help="float embeddings and inputs")
    parser.add_argument("--bits", type=int, default=4, help="in the place of w4a8's four")
    parser.add_argument("--windows", type=int, default=32, help="how many of each text to measure")
    parser.add_argument("--tuning-windows", type=int, default=32, help="how many to tune on")
    args = parser.parse_args()

    folder = llama.fetch(args.model)
    if "gpt2" in args.model:
        fn, params, table = gpt2.apply, gpt2.load(folder), "wte/*"
    else:
        model, params = llama.load(folder)
        fn, table = model.apply, "**/embedding"
    recipe = jq.preset("w4a8")
    recipe = replace(recipe, weights=replace(recipe.weights, format=f"int{args.bits}"))
    if args.layers_only:
        recipe = jq.Recipe(recipe.weights, rules=[(table, None)])
    apply = jq.quantized(fn, recipe)
    tokenizer = measure.load_tokenizer(folder)
    batches = measure.read_windows(args.tune_on, tokenizer, args.tuning_windows)[:, None]

    start, busy = time.perf_counter(), time.process_time()
    tuned = jq.tune(apply, params, batches, methods=args.methods)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    seconds, busy = time.perf_counter() - start, time.process_time() - busy
    print(f"Tuning took {seconds:.0f} s, {busy:.0f} s of processor time and {gigabytes:.1f} GB.")
    print(f"{jq.report(apply, tuned, batches[0]).bits_per_weight:.2f} bits a weight.")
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
