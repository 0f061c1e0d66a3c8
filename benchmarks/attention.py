"""Attention after one small quantized layer, beside XLA's, on shapes drawn from a seed."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.timing import race

LAYERS = 4


def model(w: jax.Array, q: jax.Array, caches: list, mask: jax.Array | None) -> jax.Array:
    for k, v in caches:
        q = jax.nn.dot_product_attention(q, k, v, mask=mask)
    return q.sum((1, 2)) @ w


def compare(rng: np.random.Generator, rounds: int) -> float:
    batch, heads, group = (int(rng.choice(n)) for n in ([1, 1, 4, 32], [1, 3, 8], [1, 1, 4]))
    width, keys = int(rng.choice([16, 64, 80, 128, 256])), int(np.exp(rng.uniform(1, 7.5)))
    keys = min(keys, 2048 // batch)
    queries, is_causal = (
        int(rng.choice([1, min(keys, 7), min(keys, 700)])),
        rng.choice([True, False]),
    )

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32))

    caches = [[normal(batch, keys, heads, width) for _ in "kv"] for _ in range(LAYERS)]
    mask = jnp.tri(queries, keys, keys - queries, bool) if is_causal else None
    w, inputs = normal(width, 16), (normal(batch, queries, heads * group, width), caches, mask)
    apply = jq.quantized(model, "w8")
    ours = partial(jax.jit(apply), jq.convert(apply, w, *inputs), *inputs)
    times = race({"XLA": partial(jax.jit(model), w, *inputs), "ours": ours}, rounds)
    ratio = times["XLA"] / times["ours"]
    shapes = f"{batch:2} x {queries:3} x {heads * group:2} on {keys:4} x {heads} x {width:3}"
    print(f"{shapes}{', causal' * int(is_causal):8} {times['ours']:8.2f} ms {ratio:6.2f}x")
    return ratio


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args(arguments)
    print(f"jax {jax.__version__}: batch x queries x heads, on keys x heads x width")
    rng = np.random.default_rng(args.seed)
    ratios = np.array([compare(rng, args.rounds) for _ in range(args.cases)])
    print(f"Over XLA: geometric mean {np.exp(np.log(ratios).mean()):.2f}, worst {ratios.min():.2f}")


if __name__ == "__main__":
    main()
