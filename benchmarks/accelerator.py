"""Times every preset and a Llama beside bfloat16 on a GPU or TPU, then runs the GPU's tests."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxquant as jq
from benchmarks.timing import race
from examples.llama import Config, Llama
from jaxquant.recipe import PRESETS

TESTS = ["tests/kernels/cuda", "tests/kernels/test_accelerators.py"]
SECONDS = 590
GRADIENTS = {"fp8": "fp8_e5m2", "w8a8": "int8"}


class Size(NamedTuple):
    """Enough matrices that none stays in the cache, and calls to hide the wait for the last."""

    width: int
    matrices: int
    calls: int
    rows: tuple[int, ...]
    presets: tuple[str, ...]
    llama: Config
    new_tokens: int
    batch: tuple[int, int]


def llama(vocabulary: int, width: int, layers: int) -> Config:
    frequencies = tuple(500_000 ** (-i / 32) for i in range(32))
    return Config(vocabulary, width, 4 * width, layers, width // 64, width // 256, 64, frequencies)


# The shape of Llama 3.2 1B.
FULL = Size(
    8192,
    12,
    10,
    (1, 16, 32, 64, 256, 4096),
    tuple(PRESETS),
    llama(128_256, 2048, 16),
    64,
    (4, 1024),
)
TINY = Size(128, 1, 1, (2,), ("w4", "w8a8-static"), llama(64, 256, 1), 2, (1, 4))

# A row of the table: its title, and each rival's function and arguments. The first is bfloat16.
Row = tuple[str, dict[str, tuple[Any, ...]]]


def normal(seed: int, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def chain(weights: list[Array], x: Array) -> Array:
    for w in weights:
        x = x @ w
    return x


def chains(size: Size) -> Iterator[Row]:
    weights = [normal(i, size.width, size.width) * size.width**-0.5 for i in range(size.matrices)]
    rivals, sample = {"bfloat16": (chain, weights)}, normal(size.matrices, 64, size.width)
    for name in size.presets:
        apply = jq.quantized(chain, name)
        ranges = jq.calibrate(apply, weights, [sample]) if apply.recipe.static else None
        rivals[name] = partial(apply, ranges=ranges), jq.convert(apply, weights, sample)
    for rows in size.rows:
        x = normal(size.matrices, rows, size.width)
        yield f"{rows} rows", {name: (*rival, x) for name, rival in rivals.items()}


def models(size: Size) -> Iterator[Row]:
    c, model = size.llama, Llama(size.llama)

    def narrow_inputs(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        is_dense = isinstance(context.module, nn.Dense) and context.method_name == "__call__"
        return method(*([args[0].astype(jnp.bfloat16)] if is_dense else args), **kwargs)

    def forward(*args: Any) -> Any:
        # The rotary embedding is float32, which would otherwise spread to every later product.
        with nn.intercept_methods(narrow_inputs):
            return model.apply(*args)

    def decode(apply: Callable[..., Any], params: Any, token: Array) -> Array:
        def step(start: Array, state: Any) -> Any:
            logits, cache = apply(params, *state, start)
            return logits.argmax(-1), cache

        empty = jnp.zeros((1, c.kv_heads, size.new_tokens, c.head_width))
        cache = [(empty, empty.astype(jnp.bfloat16))] * c.layers
        return lax.fori_loop(0, size.new_tokens, step, (token, cache))[0]

    def train(apply: Callable[..., Any], params: Any, tokens: Array) -> Any:
        def loss(params: Any) -> Array:
            scores = jax.nn.log_softmax(apply(params, tokens)[0].astype(jnp.float32))
            return -jnp.take_along_axis(scores, jnp.roll(tokens, -1, 1)[..., None], 2).mean()

        return jax.tree.map(lambda w, g: w - 1e-3 * g, params, jax.grad(loss)(params))

    tokens = jax.random.randint(jax.random.key(0), size.batch, 0, c.vocabulary)
    leaves, tree = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), tokens))
    params = tree.unflatten(
        0.02 * normal(i, *x.shape) + (x.ndim == 1) for i, x in enumerate(leaves)
    )
    steps = {"bfloat16": (partial(train, forward), params, tokens)}
    for name, gradients in GRADIENTS.items():
        apply = jq.quantized(forward, replace(jq.preset(name), gradients=jq.Spec(gradients)))
        steps[name] = partial(train, partial(apply, rounding_key=jax.random.key(1))), params, tokens
    yield f"Llama, a training step of {tokens.size} tokens", steps
    w4, first = jq.quantized(forward, "w4"), tokens[:1, :1]
    decoders = {"bfloat16": (partial(decode, forward), params, first)}
    decoders["w4"] = partial(decode, w4), jq.convert(w4, params, first), first
    yield f"Llama, decoding {size.new_tokens} tokens", decoders


def start_compiling(pool: ThreadPoolExecutor, fn: Any, *args: Any) -> dict[str, Future[Any]]:
    """With the default kernels, and with Mosaic's if that is another program."""
    traced, programs = jax.jit(fn).trace(*args), {}
    programs[""] = pool.submit(traced.lower().compile)
    if jax.default_backend() == "gpu":
        os.environ["JAXQUANT_KERNEL"] = "mosaic"
        # JAX would reuse the lowering of the same function.
        lowered = jax.jit(lambda *args: fn(*args)).lower(*args)
        del os.environ["JAXQUANT_KERNEL"]
        if "mosaic_gpu" in lowered.as_text():
            programs[" mosaic"] = pool.submit(lowered.compile)
    return programs


def repeat(count: int, run: Callable[..., Any], *args: Any) -> Any:
    for _ in range(count):
        result = run(*args)
    return result


def print_table(size: Size, rounds: int) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        # The models take longest to compile, so they start first.
        rows = [
            (title, calls, [(n, start_compiling(pool, *r), r[1:]) for n, r in rivals.items()])
            for source, calls in ((models, 1), (chains, size.calls))
            for title, rivals in source(size)
        ]
    for title, calls, rivals in rows:
        runs = {}
        for name, programs, args in rivals:
            for suffix, program in programs.items():
                if error := program.exception():
                    print(f"{title}: {name}{suffix} does not compile: {error}")
                else:
                    runs[name + suffix] = partial(repeat, calls, program.result(), *args)
        times = race(runs, rounds)
        baseline = times.pop("bfloat16")
        cells = ", ".join(f"{name} {baseline / each:.2f}x" for name, each in times.items())
        print(f"{title}: bfloat16 {baseline / calls:.3f} ms, {cells}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="sizes that a CPU can try")
    parser.add_argument("--only", choices=["table", "tests"])
    parser.add_argument("--rounds", type=int, default=3)
    args, start = parser.parse_args(), time.monotonic()
    # The tests' processes need some of the GPU's memory too.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.pop("JAXQUANT_KERNEL", None)
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}: speed over bfloat16")
    if args.only != "tests":
        print_table(TINY if args.tiny else FULL, args.rounds)
    if args.only != "table":
        workers = str(min(os.cpu_count() or 1, 8))
        command = [sys.executable, "-m", "pytest", "-q", "-n", workers, *TESTS]
        sys.exit(subprocess.call(command, timeout=max(SECONDS - (time.monotonic() - start), 1)))


if __name__ == "__main__":
    main()
