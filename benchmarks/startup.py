"""What a language model costs before decoding: converting, the first call, and the prompt."""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxquant as jq
from benchmarks.timing import print_ratios, race
from examples import llama, measure

PROMPT = np.arange(128, dtype=np.int32)[None]


def megabytes(field: str) -> float:
    """Of this process's memory, on Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1e3


def first_call(name: str, recipe: str | None, cache: str) -> float:
    """Milliseconds, in a process that has run nothing but `convert`."""
    os.environ["JAXQUANT_CACHE"] = cache
    model, params = llama.load(llama.fetch(name))
    apply = jq.quantized(model.apply, recipe) if recipe else model.apply
    params = jq.convert(apply, params, PROMPT[:, :1]) if recipe else params
    jax.block_until_ready(params)
    return 1e3 * measure.seconds(partial(jax.jit(apply), params, PROMPT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL)
    parser.add_argument("--recipe", default="w4a8")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    firsts = {"float32": None, "no kernels cached": args.recipe, "kernels cached": args.recipe}
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        times = {
            k: pool.submit(first_call, args.model, r, cache).result() for k, r in firsts.items()
        }
    print_ratios(f"jax {jax.__version__}\nFirst call", times)

    model, params = llama.load(llama.fetch(args.model))
    apply, _ = jq.quantized(model.apply, args.recipe), jax.block_until_ready(params)
    convert = partial(jq.convert, apply, params, PROMPT)
    first = measure.seconds(convert)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, again = megabytes("VmRSS"), measure.seconds(convert)
    added, stored = megabytes("VmHWM") - before, convert()
    print(
        f"convert: {first:.1f} s, then {again:.1f} s and {added:.0f} MB more memory, "
        f"to store {measure.size_in_bytes(stored) / 1e6:.0f} MB"
    )
    rivals = {"float32": (model.apply, params), args.recipe: (apply, stored)}
    calls = {name: partial(jax.jit(fn), weights, PROMPT) for name, (fn, weights) in rivals.items()}
    print_ratios(f"{PROMPT.size} tokens at once", race(calls, args.rounds))


if __name__ == "__main__":
    main()
