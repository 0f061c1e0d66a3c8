"""Exported CNNs in ONNX Runtime and LiteRT: agreement, size, and time on one thread."""

import argparse
import contextlib
import io
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from flax import nnx

import jaxquant as jq
from benchmarks import onnx_peer
from benchmarks.timing import race
from examples import vision

MODELS = ["timm/resnet18.a1_in1k", "timm/mobilenetv2_100.ra_in1k"]
RECIPES = ["w8a8-static", "w8a8-full"]


def start_litert(path: Path) -> Any:
    run = Interpreter(str(path), num_threads=1).get_signature_runner()
    return lambda x: run(x=x)["output_0"]


RUNTIMES = {
    "onnx": (jq.export_onnx, partial(onnx_peer.start, threads=1)),
    "litert": (jq.export_litert, start_litert),
}


def compare(name: str, args: Any, folder: Path) -> None:
    model, normalization = vision.load(name)
    files = vision.list_photos(args.photos)
    samples, photos = np.split(vision.read_photos(files[:8], normalization), 2)
    graph, state = nnx.split(model)
    params, photo = nnx.to_pure_dict(state), photos[:1]

    def fn(params: Any, x: Any) -> Any:
        return nnx.merge(graph, params)(x)

    with contextlib.redirect_stdout(io.StringIO()):
        onnx_peer.write_float(model, source := folder / "float.onnx")
        peer = onnx_peer.quantize(source, samples, "MinMax", reduce_range=False, threads=1)
    planes = photo.transpose(0, 3, 1, 2).copy()
    rivals = {"ONNX Runtime's own int8": partial(peer, planes)}
    rivals["ONNX Runtime, float32"] = partial(onnx_peer.start(source, threads=1), planes)
    exact, notes = jax.jit(fn)(params, photos), {}
    for recipe in args.recipes:
        apply = jq.quantized(fn, recipe)
        stored = jq.convert(apply, params, photo)
        ranges = jq.calibrate(apply, params, [samples], method="min_max")
        ours = apply(stored, photos, ranges=ranges)
        for runtime in args.runtimes:
            (export, start), path = RUNTIMES[runtime], folder / f"{recipe}.{runtime}"
            export(path, apply, stored, ranges=ranges, x=photo)
            run, rival = start(path), f"{recipe}, {runtime}"
            theirs = np.concatenate([run(x[None]) for x in photos])
            miss = np.linalg.norm(theirs - ours) / np.linalg.norm(ours - exact)
            size = path.stat().st_size / sum(x.nbytes for x in jax.tree.leaves(stored))
            rivals[rival] = partial(run, photo)
            notes[rival] = f"{miss:5.2f}x the rounding error, {size:.2f}x the stored size"

    print(f"{name}, batch 1")
    times = race(rivals, args.rounds)
    for rival, time in times.items():
        ratio = time / next(iter(times.values()))
        print(f"  {rival:24} {time:7.2f} ms {ratio:5.2f}x  {notes.get(rival, '')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of at least 8 images")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--runtimes", nargs="+", default=list(RUNTIMES), choices=RUNTIMES)
    parser.add_argument("--rounds", type=int, default=31)
    args = parser.parse_args()
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, args, Path(folder))


if __name__ == "__main__":
    main()
