"""How time and memory grow with ten times the layers, width, rows or calibration data."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from tqdm import tqdm

import jaxquant as jq
from benchmarks.startup import megabytes
from examples.measure import seconds

BASE = {"layers": 24, "width": 128, "rows": 64, "batches": 8}


def unrolled(weights: list[Array], x: Array) -> Array:
    for w in weights:
        x = x + jnp.tanh(x @ w)
    return x


def scanned(weights: Array, x: Array) -> Array:
    return lax.scan(lambda x, w: (unrolled([w], x), None), x, weights)[0]


def measure(scan: bool, layers: int, width: int, rows: int, batches: int) -> dict[str, float]:
    """Seconds for each job, with its compiling, and the memory that all of them add."""
    rng, fn = np.random.default_rng(0), scanned if scan else unrolled
    weights = [rng.standard_normal((width, width), np.float32) / width**0.5 for _ in range(layers)]
    data = list(rng.standard_normal((batches, rows, width), np.float32))
    weights, x = jax.device_put((np.stack(weights) if scan else weights, data[0]))
    apply, static = jq.quantized(fn, "w4a8"), jq.quantized(fn, "w8a8-static")
    before, convert = megabytes("VmRSS"), partial(jq.convert, apply, weights, x)
    results = {"convert": seconds(convert)}
    call = partial(jax.jit(apply), convert(), x)
    results["first call"], results["call"] = seconds(call), min(seconds(call) for _ in range(9))
    results["calibrate"] = seconds(partial(jq.calibrate, static, weights, data))
    results["tune"] = seconds(partial(jq.tune, apply, weights, data))
    return results | {"memory": megabytes("VmHWM") - before}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scan", action="store_true", help="stack the layers under a scan")
    args = parser.parse_args(arguments)

    def in_new_process(sizes: dict[str, int]) -> dict[str, float]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure, args.scan, **sizes).result()

    in_new_process(BASE)  # Fills the kernel cache.
    base = in_new_process(BASE)
    print(f"jax {jax.__version__}, {BASE}:", *(f"{k} {v:.3g}" for k, v in base.items()), sep="  ")
    for name, size in tqdm(BASE.items(), "Growing", leave=False):
        grown = in_new_process(BASE | {name: 10 * size})
        cells = (f"{job} {grown[job] / base[job]:5.1f}x" for job in base)
        tqdm.write(f"Ten times the {name:8} " + "   ".join(cells))


if __name__ == "__main__":
    main()
