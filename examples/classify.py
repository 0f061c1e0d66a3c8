"""Calibrates a pretrained image classifier on some photos, and runs it as an integer network."""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

import jaxquant as jq
from examples import measure, vision

BATCH = 8


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of images")
    parser.add_argument("--model", default=vision.DEFAULT_MODEL, help="Hugging Face name or folder")
    parser.add_argument("--recipe", default="w8a8-static", choices=["w8a8-static", "w8a8-full"])
    parser.add_argument(
        "--calibration", type=int, default=50, help="the most photos to calibrate on"
    )
    args = parser.parse_args(argv)

    files = vision.list_photos(args.photos)
    # Half at most are for calibration, spread over the folder. The others are held out.
    samples = files[:: max(len(files) // max(args.calibration, 1), 2)][: args.calibration]
    held_out = [file for file in files if file not in samples] or files
    model, normalization = vision.load(args.model)
    graph, params = nnx.split(model)

    def batches(files: list[Path]) -> Iterator[np.ndarray]:
        for start in range(0, len(files), BATCH):
            yield vision.read_photos(files[start : start + BATCH], normalization)

    apply = jq.quantized(lambda params, x: nnx.merge(graph, params)(x), args.recipe)
    ranges = jq.calibrate(apply, params, batches(samples))
    photo = next(batches(files[:1]))
    qparams = jq.convert(apply, params, photo)

    in_float, in_int8 = jax.jit(apply.fn), jax.jit(apply)
    models = {
        "float32": lambda x: in_float(params, x),
        args.recipe: lambda x: in_int8(qparams, x, ranges=ranges),
    }
    progress = tqdm(batches(held_out), "Classifying", total=-(-len(held_out) // BATCH), leave=False)
    results = [[run(x) for run in models.values()] for x in progress]
    logits = [np.concatenate(parts) for parts in zip(*results)]
    for file, float_class, our_class in zip(held_out, *(each.argmax(-1) for each in logits)):
        dissent = "" if float_class == our_class else f" (float: {float_class})"
        print(f"{file.name}: class {our_class}{dissent}")

    print(f"\n{'':12} {'size, MB':>9} {'KL':>8} {'agreement':>10} {'ms a photo':>11}")
    for (name, run), weights, own in zip(models.items(), (params, qparams), logits):
        time = statistics.median(measure.seconds(lambda run=run: run(photo)) for _ in range(11))
        kl, agreement = measure.kl_divergence(logits[0], own), measure.agreement(logits[0], own)
        size = measure.size_in_bytes(weights) / 1e6
        print(f"{name:12} {size:9.1f} {kl:8.4f} {agreement:10.1%} {1e3 * time:11.1f}")


if __name__ == "__main__":
    main()
