"""A tree as JSON that refers to named tensors, and back. Decoding builds only the types here."""

import dataclasses
import enum
import math
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxquant.arrays import Layout, QArray, Role, Spec
from jaxquant.arrays.basis import Basis, CentredBasis
from jaxquant.arrays.qarray import Adapter
from jaxquant.arrays.storing import check_has_values
from jaxquant.io.file_weight import FileLeaf, FileWeight, to_file_weight
from jaxquant.io.nodes import Unsaved, join, open_node
from jaxquant.io.tensors import DTYPES, LazyTensor, blaming
from jaxquant.ranges import Observer, Range
from jaxquant.recipe import Inherit, Recipe, Rule
from jaxquant.scale_table import ScaleAlgo, ScaleTable
from jaxquant.tree import is_array

RECORDS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        Adapter,
        Basis,
        CentredBasis,
        Observer,
        Range,
        Recipe,
        Rule,
        ScaleTable,
        Spec,
        Unsaved,
    )
}
ENUMS: dict[str, Any] = {cls.__name__: cls for cls in (Inherit, ScaleAlgo)}
SEQUENCES = {"list": list, "tuple": tuple}
NUMBERS = {"float": float, "complex": complex}


class Encoder:
    """Gathers a tree's `arrays` while it describes the tree. What appears twice is kept once."""

    def __init__(self, progress: tqdm) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._progress = progress
        self._seen: dict[int, tuple[Any, Any]] = {}

    def encode(self, x: Any, path: str = "", in_module: bool = False) -> Any:
        """Describes `x` as JSON. Inside a module, a leaf that is not data becomes `Unsaved`."""
        x = x.item() if isinstance(x, np.character) else x
        cls, name = type(x), type(x).__name__
        if x is None or cls in (bool, int, str) or (cls is float and math.isfinite(x)):
            return x
        if cls in NUMBERS.values() or cls is bytes:
            return {"type": name, "value": x.hex() if cls is bytes else repr(x)}
        if isinstance(x, enum.Enum) and cls in ENUMS.values():
            return {"type": name, "value": x.name}
        if is_array(x) or isinstance(x, FileLeaf):
            if id(x) not in self._seen:  # Holding `x` keeps its id from being reused.
                self._seen[id(x)] = x, self._leaf(x, path or "weight")
            return self._seen[id(x)][1]
        if cls in RECORDS.values():
            names = getattr(x, "_fields", None) or [field.name for field in dataclasses.fields(x)]
            return {"type": name} | {n: self.encode(getattr(x, n), join(path, n)) for n in names}
        if (node := open_node(x)) is None:
            if in_module:
                return self.encode(Unsaved(name))
            raise TypeError(f"Cannot save the {name} at {path!r}: it is neither data nor a pytree.")
        if node.is_box:
            return self.encode(node.children["value"], path, True)
        flax = sys.modules.get("flax.core")
        is_known = cls in (dict, OrderedDict, list, tuple, flax and flax.FrozenDict)
        items = [
            [self._key(key, path), self.encode(child, join(path, key), in_module or not is_known)]
            for key, child in node.children.items()
        ]
        if cls in SEQUENCES.values():
            items = [child for _, child in items]
        return {"type": name if is_known else "dict", "items": items}

    def _key(self, key: Any, path: str) -> Any:
        """Encodes a dict's key. A NumPy scalar becomes its Python number, which is an equal key."""
        key = jax.tree.map(lambda x: x.item() if isinstance(x, np.generic) else x, key)
        return self.encode(key, path)

    def _leaf(self, x: Any, path: str) -> dict[str, Any]:
        for part in jax.tree.leaves(x):
            check_has_values(part, f"Cannot save {path!r}: it")
            if isinstance(part, jax.core.Tracer):
                raise TypeError(f"Cannot save {path!r}: it is traced, with no values.")
            if isinstance(part, jax.Array) and not (
                part.is_fully_addressable or part.is_fully_replicated
            ):
                raise ValueError(f"Cannot save {path!r}: other processes hold parts. Use Orbax.")
        self._progress.update()
        if isinstance(x, QArray | FileWeight):
            return self._weight(to_file_weight(x) if isinstance(x, QArray) else x, path)
        tensor = x if isinstance(x, LazyTensor) else _as_tensor(x)
        entry, array = {"type": "array", "kind": tensor.kind}, tensor.read()
        if array.dtype.newbyteorder("=") not in DTYPES.values():
            if array.dtype.type is np.void:
                raise TypeError(f"Cannot save {path!r}: it has the structured dtype {array.dtype}.")
            entry["dtype"], array = array.dtype.name, array[..., None].view(np.uint8)
        return entry | {"tensor": self._add(path, array)}

    def _weight(self, weight: FileWeight, path: str) -> dict[str, Any]:
        return {
            "type": "QArray",
            "spec": self.encode(weight.spec),
            "dtype": weight.dtype.name,
            "leading": weight.leading,
            "shape": weight.item_layout.shape,
            "runs": [[role.name.lower(), size] for role, size in weight.item_layout.runs],
            "taps": weight.item_layout.taps,
            "basis_block": weight.basis_block,
            "unsplit": self.encode(weight.unsplit),
            "tensors": {n: self._add(f"{path}.{n}", t.read()) for n, t in weight.parts.items()},
        }

    def _add(self, name: str, array: np.ndarray) -> str:
        while name in self.arrays or name == "__metadata__":
            name += "'"
        # The checksum is taken of these bytes, so they must be the ones that the file will hold.
        self.arrays[name] = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        return name


def _as_tensor(x: Any) -> LazyTensor:
    if not isinstance(x, jax.Array):
        return LazyTensor.of(x, "numpy" if isinstance(x, np.ndarray) else "scalar")
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return LazyTensor.of(jax.random.key_data(x), f"key:{jax.random.key_impl(x)}")
    return LazyTensor.of(x, "weak" if jax.typeof(x).weak_type else "jax")


class Decoder:
    """Rebuilds a tree with a `LazyTensor` for each array and a `FileWeight` for each `QArray`."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self._tensors = tensors
        self._seen: dict[str, FileLeaf] = {}

    def decode(self, entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        match name := entry["type"]:
            case "array":
                return self._seen.setdefault(entry["tensor"], self._array(entry))
            case "QArray":
                with blaming(f"the weight of {(codes := entry['tensors']['codes'])!r}"):
                    return self._seen.setdefault(codes, self._weight(entry))
            case "dict" | "OrderedDict" | "FrozenDict":
                items = {self.decode(key): self.decode(child) for key, child in entry["items"]}
                if name == "FrozenDict":
                    from flax.core import FrozenDict

                    return FrozenDict(items)
                return items if name == "dict" else OrderedDict(items)
            case "bytes":
                return bytes.fromhex(entry["value"])
        if name in SEQUENCES:
            return SEQUENCES[name](map(self.decode, entry["items"]))
        if name in NUMBERS:
            return NUMBERS[name](entry["value"])
        if name in ENUMS:
            return ENUMS[name][entry["value"]]
        if name in RECORDS:
            return RECORDS[name](**{n: self.decode(x) for n, x in entry.items() if n != "type"})
        raise ValueError(f"its tree holds the unknown type {name!r}.")

    def _array(self, entry: dict[str, Any]) -> LazyTensor:
        raw = dataclasses.replace(self._tensors[entry["tensor"]], kind=entry["kind"])
        if "dtype" not in entry:
            return raw
        dtype = jnp.dtype(entry["dtype"])
        return LazyTensor(
            raw.shape[:-1], dtype, lambda: raw.read().view(dtype).squeeze(-1), raw.kind
        )

    def _weight(self, entry: dict[str, Any]) -> FileWeight:
        runs = tuple((Role[role.upper()], size) for role, size in entry["runs"])
        return FileWeight(
            self.decode(entry["spec"]),
            Layout(tuple(entry["shape"]), runs, entry["taps"]),
            jnp.dtype(entry["dtype"]),
            {part: self._tensors[name] for part, name in entry["tensors"].items()},
            tuple(entry["leading"]),
            entry["basis_block"],
            self.decode(entry["unsplit"]),
        )
