"""Tells the leaves that are state from those that may be weights.

A cache, a running statistic or a codebook may well meet a product, but it changes between calls,
so it must not be stored as codes.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxquant.recipe import Recipe, matches
from jaxquant.transform.views import View
from jaxquant.tree import flatten, is_array, is_stored

STATE_NAMES = ("cache", "batch_stats")
# These are weights in any collection, as a frozen layer's are.
WEIGHT_NAMES = ("kernel", "weight", "w")

CHANGED = "the call changes it"


def declared_state(params: Any, paths: Sequence[str]) -> dict[int, str]:
    """Finds the leaves that Flax's names or types mark as state, and gives each one's reason."""
    split = [tuple(path.split("/")) for path in paths]
    # Where the tree holds Linen's variables, whose other collections lie beside "params".
    roots = {path[: path.index("params")] for path in split if "params" in path[:-1]}
    reasons = {}
    for i, (path, kind) in enumerate(zip(split, _nnx_state_kinds(params))):
        collections = [name for at, name in enumerate(path[:-1]) if path[:at] in roots]
        others = [name for name in collections if not name.endswith("params")]
        if kind:
            reasons[i] = f"it is {kind}, not a plain nnx.Param"
        elif path[-1] not in WEIGHT_NAMES and (named := [*others, *set(path) & {*STATE_NAMES}]):
            reasons[i] = f"it is in the collection {named[0]!r}"
    return reasons


def _nnx_state_kinds(params: Any) -> list[str | None]:
    """Describes what each array is to NNX, or gives None for one that may be a weight."""
    nnx: Any = sys.modules.get("flax.nnx")

    def is_variable(node: Any) -> bool:
        return nnx is not None and isinstance(node, nnx.Variable)

    nodes = jax.tree.leaves(params, is_leaf=lambda node: is_variable(node) or is_stored(node))
    # Beside variables, a bare array is a buffer, such as a filter bank.
    is_module = any(map(is_variable, nodes)) and isinstance(params, nnx.State)

    def kind(node: Any) -> str | None:
        if not is_variable(node):
            return "a bare array" if is_module else None
        is_weight = isinstance(node, nnx.Param) and not isinstance(node, nnx.LoRAParam)
        return None if is_weight else f"a {type(node).__name__}"

    return [kind(node) for node in nodes for leaf in flatten(node)[1] if is_array(leaf)]


def changed_leaves(
    paths: Sequence[str], leaves: Sequence[Any], result: Any, views: Sequence[View | None]
) -> set[int]:
    """The leaves that come back in `result` under their own name and shape, with other values."""
    positions = {path: i for i, path in enumerate(paths)}
    returned = [(path, x) for path, x in zip(*flatten(result)[:2]) if is_array(x)]
    changed: set[int] = set()
    matched: set[int] = set()
    for (path, x), view in zip(returned, views):
        segments = path.split("/")
        endings = ("/".join(segments[start:]) for start in range(len(segments)))
        i = next((positions[ending] for ending in endings if ending in positions), None)
        if i is not None and x.shape == leaves[i].shape:
            matched.add(i)
            if not (view and view.is_leaf(i, x.shape)):
                changed.add(i)
    # A position in a tuple is no name, unless the whole tree comes back.
    is_whole = len(matched) == len(paths)
    return {i for i in changed if is_whole or not paths[i].replace("/", "").isdigit()}


def without_ruled(state: Mapping[int, str], paths: Sequence[str], recipe: Recipe) -> dict[int, str]:
    """Drops the state that a rule names: one that matches only state must mean that state."""
    others = [path for i, path in enumerate(paths) if i not in state]
    aimed = [
        rule.pattern
        for rule in (recipe.rules if state else ())
        if rule.weights and not any(matches(rule.pattern, path) for path in others)
    ]
    return {i: why for i, why in state.items() if not any(matches(p, paths[i]) for p in aimed)}
