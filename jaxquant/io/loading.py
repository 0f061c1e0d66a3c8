"""Puts an opened file's tree on devices, in the caller's modules and shardings."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jax.typing import ArrayLike
from tqdm import tqdm

from jaxquant.arrays import QArray
from jaxquant.arrays.devices import part_shardings, place, repack
from jaxquant.arrays.packing import platform_of
from jaxquant.arrays.sharding import where_it_fits
from jaxquant.io.file_weight import FileLeaf, FileWeight
from jaxquant.io.nodes import Unsaved, join, open_node, walk
from jaxquant.io.tensors import LazyTensor, blaming
from jaxquant.tree import is_array


def materialize(saved: Any, like: Any = None, sharding: Any = None) -> Any:
    """Reads each `FileLeaf` of a tree onto its devices. See `load` for the other arguments."""
    total = sum(leaf.nbytes for _, leaf in walk(saved) if isinstance(leaf, FileLeaf))
    progress = tqdm(desc="Loading", total=total, unit="B", unit_scale=True, delay=2, leave=False)
    placed: dict[Hashable, Any] = {}

    def build(saved: Any, like: Any, sharding: Any, path: str, is_inherited: bool) -> Any:
        """A sharding `is_inherited` if it was given for a whole branch, and not for this leaf."""
        node, like_node, sharding_node = map(open_node, (saved, like, sharding))
        if sharding_node and sharding_node.is_box:
            return build(saved, like, sharding_node.children["value"], path, is_inherited)
        if like_node and like_node.is_box:
            inner = like_node.children["value"]
            # A new NNX wrapper's ranges are an empty dict until its first call.
            inner = None if isinstance(inner, dict) and not inner else inner
            return like_node.rebuild([build(saved, inner, sharding, path, is_inherited)])
        if isinstance(saved, Unsaved):
            if like is None:
                raise ValueError(f"{path!r} was a module's {saved.name}. Pass the module as like=.")
            return like
        _check_like(saved, like, path)
        if not node:
            return (
                read(saved, sharding, path, is_inherited) if isinstance(saved, FileLeaf) else saved
            )
        if sharding_node:
            _check_keys(node.children, sharding_node.children, path, "sharding")
        likes, container = like_node.children if like_node else {}, like_node or node

        def child(key: Hashable) -> Any:
            if key not in node.children:
                return likes[key]
            own = sharding_node.children.get(key) if sharding_node else sharding
            return build(
                node.children[key], likes.get(key), own, join(path, key), not sharding_node
            )

        return container.rebuild(list(map(child, container.children)))

    def read(leaf: FileLeaf, sharding: Any, path: str, is_inherited: bool) -> Any:
        with blaming(f"at {path!r}"):
            if callable(sharding):
                sharding = sharding(path, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
            elif is_inherited and isinstance(sharding, NamedSharding):
                sharding = where_it_fits(sharding, leaf.shape)
            key = id(leaf), *jax.tree.leaves(sharding)  # A tied weight is read once.
            if key not in placed:
                placed[key] = (
                    _weight(leaf, sharding)
                    if isinstance(leaf, FileWeight)
                    else _array(leaf, sharding)
                )
        progress.update(leaf.nbytes)
        return placed[key]

    with progress:
        return build(saved, like, sharding, "", is_inherited=False)


def _check_like(saved: Any, like: Any, path: str) -> None:
    node, wanted = open_node(saved), open_node(like)
    if node and wanted:
        return _check_keys(node.children, wanted.children, path, "like")
    is_scalar = getattr(like, "shape", None) == () and not isinstance(saved, FileLeaf)
    if like is None or not (node or wanted or (is_array(like) and not is_scalar)):
        return
    has, needs = (getattr(x, "shape", type(x).__name__) for x in (saved, like))
    # A key's data has one more axis than the key.
    if has != needs and not (getattr(saved, "kind", "").startswith("key:") and has[:-1] == needs):
        raise ValueError(f"at {path!r} it has {has}, but like= has {needs}.")


def _check_keys(saved: Mapping[Any, Any], given: Mapping[Any, Any], path: str, name: str) -> None:
    """Raises if two nodes differ in a child that holds anything.

    An NNX module has empty branches that its state lacks, so those need not match.
    """
    for key, child in (*given.items(), *saved.items()):
        if (key not in saved or key not in given) and any(x is not None for _, x in walk(child)):
            ours, theirs = ("has", "lacks") if key in saved else ("lacks", "has")
            raise ValueError(f"it {ours} {join(path, key)!r}, which {name}= {theirs}.")


def _array(tensor: LazyTensor, sharding: Sharding | None) -> Any:
    array = tensor.read()
    # Without x64, JAX would drop half of a 64-bit value.
    is_too_wide = jax.dtypes.canonicalize_dtype(tensor.dtype) != tensor.dtype
    if is_too_wide or (sharding is None and tensor.kind in ("numpy", "scalar")):
        return array[()] if tensor.kind == "scalar" else np.array(array)
    # A mapped array is copied, or a CPU device might go on using the file's own pages.
    take: Any = np.asarray if array.flags.owndata and sharding is None else np.array
    x = _assemble(tensor.shape, sharding, lambda index: take(array[index]))
    if tensor.kind.startswith("key:"):
        return jax.random.wrap_key_data(x, impl=tensor.kind.removeprefix("key:"))
    if tensor.kind == "weak":
        return jnp.vectorize(partial(jax.lax.full_like, np.zeros((), x.dtype).item()))(x)
    return x


def _weight(weight: FileWeight, sharding: Any) -> QArray:
    """Reads a weight, given its sharding as floats or a `QArray` with one for each part."""
    names = weight.skeleton()
    if isinstance(sharding, QArray):
        names = dataclasses.replace(names, unsplit=sharding.unsplit)
        shardings = dataclasses.replace(sharding, packing=names.packing)
    elif isinstance(sharding, NamedSharding):
        shardings = part_shardings(weight.abstract(), sharding)
    else:
        shardings = jax.tree.map(lambda _: sharding, names)

    def part(name: str, own: Sharding | None) -> jax.Array:
        block = partial(weight.tiled, name, weight.parts[name].read())
        return _assemble(weight.tiled_shape(name), own, block)

    q = jax.tree.map(part, names, shardings)
    # The parts are already in place, but the weight's type may have more to record.
    q = place(q, sharding) if isinstance(sharding, NamedSharding) else q
    return repack(q, platform_of(q.codes))


def _assemble(
    shape: tuple[int, ...], sharding: Sharding | None, block: Callable[..., ArrayLike]
) -> jax.Array:
    """Makes an array from a function that reads the block at a tuple of slices."""
    if sharding is None:
        return jax.device_put(block((slice(None),) * len(shape)))
    if not isinstance(sharding, Sharding):
        raise TypeError(f"expected a sharding or None, got {sharding!r}.")
    return jax.make_array_from_callback(shape, sharding, block)
