"""Every other interface that users call, on a small and a large model drawn from a seed."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import qwix
from flax import nnx
from safetensors.flax import load_file, save_file

import jaxquant as jq
from benchmarks.timing import print_ratios, race
from examples.measure import seconds

IMPORT = "import time, jax; t = time.time(); import jaxquant; print(time.time() - t)"


def time_model(widths: list[int], rows: int, rounds: int, file: Path) -> None:
    key, title = jax.random.key(0), f"widths {widths}, {rows} rows"
    model = nn.Sequential([part for n in widths[1:] for part in (nn.Dense(n), nn.relu)])
    x = jax.random.normal(key, (rows, widths[0]))
    params, apply = model.init(key, x), jq.quantized(model.apply, "w4a8")
    stored = jq.convert(apply, params, x)

    def compare(what: str, **rivals: Any) -> None:
        print_ratios(f"{what}, {title}", race(rivals, rounds))

    def first_call(fn: Any, weights: Any) -> float:
        return 1e3 * seconds(lambda: jax.jit(lambda *args: fn(*args))(weights, x))

    first = {"float32": first_call(model.apply, params), "w4a8": first_call(apply, stored)}
    print_ratios(f"First call, {title}", first)

    rule = qwix.QuantizationRule(weight_qtype="int4", act_qtype="int8", tile_size=32)
    peer = qwix.quantize_model(model, qwix.PtqProvider([rule]))
    abstract = jax.eval_shape(peer.init, key, x)["params"]
    peer_convert = partial(qwix.quantize_params, params["params"], abstract)
    linen = jq.linen.quantized(model, "w4a8")
    compare(
        "Inference",
        float32=partial(jax.jit(model.apply), params, x),
        Qwix=partial(jax.jit(peer.apply), {"params": peer_convert()}, x),
        jitted=partial(jax.jit(apply), stored, x),
        not_jitted=partial(apply, stored, x),
        linen=partial(jax.jit(linen.apply), stored, x),
    )

    layers = (nnx.Linear(*shape, rngs=nnx.Rngs(0)) for shape in pairwise(widths))
    module, call = nnx.Sequential(*layers), nnx.jit(lambda module, x: module(x))
    converted = jq.nnx.convert(jq.nnx.quantized(module, "w4a8"), x)
    compare("NNX", float32=partial(call, module, x), w4a8=partial(call, converted, x))

    compare(
        "Storing",
        Qwix=peer_convert,
        convert=partial(jq.convert, apply, params, x),
        quantize_tree=partial(jq.quantize_tree, params, "w4a8"),
    )
    batches = [x] * 8
    compare(
        "With 8 batches",
        float32=lambda run=jax.jit(model.apply): [run(params, x) for x in batches],  # noqa: B008
        calibrate=partial(jq.calibrate, jq.quantized(model.apply, "w8a8-static"), params, batches),
        tune=partial(jq.tune, apply, params, batches),
    )
    floats, other = dict(zip(map(str, range(99)), jax.tree.leaves(params))), file.with_stem("float")
    compare(
        "Saving", float32=partial(save_file, floats, other), w4a8=partial(jq.save, file, stored)
    )
    compare("Loading", float32=partial(load_file, other), w4a8=partial(jq.load, file))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(arguments)

    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3)]
    print(f"jax {jax.__version__}\nimport jaxquant, after jax: {statistics.median(imports):.2f} s")
    rng = np.random.default_rng(args.seed)
    with tempfile.TemporaryDirectory() as folder:
        for size, rows in ((4, 4), (32, 64)):
            # Qwix needs whole groups.
            widths = (32 * rng.integers(size, 2 * size, 5)).tolist()
            time_model(widths, rows, args.rounds, Path(folder, "model.safetensors"))


if __name__ == "__main__":
    main()
