"""Separates the arrays of a function's arguments from everything else in them."""

import functools
from collections import UserDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxquant.tree import is_array, is_stored


@dataclass(frozen=True, eq=False)
class _Other:
    """A leaf that is not an array. One that cannot be hashed equals only itself."""

    leaf: Any

    def _key(self) -> object:
        try:
            hash(self.leaf)
        except TypeError:
            return id(self.leaf)
        return type(self.leaf), self.leaf  # With its type, since `1 == True == 1.0`.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Other) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


@jax.tree_util.register_static
@dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays."""

    tree: Any
    # None marks an array's place.
    others: tuple[_Other | None, ...]

    @classmethod
    def split(cls, value: Any) -> tuple["Skeleton", list[Any]]:
        leaves, tree = jax.tree.flatten(value, is_leaf=is_stored)
        others = tuple(None if is_array(leaf) else _Other(leaf) for leaf in leaves)
        return cls(tree, others), [leaf for leaf, other in zip(leaves, others) if other is None]

    def fill(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return self.tree.unflatten(next(rest) if o is None else o.leaf for o in self.others)


def with_open_mappings(tree: Any) -> Any:
    """`tree`, with a pytree for each dictionary that JAX takes for a leaf, as a tokenizer's."""

    def opened(leaf: Any) -> Any:
        if isinstance(leaf, dict | UserDict) and hides_arrays(leaf):
            return _pytree_subclass(type(leaf))(with_open_mappings(dict(leaf)))
        return leaf

    return jax.tree.map(opened, tree, is_leaf=is_stored)


@functools.cache
def _pytree_subclass(cls: type) -> type:
    subclass = type(cls.__name__, (cls,), {})
    jax.tree_util.register_pytree_with_keys(
        subclass,
        lambda held: ([(jax.tree_util.DictKey(key), held[key]) for key in held], tuple(held)),
        lambda keys, values: subclass(dict(zip(keys, values))),
    )
    return subclass


def hides_arrays(leaf: Any, depth: int = 4) -> bool:
    """Whether a leaf is an object that holds arrays, which JAX would take for constants."""
    if depth == 0 or is_array(leaf) or callable(leaf):
        return False
    names = [*getattr(leaf, "__dict__", ()), *getattr(leaf, "__slots__", ())]
    held = leaf.values() if isinstance(leaf, Mapping) else (getattr(leaf, n, None) for n in names)
    return any(is_array(x) or hides_arrays(x, depth - 1) for x in jax.tree.leaves(list(held)))
