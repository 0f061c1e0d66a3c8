"""Decoding and prompts on Llamas that others wrote, each call awaited, beside llama.cpp.

With `--float-gguf` it needs `llama-bench` on the PATH, built for this processor.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from tqdm import tqdm

import jaxquant as jq
from benchmarks.llamas import IMPLEMENTATIONS, Llama
from examples import llama

# For each preset, the GGUF type of the same size.
PEERS = {"w4a8": "q4_0", "w8a8": "q8_0"}
STEPS = 64


class Case(NamedTuple):
    """Times the prompt or, if there are `steps`, one of the tokens after it."""

    recipe: str
    prompt: int
    steps: int = 0

    def __str__(self) -> str:
        what = f"a token after {self.prompt}" if self.steps else f"a prompt of {self.prompt}"
        return f"{self.recipe}, {what}"


CASES = [
    *(Case("w4a8", 8, STEPS), Case("w8a8", 8, STEPS), Case("w4a8", 1000, STEPS)),
    *(Case("w4a8", 128), Case("w4a8", 1024)),
]


def ours(model: Llama, recipe: str) -> Callable[[Case], float]:
    """A function that gives a case's milliseconds."""
    apply = jq.quantized(model.step, recipe)
    stored = jq.convert(apply, model.params, jnp.ones((1, 1), int), model.empty_cache(8), 0)

    @partial(jax.jit, donate_argnames="cache")
    def step(params: Any, tokens: jax.Array, cache: Any, start: jax.Array) -> Any:
        logits, cache = apply(params, tokens, cache, start)
        return logits.argmax(-1, keepdims=True), cache, start + tokens.shape[1]

    def milliseconds(case: Case) -> float:
        cache = jax.block_until_ready(model.empty_cache(case.prompt + case.steps))
        state = jnp.arange(case.prompt)[None], cache, jnp.int32(0)
        times = [time.perf_counter()]
        for _ in range(1 + case.steps):
            state = step(stored, *state)
            state[0].block_until_ready()
            times.append(time.perf_counter())
        return 1e3 * (times[-1] - times[bool(case.steps)]) / max(case.steps, 1)

    return milliseconds


def peer(folder: Path, float_gguf: Path, recipe: str, scratch: Path) -> Callable[[Case], float]:
    """The same for llama.cpp, with every matrix in the type that matches the preset."""
    (model, params), file = llama.load(folder), scratch / f"{recipe}.gguf"
    stored = jq.convert(jq.quantized(model.apply, PEERS[recipe]), params, jnp.ones((1, 1), int))
    jq.save_pretrained(file, llama.to_checkpoint(stored), like=float_gguf)

    def milliseconds(case: Case) -> float:
        prompt, depth = (0, case.prompt) if case.steps else (case.prompt, 0)
        sizes = "-p", prompt, "-d", depth, "-n", case.steps
        command = "llama-bench", "-m", file, *sizes, "-t", os.cpu_count(), "-r", 1, "-o", "jsonl"
        result = subprocess.run([*map(str, command)], capture_output=True, check=True)
        return json.loads(result.stdout)["avg_ns"] / 1e6 / max(case.steps, 1)

    return milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL)
    parser.add_argument("--float-gguf", type=Path, help="the model, from convert_hf_to_gguf.py")
    parser.add_argument(
        "--implementations", nargs="+", choices=IMPLEMENTATIONS, default=[*IMPLEMENTATIONS]
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ["USE_TF"] = "0"  # KerasHub installs TensorFlow, which transformers would load.

    folder, rivals, times = llama.fetch(args.model), {}, defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        if args.float_gguf:
            rivals["llama.cpp"] = {
                r: peer(folder, args.float_gguf, r, Path(scratch)) for r in PEERS
            }
        for name in args.implementations:
            model = IMPLEMENTATIONS[name](folder)
            rivals[name] = {recipe: ours(model, recipe) for recipe in PEERS}
        # The first round compiles, and does not count.
        for case in tqdm(CASES * (1 + args.rounds), "Timing", leave=False):
            for name, by_recipe in rivals.items():
                times[case, name].append(by_recipe[case.recipe](case))

    print(f"jax {jax.__version__}: milliseconds, and speed over the first")
    print(f"{'':28}", *(f"{name:>16}" for name in rivals))
    for case in CASES:
        medians = [statistics.median(times[case, name][1:]) for name in rivals]
        print(f"{case!s:28}", *(f"{each:9.2f} {medians[0] / each:5.2f}x" for each in medians))


if __name__ == "__main__":
    main()
