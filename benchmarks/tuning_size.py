"""The time and memory that `tune` takes on generated layers of Llama-7B's shapes, kept on disk."""

import argparse
import resource
import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

import jaxquant as jq
from jaxquant.tuning.tune import METHODS

HEAD_WIDTH, WINDOW = 128, 256


def model(layers: list[dict[str, Array]], x: Array) -> Array:
    for w in layers:
        normed = jax.nn.standardize(x)
        heads = [(normed @ w[name]).reshape(*x.shape[:2], -1, HEAD_WIDTH) for name in "qkv"]
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ w["o"]
        normed = jax.nn.standardize(x)
        x += (jax.nn.silu(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"]
    return x


def mapped_layer(folder: Path, number: int, width: int, hidden: int) -> dict[str, np.ndarray]:
    shapes = dict.fromkeys("qkvo", (width, width))
    shapes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    rng, layer = np.random.default_rng(number), {}
    for name, shape in shapes.items():
        file = folder / f"{number}-{name}.npy"
        np.save(file, (rng.random(shape, np.float32) - 0.5) * shape[0] ** -0.5)
        layer[name] = np.load(file, mmap_mode="r")
    return layer


def watch_memory(peak: list[int]) -> None:
    """Linux's count of the bytes that no file backs. Mapped weights can be dropped at any time."""
    while True:
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
        peak[0] = max(peak[0], (resident - shared) * resource.getpagesize())
        time.sleep(0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", type=int)
    parser.add_argument("--windows", type=int, default=32, help=f"each of {WINDOW} tokens")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--hidden", type=int, default=11008)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    args = parser.parse_args()

    shape, peak = (args.windows, 1, WINDOW, args.width), [0]
    batches = np.random.default_rng(0).standard_normal(shape, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        numbers = tqdm(range(args.layers), "Generating", leave=False)
        layers = [mapped_layer(Path(folder), i, args.width, args.hidden) for i in numbers]
        threading.Thread(target=watch_memory, args=(peak,), daemon=True).start()
        start, busy = time.perf_counter(), time.process_time()
        apply = jq.quantized(model, "w4a8")
        jax.block_until_ready(jq.tune(apply, layers, batches, methods=args.methods))
    seconds, busy = time.perf_counter() - start, time.process_time() - busy
    print(f"{seconds:.0f} s, {busy:.0f} s of processor time, and at most {peak[0] / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
