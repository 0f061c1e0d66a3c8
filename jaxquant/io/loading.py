"""Puts an opened file's tree on devices, in the caller's modules and shardings."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding
from tqdm import tqdm

from jaxquant.arrays import QArray
from jaxquant.arrays.devices import part_shardings, place, repack
from jaxquant.arrays.packing import platform_of
from jaxquant.arrays.sharding import where_it_fits
from jaxquant.io.file_weight import FileWeight
from jaxquant.io.nodes import Unsaved, join, open_node, walk
from jaxquant.io.tensors import Tensor, blaming
from jaxquant.tree import is_array


def materialize(saved: Any, like: Any, sharding: Any) -> Any:
    """Reads each `Tensor` and `FileWeight` of a tree. See `load` for the other arguments."""
    total = sum(leaf.nbytes for _, leaf in walk(saved) if isinstance(leaf, Tensor | FileWeight))
    progress = tqdm(desc="Loading", total=total, unit="B", unit_scale=True, delay=2, leave=False)
    placed: dict[Any, Any] = {}

    def build(saved: Any, like: Any, sharding: Any, path: str, is_shared: bool) -> Any:
        wanted, given, node = open_node(like), open_node(sharding), open_node(saved)
        if given and given.is_box:
            return build(saved, like, given.children["value"], path, is_shared)
        if wanted and wanted.is_box:
            inner = wanted.children["value"]
            # A new NNX wrapper's ranges are an empty dict until its first call.
            inner = None if isinstance(inner, dict) and not inner else inner
            return wanted.rebuild([build(saved, inner, sharding, path, is_shared)])
        if isinstance(saved, Unsaved):
            if like is None:
                raise ValueError(f"{path!r} was a module's {saved.name}. Pass the module as like=.")
            return like
        _check_like(saved, like, path)
        if node:
            if given:
                _check_keys(node.children, given.children, path, "sharding")
            likes = wanted.children if wanted else {}
            children = [
                build(
                    node.children[key],
                    likes.get(key),
                    given.children.get(key) if given else sharding,
                    join(path, key),
                    is_shared=not given,
                )
                if key in node.children
                else likes[key]
                for key in (wanted or node).children
            ]
            return (wanted or node).rebuild(children)
        if not isinstance(saved, Tensor | FileWeight):
            return saved
        with blaming(f"at {path!r}"):
            if callable(sharding):
                sharding = sharding(path, jax.ShapeDtypeStruct(saved.shape, saved.dtype))
            elif is_shared and isinstance(sharding, NamedSharding):
                sharding = where_it_fits(sharding, saved.shape)
            key = id(saved), *jax.tree.leaves(sharding)
            if key not in placed:
                read: Any = _weight if isinstance(saved, FileWeight) else _array
                placed[key] = read(saved, sharding)
        progress.update(saved.nbytes)
        return placed[key]

    with progress:
        return build(saved, like, sharding, "", is_shared=False)


def _check_like(saved: Any, like: Any, path: str) -> None:
    node, wanted = open_node(saved), open_node(like)
    if node and wanted:
        return _check_keys(node.children, wanted.children, path, "like")
    is_scalar = getattr(like, "shape", None) == () and not isinstance(saved, Tensor | FileWeight)
    if like is None or not (node or wanted or (is_array(like) and not is_scalar)):
        return
    has, needs = (getattr(x, "shape", type(x).__name__) for x in (saved, like))
    # A key's data has one more axis than the key.
    if has != needs and not (getattr(saved, "kind", "").startswith("key:") and has[:-1] == needs):
        raise ValueError(f"at {path!r} it has {has}, but like= has {needs}.")


def _check_keys(saved: Mapping[Any, Any], given: Mapping[Any, Any], path: str, name: str) -> None:
    """Branches that hold nothing need not match: an NNX module has some that its state lacks."""
    for key, child in (*given.items(), *saved.items()):
        if (key not in saved or key not in given) and any(x is not None for _, x in walk(child)):
            ours, theirs = ("has", "lacks") if key in saved else ("lacks", "has")
            raise ValueError(f"it {ours} {join(path, key)!r}, which {name}= {theirs}.")


def _array(tensor: Tensor, sharding: Any) -> Any:
    array = tensor.read()
    # Without x64, JAX would drop half of a 64-bit value.
    is_too_wide = jax.dtypes.canonicalize_dtype(tensor.dtype) != tensor.dtype
    if is_too_wide or (sharding is None and tensor.kind in ("numpy", "scalar")):
        return array[()] if tensor.kind == "scalar" else np.array(array)
    # A mapped array is copied, or a CPU device might go on using the file's own pages.
    take = np.asarray if array.flags.owndata and sharding is None else np.array
    x = _assemble(tensor.shape, sharding, lambda index: take(array[index]))
    if tensor.kind.startswith("key:"):
        return jax.random.wrap_key_data(x, impl=tensor.kind.removeprefix("key:"))
    if tensor.kind == "weak":
        return jnp.vectorize(partial(jax.lax.full_like, np.zeros((), x.dtype).item()))(x)
    return x


def _weight(plain: FileWeight, sharding: Any) -> QArray:
    """Takes the sharding of the float weight, or a `QArray` that has one for each part."""
    names = plain.skeleton()
    if isinstance(sharding, QArray):
        names = dataclasses.replace(names, unsplit=sharding.unsplit)
        shardings = dataclasses.replace(sharding, packing=names.packing)
    elif isinstance(sharding, NamedSharding):
        shardings = part_shardings(plain.abstract(), sharding)
    else:
        shardings = jax.tree.map(lambda _: sharding, names)

    def part(name: str, own: Any) -> jax.Array:
        block = partial(plain.tiled, name, plain.parts[name].read())
        return _assemble(plain.tiled_shape(name), own, block)

    q = jax.tree.map(part, names, shardings)
    # The parts are already in place, but the weight's type may have more to record.
    q = place(q, sharding) if isinstance(sharding, NamedSharding) else q
    return repack(q, platform_of(q.codes))


def _assemble(shape: tuple[int, ...], sharding: Any, block: Any) -> jax.Array:
    if sharding is None:
        return jax.device_put(block((slice(None),) * len(shape)))
    if not isinstance(sharding, Sharding):
        raise TypeError(f"expected a sharding or None, got {sharding!r}.")
    return jax.make_array_from_callback(shape, sharding, block)
