"""Static int8 on image classifiers and recurrent cells, beside float JAX and ONNX Runtime."""

import argparse
import contextlib
import io
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

import jaxquant as jq
from benchmarks import onnx_peer
from benchmarks.timing import print_ratios, race
from examples import measure, vision

MODELS = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "timm/mobilenetv2_100.ra_in1k"]
METHODS = ["mse", "min_max", "percentile", "kl"]
# Without VNNI its sums saturate, for which its remedy is 7-bit weights: `reduce_range`.
PEERS = [("MinMax", False), ("MinMax", True), ("Percentile", False), ("Percentile", True)]


def compare_classifier(name: str, args: Any) -> None:
    model, normalization = vision.load(name)
    files = vision.list_photos(args.photos)
    samples = vision.read_photos(files[::10][:50], normalization)
    photos = vision.read_photos(files[3::5][: args.test_photos], normalization)
    graph, state = nnx.split(model)
    params = nnx.to_pure_dict(state)

    def fn(params: Any, x: Any) -> Any:
        return nnx.merge(graph, params)(x)

    runs = {"float32": partial(jax.jit(fn), params)}
    for recipe, methods in (("w8a8-static", args.methods), ("w8a8-full", [None])):
        apply = jq.quantized(fn, recipe)
        run = partial(jax.jit(apply), jq.convert(apply, params, samples[:1]))
        for method in methods:
            ranges = jq.calibrate(apply, params, np.split(samples, 10), method=method)
            runs[f"{recipe} {method or ''}"] = partial(run, ranges=ranges)
    if args.tune:
        apply, batches = jq.quantized(fn, "w8a8-static"), np.split(samples, 10)
        tuned, ranges = jq.tune(apply, params, batches), jq.calibrate(apply, params, batches)
        runs["w8a8-static, tuned"] = partial(jax.jit(apply), tuned, ranges=ranges)
    if not isinstance(model, vision.ViT):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            onnx_peer.write_float(model, source := Path(folder, "float.onnx"))
            for method, is_reduced in PEERS[: args.peers]:
                peer = onnx_peer.quantize(source, samples, method, is_reduced)
                runs[f"ORT {method}{', 7 bits' * is_reduced}"] = peer

    def inputs(rival: str, x: np.ndarray) -> Any:
        return x.transpose(0, 3, 1, 2).copy() if rival.startswith("ORT") else jax.device_put(x)

    print(f"{name}, KL on {len(photos)} photos")
    logits = {}
    for rival, run in runs.items():
        logits[rival] = np.concatenate(
            [run(inputs(rival, x)) for x in np.split(photos, len(photos) // 8)]
        )
        print(f"  {rival:28} {measure.kl_divergence(logits['float32'], logits[rival]):9.5f}")
    timed = [
        r
        for r in ("float32", f"w8a8-static {args.methods[0]}", "w8a8-full ", "ORT MinMax")
        if r in runs
    ]
    for batch in (1, 8):
        rivals = {rival: partial(runs[rival], inputs(rival, photos[:batch])) for rival in timed}
        print_ratios(f"{name}, batch {batch}", race(rivals, args.rounds))


def compare_cell(cell: nn.Module, rounds: int) -> None:
    model, x = nn.RNN(cell), jax.random.normal(jax.random.key(0), (1, 100, 512))
    params = model.init(jax.random.key(1), x)
    rivals = {"float32": partial(jax.jit(model.apply), params, x)}
    for recipe in ("w8a8-static", "w8a8-full"):
        apply = jq.quantized(model.apply, recipe)
        stored, ranges = jq.convert(apply, params, x), jq.calibrate(apply, params, [x])
        rivals[recipe] = partial(jax.jit(apply), stored, x, ranges=ranges)
    print_ratios(f"{type(cell).__name__}, width 512, 100 steps", race(rivals, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of at least 500 images")
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--test-photos", type=int, default=96, help="a multiple of 8")
    parser.add_argument("--tune", action="store_true", help="adds minutes for each model")
    parser.add_argument("--peers", type=int, default=len(PEERS), help="how many of ORT's settings")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    print(f"jax {jax.__version__}")
    for name in args.models:
        compare_classifier(name, args)
    for cell in (nn.OptimizedLSTMCell(512), nn.GRUCell(512)):
        compare_cell(cell, args.rounds)


if __name__ == "__main__":
    main()
