"""Trains a quantized MLP on a mesh of devices, stores it there, and times it beside float.

With no accelerators, make devices of the CPU: JAX_NUM_CPU_DEVICES=4 python -m examples.sharded
"""

import argparse
import timeit
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq

# How each plan splits the two weights, and the batch.
PLANS = {
    "data": ({"up": P(), "down": P()}, P("devices")),
    "tensor": ({"up": P(None, "devices"), "down": P("devices")}, P()),
    "full": ({"up": P("devices"), "down": P("devices")}, P("devices")),
}


def mlp(params: dict[str, Array], x: Array) -> Array:
    return jax.nn.gelu(x @ params["up"]) @ params["down"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", choices=PLANS, default="tensor")
    parser.add_argument("--recipe", default="w4a8")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--backend", help="JAX's default if not given")
    args = parser.parse_args(argv)

    devices, n = jax.devices(args.backend), args.width
    mesh = jax.make_mesh((len(devices),), ("devices",), (AxisType.Auto,), devices=devices)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), PLANS[args.plan])
    normal = np.random.default_rng(0).standard_normal
    params = {"up": normal((n, 4 * n), "f") / n**0.5, "down": normal((4 * n, n), "f") / n**0.5}
    params, x = jax.device_put((params, normal((args.rows, n), "f")), shardings)

    apply, optimizer = jq.quantized(mlp, args.recipe), optax.sgd(0.1)

    def step(params: Any, state: Any, x: Array) -> tuple[Any, Any, Array]:
        loss, grads = jax.value_and_grad(lambda p: ((apply(p, x) - x) ** 2).mean())(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    jitted, state = jax.jit(step, out_shardings=(shardings[0], None, None)), optimizer.init(params)
    for number in range(args.steps):
        params, state, loss = jitted(params, state, x)
        print(f"step {number}: loss {loss:.4f}")

    stored = jq.convert(apply, params, x)  # Codes and scales are split like their weights.
    for name, fn, weights in ("float", jax.jit(mlp), params), (args.recipe, jax.jit(apply), stored):
        held = sum(part.addressable_shards[0].data.nbytes for part in jax.tree.leaves(weights))
        times = timeit.repeat(
            lambda f=fn, w=weights: f(w, x).block_until_ready(), number=1, repeat=30
        )
        print(
            f"{name}: {held:,} bytes on each of {len(devices)} devices, {1e3 * min(times):.2f} ms"
        )


if __name__ == "__main__":
    main()
