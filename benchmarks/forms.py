"""The other forms that a product takes in real models, beside the same function in float."""

import argparse
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxquant as jq
from benchmarks.timing import race

RECIPES = ("w8", "w4", "w8a8", "w4a8")
STACK = 8


def per_expert(w: Array, x: Array) -> Array:
    return jnp.einsum("emk,ekn->emn", x, w)


def ragged(w: Array, x: Array, sizes: Array) -> Array:
    return lax.ragged_dot(x, w, sizes)


def chosen_experts(w: Array, x: Array, chosen: Array) -> Array:
    return jnp.einsum("mk,mckn->mcn", x, w[chosen])


def scanned(w: Array, x: Array) -> Array:
    return lax.scan(lambda x, layer: (jnp.tanh(x @ layer), None), x, w)[0]


def each_row(w: Array, x: Array) -> Array:
    return jax.vmap(lambda row: w @ row)(x)


def forms(rng: np.random.Generator, rows: int) -> dict[str, tuple[Any, ...]]:
    """Each form's function, weights and inputs."""
    width, other = rng.integers(600, 1400, 2).tolist()

    def normal(*shape: int) -> Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32) / width**0.5)

    stack, wide, x = normal(STACK, width, other), normal(width, STACK * other), normal(rows, width)
    sizes = rng.multinomial(2 * rows, [1 / STACK] * STACK).astype(np.int32)
    return {
        "bfloat16": (lambda w, x: x @ w, wide.astype(jnp.bfloat16), x.astype(jnp.bfloat16)),
        "float16": (lambda w, x: x @ w, wide.astype(jnp.float16), x.astype(jnp.float16)),
        "weight on the left": (lambda w, x: w @ x, wide.T, x.T),
        "vmap over rows": (each_row, wide.T, x),
        "a batch of matrices": (per_expert, stack, normal(STACK, rows, width)),
        "ragged_dot": (ragged, stack, normal(2 * rows, width), sizes),
        "gathered experts": (
            chosen_experts,
            stack,
            x[:16],
            rng.integers(STACK, size=(min(rows, 16), 2)),
        ),
        "layers under scan": (scanned, normal(STACK, width, width), x),
        "a slice of the weight": (lambda w, x: x @ w[:, other : 5 * other], wide, x),
        "an embedding lookup": (lambda w, i: w[i], wide.T, rng.integers(other, size=rows)),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    args = parser.parse_args(arguments)

    rng = np.random.default_rng(args.seed)
    print(f"jax {jax.__version__}: float's milliseconds, and each preset's speed over it")
    for rows in (1, int(rng.integers(64, 192))):
        for name, (fn, w, *inputs) in forms(rng, rows).items():
            inputs = jax.device_put(inputs)
            rivals = {"float": partial(jax.jit(fn), w, *inputs)}
            for recipe in args.recipes:
                apply = jq.quantized(fn, recipe)
                rivals[recipe] = partial(jax.jit(apply), jq.convert(apply, w, *inputs), *inputs)
            times = race(rivals, args.rounds)
            cells = (f"{recipe} {times['float'] / times[recipe]:5.2f}" for recipe in args.recipes)
            print(f"{rows:4} rows, {name:22} {times['float']:7.2f}", *cells, sep="   ")


if __name__ == "__main__":
    main()
