"""Quantizes the weights in a pytree, with no model at hand."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from numpy.lib.array_utils import normalize_axis_tuple
from tqdm import tqdm

from jaxquant.arrays import Layout, QArray, Spec, dequantize
from jaxquant.arrays.devices import place
from jaxquant.arrays.layout import Axes
from jaxquant.arrays.sharding import move, where_it_fits
from jaxquant.arrays.storing import store
from jaxquant.recipe import Recipe, as_recipe

FLAX_WEIGHT_NAMES = ("kernel", "embedding")
FLAX_OTHER_NAMES = ("bias", "scale", "mean", "var")

ContractAxes = Axes | Callable[[str, Any], Axes | None] | None


def quantize_tree(
    params: Any,
    recipe: Recipe | str,
    *,
    contract_axes: ContractAxes = None,
    sharding: Any = None,
) -> Any:
    """The same tree with each weight as a `QArray`. Stored weights are kept as they are.

    Weights are the float leaves of two or more axes; in a tree with Flax's names, only those
    called `kernel` or `embedding`. Given the model, `convert` is surer: it sees how each is used.

    Args:
        contract_axes: The axes that each weight's product sums over, or a function of the path
            and the leaf that returns them, or None to leave it float. By default, Flax's layouts.
        sharding: A `NamedSharding` or a tree of them, as for the float leaves. One for a whole
            branch replicates what it cannot split, and with None a leaf keeps its own.
    """
    recipe = as_recipe(recipe)
    paths, leaves, tree = flatten(params)
    by_path = dict(zip(paths, leaves))
    weights = [i for i, leaf in enumerate(leaves) if is_float(leaf) and leaf.ndim > 1 and leaf.size]
    if has_flax_names(paths):
        weights = [i for i in weights if leaf_name(paths[i]) in FLAX_WEIGHT_NAMES]
    weights = [i for i in weights if leaf_name(paths[i]) not in FLAX_OTHER_NAMES]
    recipe.check_rules([paths[i] for i in weights], paths)

    formats = {}
    for i in weights:
        path, leaf, (spec, _) = paths[i], leaves[i], recipe.formats(paths[i])
        if contract_axes is None:
            bias = by_path.get(path.removesuffix(leaf_name(path)) + "bias")
            axes: Axes | None = _flax_contract_axes(path, leaf.shape, getattr(bias, "shape", None))
        else:
            axes = contract_axes(path, leaf) if callable(contract_axes) else contract_axes
        if spec is not None and axes is not None:
            formats[i] = path, spec, _layout(path, leaf.shape, axes)
    return tree.unflatten(store_leaves(leaves, formats, leaf_shardings(params, sharding)))


def dequantize_tree(params: Any) -> Any:
    """The same tree with each `QArray` as floats."""
    return jax.tree.map(lambda x: dequantize(x) if is_stored(x) else x, params, is_leaf=is_stored)


def store_leaves(
    leaves: list[Any],
    formats: Mapping[int, tuple[str, Spec, Layout]],
    shardings: Sequence[NamedSharding | None] = (),
) -> list[Any]:
    """Quantizes the leaves that have a format. An array that appears twice is stored once.

    Leaves go to their `shardings` one at a time, so the floats never fill the devices.
    """
    result, stored, targets = list(leaves), {}, dict(enumerate(shardings))
    for i, (path, spec, layout) in tqdm(formats.items(), "Quantizing", delay=2, leave=False):
        if not is_stored(leaves[i]):
            target = targets.pop(i, None)
            key = id(leaves[i]), spec, layout, target
            if key not in stored:
                q = store(put(leaves[i], target), spec, layout, f"The weight {path!r}")
                stored[key] = put(q, target)
            result[i] = stored[key]
    return [put(leaf, targets.get(i)) for i, leaf in enumerate(result)]


def leaf_shardings(params: Any, sharding: Any) -> list[NamedSharding | None]:
    """A prefix of `params` as a sharding for each leaf of `flatten`."""
    prefix: Any
    given, prefix = jax.tree.flatten(sharding, is_leaf=lambda node: node is None)
    result = []
    for own, branch in zip(given, prefix.flatten_up_to(params)):
        if not isinstance(own, NamedSharding | None):
            raise TypeError(f"sharding must hold NamedSharding or None, got {own!r}.")
        for leaf in jax.tree.leaves(branch, is_leaf=is_stored):
            is_shared = leaf is not branch and is_array(leaf)
            result.append(where_it_fits(own, leaf.shape) if own and is_shared else own)
    return result


def put(leaf: Any, sharding: NamedSharding | None) -> Any:
    if sharding is None or not is_array(leaf):
        return leaf
    return place(leaf, sharding) if is_stored(leaf) else move(leaf, sharding)


def flatten(params: Any) -> tuple[list[str], list[Any], Any]:
    """Paths, leaves and structure, with each `QArray` as one leaf."""
    items, tree = jax.tree.flatten_with_path(params, is_leaf=is_stored)
    paths, counts = [], Counter[str]()
    for keys, _ in items:
        # A key with a slash in it can spell another leaf's path, but ranges and rules go by name.
        counts[path := _path(keys)] += 1
        paths.append(path if counts[path] == 1 else f"{path}#{counts[path]}")
    return paths, [leaf for _, leaf in items], tree


def has_flax_names(paths: Collection[str]) -> bool:
    is_torch = any(path.endswith(".weight") for path in paths)
    return not is_torch and any(leaf_name(path) in FLAX_WEIGHT_NAMES for path in paths)


def leaf_name(path: str) -> str:
    return _segments(path)[-1]


def is_stored(leaf: Any) -> bool:
    return isinstance(leaf, QArray)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | QArray)


def is_float(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _path(keys: tuple[Any, ...]) -> str:
    # NNX variables and Linen's partitioning boxes wrap the array; the weight's name is theirs.
    while len(keys) > 1 and keys[-1] == jax.tree_util.GetAttrKey("value"):
        keys = keys[:-1]
    return jax.tree_util.keystr(keys, simple=True, separator="/") or "weight"


def _segments(path: str) -> list[str]:
    """A flattened tree, such as a checkpoint, often joins its names with dots."""
    return re.split("[/.]", re.sub(r"#\d+$", "", path))


def _flax_contract_axes(path: str, shape: tuple[int, ...], bias: tuple[int, ...] | None) -> Axes:
    """A kernel's axes are `[*stack, *contracted, *output]`, and its bias has all but the middle."""
    rank, layer = len(shape), ["", *_segments(path)][-2].lower()
    if leaf_name(path) == "embedding":
        return -1
    if layer in ("query", "key", "value") and rank > 2 and (bias is None or len(bias) == rank - 1):
        return -3
    for outputs in range(1, len(bias or ()) + 1):
        stack = len(bias or ()) - outputs
        if bias == shape[:stack] + shape[-outputs:] and stack + outputs < rank:
            return range(stack, rank - outputs)
    if layer == "out" and rank > 2:
        return (-3, -2)
    # Taking leading axes for a stack gives them their own scales, so it is the safe guess.
    return -2 if rank == 3 and "conv" not in layer else range(rank - 1)


def _layout(path: str, shape: tuple[int, ...], contract_axes: Axes) -> Layout:
    contract = normalize_axis_tuple(contract_axes, len(shape), f"contract_axes of {path!r}")
    outputs = [axis for axis in range(len(shape)) if axis not in contract]
    stack = [axis for axis in outputs[:-1] if axis < min(contract, default=0)]
    return Layout.from_axes(shape, contract, stack)
