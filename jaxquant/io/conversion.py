"""Quantizes a checkpoint on disk, without ever holding its float weights."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxquant.arrays import Layout, QArray, Role
from jaxquant.arrays.layout import Axes
from jaxquant.arrays.packing import TILE
from jaxquant.arrays.storing import store
from jaxquant.io.checkpoints import open_checkpoint
from jaxquant.io.files import save
from jaxquant.io.nodes import map_leaves, walk
from jaxquant.io.plain import BY_COLUMN, Plain, part_shapes, to_plain
from jaxquant.io.shards import find_shards
from jaxquant.io.tensors import PathLike, Tensor
from jaxquant.recipe import Recipe, Rule, as_recipe, matches
from jaxquant.tree import ContractAxes, has_flax_names, leaf_name, quantize_tree

# Rounding makes several float32 copies, so it takes only about this many values at a time.
CHUNK = 2**21


def quantize_file(
    source: PathLike,
    target: PathLike,
    recipe: Recipe | str,
    *,
    contract_axes: ContractAxes = None,
    input_first: str | Iterable[str] = (),
) -> None:
    """Saves `quantize_tree` of a checkpoint, holding only the result and one float tensor.

    Args:
        source: Anything that `load` or `load_pretrained` reads.
        contract_axes: As for `quantize_tree`. By default, Flax's layouts in a checkpoint with
            Flax's names, and otherwise PyTorch's: `[output, input, *window]`.
        input_first: Patterns for the matrices of a PyTorch checkpoint that are `[input, output]`.
    """
    recipe = as_recipe(recipe)
    input_first = [input_first] if isinstance(input_first, str) else list(input_first)
    _check_target(source, target)
    with open_checkpoint(source, "quantize") as tree:
        tensors = {path: leaf for path, leaf in walk(tree) if isinstance(leaf, Tensor)}
        plans = _plan(tensors, recipe, contract_axes, input_first)
        # A tied weight is rounded once. The largest go first, while little else is held.
        keys = {path: (tensors[path], q.spec, q.layout) for path, q in plans.items()}
        jobs = sorted(
            {key: path for path, key in keys.items()}.values(),
            key=lambda path: -tensors[path].nbytes,
        )
        total, done = sum(tensors[path].nbytes for path in jobs), {}
        with tqdm(desc="Quantizing", total=total, unit="B", unit_scale=True, delay=2) as progress:
            for path in jobs:
                done[keys[path]] = _quantize(tensors[path], plans[path], path)
                progress.update(tensors[path].nbytes)
        save(target, map_leaves(lambda path, x: done[keys[path]] if path in keys else x, tree))


def _check_target(source: PathLike, target: PathLike) -> None:
    """Refuses at the start what would fail at the end, or destroy the float weights."""
    source, target = Path(source), Path(target)
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"Cannot write {target}: it must be a file in a folder that exists.")
    if target.exists() and any(map(target.samefile, find_shards(source)[0])):
        raise ValueError(f"Cannot write {target}: it is part of the source.")


def _plan(
    tensors: dict[str, Tensor], recipe: Recipe, axes: ContractAxes, input_first: Sequence[str]
) -> dict[str, QArray]:
    """For each weight, what it will become, with only shapes in place of arrays."""
    Recipe(rules=[Rule(pattern, None) for pattern in input_first]).check_rules((), tensors)
    has_torch_names = "weight" in map(leaf_name, tensors)
    is_torch = axes is None and not has_flax_names(tensors)
    if input_first and not is_torch:
        raise ValueError("input_first is for PyTorch's names, and without contract_axes.")

    def torch_axes(path: str, w: Any) -> Axes | None:
        if any(matches(pattern, path) for pattern in input_first):
            return -2
        # Arrays with other names, such as class tokens, are mostly added and not multiplied.
        return range(1, w.ndim) if "weight" in leaf_name(path) or not has_torch_names else None

    shapes = {path: jax.ShapeDtypeStruct(t.shape, t.dtype) for path, t in tensors.items()}
    quantize = partial(quantize_tree, recipe=recipe, contract_axes=torch_axes if is_torch else axes)
    planned = jax.eval_shape(quantize, shapes)
    plans = {path: q for path in tensors if isinstance(q := planned[path], QArray)}
    if not plans:
        raise ValueError("it has no float weight that the recipe quantizes.")
    return {path: _as_filter(q) for path, q in plans.items()} if is_torch else plans


def _as_filter(q: QArray) -> QArray:
    """Marks the window of a PyTorch convolution, which follows its input channels."""
    is_filter = q.layout.size(Role.STACK) == 1 and q.shape[1] > 1
    layout = dataclasses.replace(q.item_layout, taps=math.prod(q.shape[2:]) if is_filter else 1)
    return dataclasses.replace(q, item_layout=layout)


def _quantize(tensor: Tensor, plan: QArray, path: str) -> Plain:
    # Columns share nothing, unless the format has a scale for the whole matrix.
    _, depth, columns = plan.layout.matrices_shape
    is_whole = plan.spec.per_tensor or plan.unit is not None
    step = columns if is_whole else max(CHUNK // depth // TILE, 1) * TILE
    # A last chunk narrower than a tile would not be padded, so it joins the one before.
    cuts = range(step, columns - TILE + 1, step)
    shapes, values = part_shapes(plan.spec, plan.layout), tensor.read()
    parts: dict[str, np.ndarray] = {}
    for number, matrix in enumerate(plan.layout.to_matrices(values)):  # type: ignore[arg-type]
        for start, chunk in zip((0, *cuts), np.split(matrix.T, cuts)):
            layout = Layout.from_axes(chunk.shape, 1)
            q = store(np.array(chunk, order="C"), plan.spec, layout, f"the weight {path!r}")
            for name, part in to_plain(q).parts.items():
                if name not in parts:
                    parts[name] = np.empty(shapes[name], part.dtype)
                at = (number, slice(start, start + len(chunk))) if name in BY_COLUMN else number
                parts[name][at] = part.read()[0]
    tensors = {name: Tensor.of(part) for name, part in parts.items()}
    return Plain(plan.spec, plan.item_layout, plan.dtype, tensors, plan.codes.shape[:-4])
