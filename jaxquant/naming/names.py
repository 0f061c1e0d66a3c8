"""A leaf's path as the names of the leaf and its layer, and the shapes of its neighbours."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

Shape = tuple[int, ...]

TABLE_NAME = re.compile(r"wte|(.*_)?emb(ed(dings?)?)?(_table|_tokens)?")


class Name(NamedTuple):
    """`layers.0.fc.weight` has the prefix `layers.0.fc.`, the layer `fc` and the leaf `weight`."""

    prefix: str
    layer: str
    leaf: str

    @classmethod
    def of(cls, path: str) -> "Name":
        """Slashes or dots join names. Keras may add `:0`, and a repeated path has `#2`."""
        path = re.sub(r"[#:]\d+$", "", path)
        *_, layer, leaf = "", *re.split("[/.]", path)
        return cls(path.removesuffix(leaf), layer.lower(), leaf.lower())


class Shapes:
    """The shapes of a tree's arrays, by name."""

    def __init__(self, by_path: Mapping[str, Shape]) -> None:
        self._by_name = {Name.of(path): shape for path, shape in by_path.items()}

    def beside(self, name: Name, leaf: str) -> Shape | None:
        """The shape of another leaf of the same layer, if there is one."""
        return self._by_name.get(name._replace(leaf=leaf))

    def bias(self, name: Name) -> Shape | None:
        return self.beside(name, "b" if name.leaf == "w" else "bias")

    @cached_property
    def has_flax_names(self) -> bool:
        """Keras names and lays out its weights as Flax does."""
        return any(name.leaf in ("kernel", "embedding") for name in self._by_name)

    @cached_property
    def has_torch_names(self) -> bool:
        """Equinox names and lays out its weights as PyTorch does, whose weight norm nests them."""
        return any("weight" in (name.leaf, name.layer) for name in self._by_name)
