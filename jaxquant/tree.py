"""Quantizes the weights in a pytree, with no model at hand."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from tqdm import tqdm

from jaxquant._errors import unknown
from jaxquant.arrays import Layout, QArray, Spec, dequantize, devices
from jaxquant.arrays.layout import Axes
from jaxquant.arrays.packing import PLATFORMS, platform_of
from jaxquant.arrays.sharding import move, where_it_fits
from jaxquant.arrays.storing import store
from jaxquant.naming import (
    Kind,
    Shapes,
    describe,
    guess_layout,
    is_convolution,
    layout_of,
    select_weights,
)
from jaxquant.recipe import Recipe, as_recipe, matches

ContractAxes = Axes | Callable[[str, Any], Axes | None] | None


class TreePlan(NamedTuple):
    """What becomes of a tree's float leaves of two or more axes.

    Attributes:
        formats: For the position of each leaf to store, its path, format and layout.
        left_float: The leaves that their names, and not the caller, kept float.
    """

    formats: dict[int, tuple[str, Spec, Layout]]
    left_float: dict[str, Kind]

    def warn(self) -> None:
        """Tells the caller's caller of the matrices that could have been weights."""
        doubtful = {path: kind for path, kind in self.left_float.items() if kind != Kind.VECTORS}
        if doubtful:
            warnings.warn(f"Some matrices stay float.{_listing(doubtful)}", stacklevel=3)


def quantize_tree(
    params: Any,
    recipe: Recipe | str,
    *,
    contract_axes: ContractAxes = None,
    sharding: Any = None,
) -> Any:
    """Quantizes the weights in a pytree, which it finds by their names.

    It knows the names of Flax, Keras, Haiku, PyTorch, Equinox and Gemma, and warns of any matrix
    that it leaves float, other than biases and scales. A rule that names a leaf decides for it.
    Given the model, `convert` is surer: it sees how each leaf is used.

    Args:
        params: Any pytree. Stored weights are kept as they are.
        recipe: A `Recipe`, or the name of a preset.
        contract_axes: The axes that each weight's product sums over, or a function of the path
            and the leaf that returns them, or None to leave it float. By default, those that the
            weight's name has in its framework.
        sharding: A `NamedSharding` or a tree of them, as for the float leaves. One for a whole
            branch replicates what it cannot split, and with None a leaf keeps its own.

    Returns:
        The same tree, with each weight as a `QArray`.

    Raises:
        ValueError: If the result would hold no stored weight, or a rule matches nothing.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> jq.quantize_tree({"kernel": jnp.ones((64, 32))}, "w8")
        {'kernel': QArray(int8, shape=(64, 32), dtype=float32)}
    """
    paths, leaves, tree = flatten(params)
    plan = plan_tree(paths, leaves, as_recipe(recipe), contract_axes, is_bare=is_array(params))
    stored = store_leaves(leaves, plan.formats, leaf_shardings(params, sharding))
    plan.warn()
    return tree.unflatten(stored)


def dequantize_tree(params: Any) -> Any:
    """Turns a tree's stored weights back into floats.

    Args:
        params: Any pytree.

    Returns:
        The same tree, with each `QArray` as the float array that it stands for.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> jq.dequantize_tree(jq.quantize_tree([jnp.ones((64, 32))], "w8"))[0].shape
        (64, 32)
    """
    return jax.tree.map(lambda x: dequantize(x) if is_stored(x) else x, params, is_leaf=is_stored)


def repack(params: Any, platform: str) -> Any:
    """Packs a tree's stored weights for a platform. Their values and devices do not change.

    `convert`, `quantize_tree` and `load` already pack for the device that a weight goes to. A
    weight that is packed for another platform gives the same answers, but more slowly.

    Args:
        params: Any pytree. Its arrays may be abstract, as in a template for Orbax.
        platform: `"cpu"`, `"cuda"` or `"tpu"`.

    Returns:
        The same tree, with each `QArray` in that platform's packing.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> stored = jq.quantize_tree({"kernel": jnp.ones((64, 32))}, "w4")
        >>> jq.repack(stored, "tpu")["kernel"].codes.dtype
        dtype(int4)
    """
    platform = "cuda" if platform == "gpu" else platform  # As `jax.default_backend` calls it.
    if platform not in PLATFORMS:
        raise unknown("platform", platform, PLATFORMS)
    _, leaves, tree = flatten(params)
    # Tied weights stay one array.
    stored = {id(leaf): leaf for leaf in leaves if is_stored(leaf)}
    progress = tqdm(stored.items(), "Repacking", delay=2, leave=False)
    packed = {key: devices.repack(q, platform) for key, q in progress}
    return tree.unflatten([packed.get(id(leaf), leaf) for leaf in leaves])


def plan_tree(
    paths: Sequence[str],
    leaves: Sequence[Any],
    recipe: Recipe,
    contract_axes: ContractAxes,
    input_first: Sequence[str] = (),
    is_bare: bool = False,
) -> TreePlan:
    """Chooses formats and layouts from names and shapes alone, for trees and files alike.

    Args:
        input_first: Patterns for weights that are `[..., input, output]`.
        is_bare: The tree is one array, so its path says nothing of a framework.
    """
    shapes = Shapes({path: leaf.shape for path, leaf in zip(paths, leaves) if is_array(leaf)})
    is_flax = shapes.has_flax_names and not shapes.has_torch_names
    if input_first and (is_flax or contract_axes is not None):
        raise ValueError("input_first is for PyTorch's names, and without contract_axes.")
    positions = [i for i, x in enumerate(leaves) if is_float(x) and x.ndim > 1 and x.size]
    matrices = {paths[i]: leaves[i].shape for i in positions}
    recipe.check_rules(matrices, paths)
    patterns = [rule.pattern for rule in recipe.rules if rule.weights]
    kinds = select_weights(matrices, shapes, [*patterns, *input_first])

    def layout(path: str, leaf: Any) -> Layout | None:
        if any(matches(pattern, path) for pattern in input_first):
            return layout_of(path, leaf.shape, -2)
        if contract_axes is None:
            return guess_layout("kernel" if is_bare else path, leaf.shape, shapes)
        axes = contract_axes(path, leaf) if callable(contract_axes) else contract_axes
        return None if axes is None else layout_of(path, leaf.shape, axes)

    plan = TreePlan({}, {})
    for i in positions:
        path, leaf, (spec, _) = paths[i], leaves[i], recipe.formats(paths[i])
        if spec is None or is_stored(leaf):
            continue
        if kinds[path] != Kind.WEIGHT:
            plan.left_float[path] = kinds[path]
        elif own := layout(path, leaf):
            is_window = is_convolution(path, own)
            plan.formats[i] = path, replace(spec, rotate=False) if is_window else spec, own
    if not plan.formats and not any(map(is_stored, leaves)):
        types = ", ".join(sorted({type(leaf).__name__ for leaf in leaves})) or "nothing"
        no_matrix = f" It holds {types}, with no float array of two or more axes."
        cause = _listing(plan.left_float) if matrices else no_matrix
        raise ValueError(f"The tree has no float weight that the recipe quantizes.{cause}")
    return plan


def _listing(left_float: Mapping[str, Kind]) -> str:
    advice = " A rule that names one stores it, or with None keeps it float:"
    return "\n  ".join([advice, *describe(left_float)]) if left_float else ""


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
    """Expands `sharding`, a prefix of `params`, to one for each leaf that `flatten` gives."""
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
    """`jax.device_put` for any leaf. A stored weight is repacked for its new devices."""
    if sharding is None or not is_array(leaf):
        return leaf
    if not is_stored(leaf):
        return move(leaf, sharding)
    placed = devices.place(leaf, sharding)
    return devices.repack(placed, platform_of(placed.codes))


def flatten(params: Any) -> tuple[list[str], list[Any], Any]:
    """Paths, leaves and structure, with each `QArray` as one leaf."""
    items, tree = jax.tree.flatten_with_path(params, is_leaf=is_stored)
    # A key with a slash in it can spell another leaf's path, but ranges and rules go by name.
    paths = numbered(_path(keys) for keys, _ in items)
    return paths, [leaf for _, leaf in items], tree


def numbered(paths: Iterable[str]) -> list[str]:
    """The paths, with `#2`, `#3` and so on after those that repeat an earlier one."""
    result, counts = [], Counter[str]()
    for path in paths:
        counts[path] += 1
        result.append(path if counts[path] == 1 else f"{path}#{counts[path]}")
    return result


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
