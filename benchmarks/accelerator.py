"""Large matmuls with stored weights, beside bfloat16, on a GPU or TPU."""

import argparse
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxquant as jq
from benchmarks.timing import race

RECIPES = {name: name for name in ("w4", "w8", "w4a8", "w8a8", "fp8")}
RECIPES["w8a8 by row"] = jq.Recipe(jq.Spec("int8"), jq.Spec("int8"))
# Enough matrices that none stays in the cache, and enough calls to hide the wait for the last.
MATRICES, CALLS = 12, 10


def chain(weights: list[Array], x: Array) -> Array:
    for w in weights:
        x = x @ w
    return x


def repeat(run: Any, x: Array) -> list[Array]:
    return [run(x) for _ in range(CALLS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=8192)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 32, 256, 4096])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    def normal(seed: int, rows: int) -> Array:
        return jax.random.normal(jax.random.key(seed), (rows, args.width), jnp.bfloat16)

    weights = [normal(i, args.width) * args.width**-0.5 for i in range(MATRICES)]
    runs = {"bfloat16": partial(jax.jit(chain), weights)}
    for name, recipe in RECIPES.items():
        apply = jq.quantized(chain, recipe)
        runs[name] = partial(jax.jit(apply), jq.convert(apply, weights, weights[0]))
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}: microseconds, and speed-up")
    for rows in args.rows:
        x = normal(MATRICES, rows)
        times = race({name: partial(repeat, run, x) for name, run in runs.items()}, args.rounds)
        cells = (
            f"{name} {1e3 * time / MATRICES / CALLS:.1f} ({times['bfloat16'] / time:.2f}x)"
            for name, time in times.items()
        )
        print(f"{rows:5} rows:", ", ".join(cells))


if __name__ == "__main__":
    main()
