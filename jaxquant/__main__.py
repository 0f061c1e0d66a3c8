"""The `jaxquant` command."""

import argparse
import dataclasses
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from jaxquant.io.checkpoints import is_gguf, open_checkpoint
from jaxquant.io.conversion import convert_checkpoint, quantize_checkpoint
from jaxquant.io.file_weight import FileLeaf
from jaxquant.io.nodes import walk
from jaxquant.naming import describe
from jaxquant.recipe import PRESETS, Recipe, Rule, as_recipe

CHECKPOINT = "a safetensors file, an index or folder of them, or a GGUF file"
TARGET = "NAME.gguf, a folder NAME/ for compressed-tensors, or else a jaxquant safetensors file"
PATTERN_OPTIONS = {
    "--skip": "leave matching tensors float, as in 'lm_head.*'",
    "--include": "quantize matching tensors, whatever their names",
    "--input-first": "matching matrices are [input, output], as GPT-2's '*.c_*' are",
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "jaxquant", description="Quantize, convert and inspect checkpoints."
    )
    commands = parser.add_subparsers(required=True)

    quantize = commands.add_parser("quantize", help="quantize weights, one tensor at a time")
    quantize.set_defaults(run=_quantize)
    _add_paths(quantize)
    quantize.add_argument(
        "-r",
        "--recipe",
        help=f"one of {', '.join(PRESETS)} (default: q4_0, hf-w4 or w4, by target)",
    )
    for flag, meaning in PATTERN_OPTIONS.items():
        quantize.add_argument(
            flag, action="append", default=[], metavar="PATTERN", help=f"{meaning}; may be repeated"
        )

    convert = commands.add_parser("convert", help="change the file format, and round nothing")
    convert.set_defaults(run=_convert)
    _add_paths(convert)

    inspect = commands.add_parser("inspect", help="list tensors with their formats and sizes")
    inspect.set_defaults(run=_inspect)
    inspect.add_argument("source", type=Path, help=CHECKPOINT)

    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (OSError, ValueError) as error:
        sys.exit(f"jaxquant: {error}")


def _add_paths(command: argparse.ArgumentParser) -> None:
    command.add_argument("source", type=Path, help=CHECKPOINT)
    command.add_argument("target", help=TARGET)
    command.add_argument(
        "--like",
        type=Path,
        metavar="CHECKPOINT",
        help="the model in the target's format, which gives all but the weights (default: source)",
    )


def _like(options: argparse.Namespace) -> Path | None:
    """The value of `--like`, which for a folder is the source by default."""
    is_folder = options.target.endswith(("/", os.sep)) or os.path.isdir(options.target)
    return options.like or (options.source if is_folder else None)


def _convert(options: argparse.Namespace) -> None:
    convert_checkpoint(options.source, options.target, _like(options))
    _print_size(Path(options.target))


def _print_size(target: Path) -> None:
    files = list(target.iterdir()) if target.is_dir() else [target]
    print(f"Wrote {target}: {_size(sum(file.stat().st_size for file in files))}")


def _quantize(options: argparse.Namespace) -> None:
    target, like = Path(options.target), _like(options)
    preset = as_recipe(options.recipe or ("q4_0" if is_gguf(target) else "hf-w4" if like else "w4"))
    rules = [Rule(pattern, None) for pattern in options.skip]
    rules += [Rule(pattern, preset.weights) for pattern in options.include]
    recipe = dataclasses.replace(preset, rules=rules)
    plan = quantize_checkpoint(options.source, target, recipe, None, options.input_first, like)
    _print_size(target)
    if plan.left_float:
        print("Left float, unless --include names them:", *describe(plan.left_float), sep="\n  ")


def _inspect(options: argparse.Namespace) -> None:
    with open_checkpoint(options.source, "read", others_as_float=True) as tree:
        leaves = list(walk(tree))
    rows = [("tensor", "format", "shape", "size", "bits")]
    first_paths: dict[FileLeaf, str] = {}
    for path, leaf in leaves:
        if not isinstance(leaf, FileLeaf):
            continue
        kind, cost = leaf.format, _size_and_bits([leaf])
        if first_paths.setdefault(leaf, path) != path:
            kind, cost = f"tied to {first_paths[leaf]}", ("", "")
        rows.append((path, kind, str(list(leaf.shape)), *cost))
    values = sum(math.prod(leaf.shape) for leaf in first_paths)
    rows.append(("total", "", f"{values:,} values", *_size_and_bits(list(first_paths))))
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(f"{x:{side}{n}}" for x, side, n in zip(row, "<<<>>", widths)).rstrip())
    for path, leaf in leaves:
        if isinstance(leaf, Recipe):
            print(f"{path}: {leaf}")


def _size_and_bits(leaves: list[FileLeaf]) -> tuple[str, str]:
    size, values = sum(x.nbytes for x in leaves), sum(math.prod(x.shape) for x in leaves)
    return _size(size), f"{8 * size / values:.2f}" if values else ""


def _size(count: int) -> str:
    return f"{count}B" if count < 1000 else tqdm.format_sizeof(count, "B")


if __name__ == "__main__":
    main()
