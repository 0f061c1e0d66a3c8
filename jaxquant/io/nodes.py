"""Walks trees one level at a time. Unlike JAX, it keeps a dict's order and takes any keys."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax

from jaxquant.arrays import QArray


class Branch(NamedTuple):
    children: dict[Any, Any]
    rebuild: Callable[[Sequence[Any]], Any]
    # NNX variables and Linen's partitioning boxes only wrap a value, and add nothing to its path.
    is_box: bool = False


@dataclass(frozen=True)
class Unsaved:
    """Stands for a module's leaf that is not data, such as a function."""

    name: str


def open_node(tree: Any) -> Branch | None:
    """The children of a tree's root, or None for a leaf. None and a `QArray` count as leaves."""
    if type(tree) in (dict, OrderedDict):
        return Branch(tree, lambda values: type(tree)(zip(tree, values)))
    if tree is None or isinstance(tree, QArray) or jax.tree_util.all_leaves([tree]):
        return None
    items, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    children = {_label(key): child for (key,), child in items}
    is_box = [key for (key,), _ in items] == [jax.tree_util.GetAttrKey("value")]
    return Branch(children, partial(jax.tree.unflatten, structure), is_box)


def walk(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf and its path."""
    if (node := open_node(tree)) is None:
        yield path, tree
        return
    for key, child in node.children.items():
        yield from walk(child, join(path, key))


def map_leaves(fn: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    if (node := open_node(tree)) is None:
        return fn(path, tree)
    return node.rebuild([map_leaves(fn, x, join(path, key)) for key, x in node.children.items()])


def join(path: str, key: Any) -> str:
    return f"{path}/{key}" if path else str(key)


def _label(key: Any) -> Any:
    return next((getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name)), key)
