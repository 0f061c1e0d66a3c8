"""Finds the safetensors files that make up one whole checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from jaxquant.io.tensors import blaming, read_json

# As in `model-00002-of-00003.safetensors` or `part-2.safetensors`.
NUMBERED = re.compile(r"(.*?)(\d+)(?:[-_]of[-_](\d+))?(\.\w+)?\.safetensors")
# What transformers and diffusers call a checkpoint that is all in one file.
WHOLE_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors")


def find_shards(path: Path) -> tuple[list[Path], set[str]]:
    """Finds a checkpoint's files, given one of them, an index or a folder.

    Returns:
        The files, and the names of the tensors that an index says they hold.
    """
    if not path.is_dir():
        return _listed(path) if path.suffix.lower() == ".json" else ([path], set())
    # macOS leaves a hidden `._NAME` beside each file that it copies to another kind of disk.
    indexes = sorted(path.glob("[!.]*.safetensors.index.json"))
    if len(indexes) > 1:
        raise ValueError(f"it has several indexes. Name one, such as {indexes[0].name}.")
    if indexes:
        found, names_listed = _listed(index := indexes[0])
        whole = index.with_name(index.name.removesuffix(".index.json"))
        if whole.exists() and whole not in found:
            raise ValueError(f"it has {whole.name}, and {index.name} lists other files. Name one.")
        return found, names_listed
    if not (found := sorted(path.glob("[!.]*.safetensors"))):
        raise ValueError("it holds no safetensors files.")
    names = [file.name for file in found]
    for whole_set in (*_complete_series(names), *([n] for n in names if n in WHOLE_NAMES)):
        if others := set(names) - set(whole_set):
            raise ValueError(
                f"{min(others)} is no part of the checkpoint that {whole_set[0]} starts. "
                "Name a file or an index, or move one of the two."
            )
    return found, set()


def _listed(index: Path) -> tuple[list[Path], set[str]]:
    if not (weight_map := read_json(index).get("weight_map")):
        raise ValueError(f"{index.name} is not an index of shards: it has no weight_map.")
    with blaming(f"{index.name} must give a file's name for each tensor"):
        return sorted({index.parent / name for name in weight_map.values()}), set(weight_map)


def _complete_series(names: Iterable[str]) -> list[list[str]]:
    """Finds each set of files named `N-of-M`, and raises if any numbered set has a gap."""
    series = defaultdict[tuple[str, str, int], dict[int, str]](dict)
    for name in names:
        if match := NUMBERED.fullmatch(name):
            stem, digits, count, variant = match.groups("")
            series[stem, variant, int(count or 0)][int(digits)] = name
    for (_, _, total), files in series.items():
        if not total and len(files) == 1:  # Such as `gpt2.safetensors`.
            continue
        # Most writers count from one, and some from zero.
        first = min(*files, 1)
        numbers = range(first, max(max(files) + 1, first + total))
        if (missing := next((n for n in numbers if n not in files), None)) is not None:
            raise ValueError(f"it has {files[min(files)]}, but lacks shard {missing} of that set.")
    return [list(files.values()) for (_, _, total), files in series.items() if total]
