"""Quantizes or converts a checkpoint on disk, without ever holding its float weights."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from jaxquant.arrays import Layout, QArray, Spec
from jaxquant.arrays.balancing import basis_of, measure_rows
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.storing import store, stored_shapes
from jaxquant.arrays.tiles import TILE
from jaxquant.io.checkpoints import is_gguf, open_checkpoint
from jaxquant.io.file_weight import BY_COLUMN, FileWeight, part_shapes, to_file_weight
from jaxquant.io.files import save
from jaxquant.io.nodes import map_leaves, walk
from jaxquant.io.published.compressed_writer import float_tables
from jaxquant.io.publishing import check_like, save_pretrained
from jaxquant.io.shards import find_shards
from jaxquant.io.tensors import LazyTensor, PathLike
from jaxquant.recipe import Recipe, Rule, as_recipe
from jaxquant.tree import ContractAxes, TreePlan, plan_tree

# Rounding makes several float32 copies, so it takes only about this many values at a time.
CHUNK = 2**21


class _Task(NamedTuple):
    tensor: LazyTensor
    spec: Spec
    layout: Layout


def quantize_file(
    source: PathLike,
    target: PathLike,
    recipe: Recipe | str,
    *,
    contract_axes: ContractAxes = None,
    input_first: str | Iterable[str] = (),
    like: PathLike | None = None,
) -> None:
    """Saves `quantize_tree` of a checkpoint, holding only the result and one float tensor.

    It finds the same weights as `quantize_tree`, and warns of the same matrices left float.

    Args:
        source: Anything that `load` or `load_pretrained` reads.
        target: The file to write, which `load` reads. If its name ends in `.gguf`, or given
            `like`, it is written by `save_pretrained`.
        recipe: A `Recipe`, or the name of a preset.
        contract_axes: As for `quantize_tree`.
        input_first: Patterns for the matrices of a PyTorch checkpoint that are `[input, output]`.
        like: As for `save_pretrained`. For a GGUF target it is `source` by default.

    Raises:
        ValueError: If the source has no float weight, or the target cannot hold the recipe.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> import jaxquant as jq
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     source, target = f"{folder}/float.safetensors", f"{folder}/w8.safetensors"
        ...     jq.save(source, {"fc.weight": np.ones((8, 64), np.float32)})
        ...     jq.quantize_file(source, target, "w8")
        ...     jq.load(target)
        {'fc.weight': QArray(int8, shape=(8, 64), dtype=float32)}
    """
    patterns = [input_first] if isinstance(input_first, str) else list(input_first)
    quantize_checkpoint(source, target, as_recipe(recipe), contract_axes, patterns, like).warn()


def convert_checkpoint(source: PathLike, target: PathLike, like: PathLike | None) -> None:
    """Writes a checkpoint in another format, with the same codes and scales."""
    like = _check_target(source, target, like)
    with open_checkpoint(source, "convert") as tree:
        _write(target, tree, like, None)


def quantize_checkpoint(
    source: PathLike,
    target: PathLike,
    recipe: Recipe,
    contract_axes: ContractAxes,
    input_first: Sequence[str],
    like: PathLike | None,
) -> TreePlan:
    """Does the work of `quantize_file`, and returns its plan so that the caller can report it."""
    like = _check_target(source, target, like)
    with open_checkpoint(source, "quantize") as tree:
        paths = [path or "weight" for path, _ in walk(tree)]
        leaves = [leaf for _, leaf in walk(tree)]
        Recipe(rules=[Rule(pattern, None) for pattern in input_first]).check_rules((), paths)
        abstract = list(map(_abstract, leaves))
        is_bare = isinstance(tree, LazyTensor)
        plan = plan_tree(paths, abstract, recipe, contract_axes, input_first, is_bare)
        if like and not is_gguf(target):
            for name in float_tables(paths, like):
                plan.formats.pop(paths.index(name), None)
        if not plan.formats:
            raise ValueError("it has no float weight that the recipe quantizes.")
        results = iter(_quantize_leaves(leaves, plan))
        _write(target, map_leaves(lambda *_: next(results), tree), like, recipe.activations)
    return plan


def _write(target: PathLike, tree: Any, like: Path | None, activations: Spec | None) -> None:
    if like is None:
        return save(target, tree)
    save_pretrained(target, tree, like=like, activations=None if is_gguf(target) else activations)


def _abstract(leaf: object) -> object:
    """The leaf as `load` would give it, without its values."""
    if isinstance(leaf, FileWeight):
        return leaf.abstract()
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if isinstance(leaf, LazyTensor) else leaf


def _quantize_leaves(leaves: Sequence[Any], plan: TreePlan) -> list[Any]:
    """Rounds each weight once, even a tied one. The largest go first, while little else is held."""
    tasks = {i: _Task(leaves[i], spec, layout) for i, (_, spec, layout) in plan.formats.items()}
    paths = {task: plan.formats[i][0] for i, task in tasks.items()}
    total, done = sum(task.tensor.nbytes for task in paths), {}
    with tqdm(desc="Quantizing", total=total, unit="B", unit_scale=True, delay=2) as progress:
        for task in sorted(paths, key=lambda task: -task.tensor.nbytes):
            done[task] = _quantize(task.tensor, stored_shapes(*task), paths[task])
            progress.update(task.tensor.nbytes)
    return [done[tasks[i]] if i in tasks else leaf for i, leaf in enumerate(leaves)]


def _check_target(source: PathLike, target: PathLike, like: PathLike | None) -> Path | None:
    """Refuses at the start what would fail at the end, or destroy the source.

    Returns:
        What `save_pretrained` takes as `like`, or None if the target is a file of our own.
    """
    source, target = Path(source), Path(target)
    template = Path(like) if like else source if is_gguf(target) else None
    is_folder = template is not None and not is_gguf(target)
    if (target.is_dir() and not is_folder) or not target.parent.is_dir():
        kind = "a folder" if is_folder else "a file"
        raise ValueError(f"Cannot write {target}: it must be {kind} in a folder that exists.")
    if target.exists():
        shards = find_shards(source)[0]
        if any(map(target.samefile, (*shards, *(shard.parent for shard in shards)))):
            raise ValueError(f"Cannot write {target}: it is part of the source.")
    if template:
        check_like(target, template)
    return template


def _quantize(tensor: LazyTensor, like: QArray, path: str) -> FileWeight:
    """Rounds a tensor, some columns at a time, to the format and layout of an abstract weight."""
    spec, (_, depth, columns) = like.spec, like.layout.matrices_shape
    # Columns share only their basis, unless the format has a scale for the whole matrix.
    is_whole = spec.per_tensor or like.unit is not None
    step = columns if is_whole else max(CHUNK // depth // TILE, 1) * TILE
    # A last chunk narrower than a tile would not be padded, so it joins the one before.
    cuts = range(step, columns - TILE + 1, step)
    shapes, parts = part_shapes(spec, like.layout), dict[str, np.ndarray]()
    for number, matrix in enumerate(like.layout.to_matrices(tensor.read())):
        basis = _basis(matrix, spec) if like.basis else None
        for start, chunk in zip((0, *cuts), np.split(matrix.T, cuts)):
            layout = Layout.from_axes(chunk.shape, 1)
            q = store(np.array(chunk, order="C"), spec, layout, f"the weight {path!r}", basis=basis)
            for name, part in to_file_weight(q).parts.items():
                if name not in parts:
                    parts[name] = np.empty(shapes[name], part.dtype)
                at = (number, slice(start, start + len(chunk))) if name in BY_COLUMN else number
                parts[name][at] = part.read()[0]
    tensors = {name: LazyTensor.of(part) for name, part in parts.items()}
    block = like.basis.block if like.basis else None
    return FileWeight(spec, like.item_layout, like.dtype, tensors, like.leading, block)


def _basis(matrix: np.ndarray, spec: Spec) -> Basis:
    """The basis of a whole `[depth, column]`, from a few of its rows at a time."""
    depth, columns = matrix.shape
    step = max(CHUNK // columns, 1)
    chunks = (matrix[None, i : i + step].astype(np.float32) for i in range(0, depth, step))
    rows = [jax.block_until_ready(_measure_rows(chunk, depth)) for chunk in chunks]
    return _basis_of(jax.tree.map(lambda *parts: np.concatenate(parts, 1), *rows), spec)


_measure_rows = jax.jit(measure_rows, static_argnums=1)
_basis_of = jax.jit(basis_of, static_argnums=1)
