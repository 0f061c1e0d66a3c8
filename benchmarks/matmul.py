"""Chains of matmuls with shapes drawn from a seed, beside float JAX and ONNX Runtime."""

import argparse
import statistics
from functools import partial
from itertools import pairwise
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxquant as jq
from benchmarks import onnx_peer
from benchmarks.accelerator import chain
from benchmarks.timing import race

RECIPES = ("w8", "w4", "w8a8", "w4a8")
ROWS, WIDTHS, LENGTH = (1, 256), (300, 8000), 4


def compare(rows: int, widths: list[int], rounds: int) -> dict[str, tuple[float, float]]:
    """For each preset, its speed over that of float and of ONNX Runtime."""
    rng, shapes = np.random.default_rng(0), list(pairwise(widths))
    weights = [rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]
    x = rng.standard_normal((rows, widths[0]), np.float32)
    weights, on_device = jax.device_put((weights, x))
    rivals = {"float32": partial(jax.jit(chain), weights, on_device)}
    for recipe in RECIPES:
        apply = jq.quantized(chain, recipe)
        rivals[recipe] = partial(jax.jit(apply), jq.convert(apply, weights, x), on_device)
        rivals[f"ORT {recipe}"] = partial(onnx_peer.matmul_chain(shapes, recipe), x)
    times = race(rivals, rounds)
    return {r: (times["float32"] / times[r], times[f"ORT {r}"] / times[r]) for r in RECIPES}


def draw(rows: list[int], cases: list[dict[str, tuple[float, float]]], path: Path) -> None:
    figure = Figure((9, 2.8), layout="constrained")
    for axes, recipe in zip(figure.subplots(1, len(RECIPES), sharey=True), RECIPES):
        over_float, over_peer = np.transpose([case[recipe] for case in cases])
        axes.loglog(rows, over_float, "o-", label="jaxquant")
        axes.loglog(rows, over_float / over_peer, "s--", color="gray", label="ONNX Runtime")
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=recipe, xlabel="Rows")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}x")
    figure.axes[0].set_ylabel("Speed over float32 JAX")
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", type=Path, help="an image file to draw the speeds in")
    args = parser.parse_args(arguments)

    rng, cases, heights = np.random.default_rng(args.seed), [], []
    print(f"jax {jax.__version__}: speed over float32 and over ONNX Runtime")
    for case in range(args.cases):
        # Rows are spread evenly, and widths drawn, on a logarithmic scale.
        rows = round(ROWS[1] ** ((case + rng.uniform()) / args.cases))
        widths = np.exp(rng.uniform(*np.log(WIDTHS), LENGTH + 1)).astype(int).tolist()
        cases.append(compare(rows, widths, args.rounds))
        heights.append(rows)
        cells = ("{} {:5.2f} {:5.2f}".format(name, *pair) for name, pair in cases[-1].items())
        print(f"{rows:4} rows, {widths!s:32}", "   ".join(cells))
    print("Over the faster of the two: geometric mean, and worst case")
    for names in [*zip(RECIPES), RECIPES]:
        ratios = [min(case[name]) for case in cases for name in names]
        print(f"  {' '.join(names):16} {statistics.geometric_mean(ratios):5.2f} {min(ratios):5.2f}")
    if args.chart:
        draw(heights, cases, args.chart)


if __name__ == "__main__":
    main()
