"""Carries a weight's sharding over to its codes and scales, and back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxquant.arrays.layout import Layout, Role
from jaxquant.arrays.packing import Packing
from jaxquant.arrays.spec import Spec

# What the first three axes of codes and scales run over.
PART_ROLES = (Role.STACK, Role.OUTPUT, Role.CONTRACT)

# For each axis of an array, the mesh axes that split it.
Splits = list[tuple[str, ...]]


def auto_sharded(fn: Callable[..., Any], out_specs: Callable[[], Any], *operands: Any) -> Any:
    """`fn(*operands)`, leaving explicit mesh axes to the compiler until the results.

    Packing reshapes sharded axes, which explicit sharding cannot type.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return fn(*operands)
    with jax.sharding.use_abstract_mesh(mesh):
        auto = jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=out_specs())
        return auto(*operands)


def move(x: Array, sharding: NamedSharding) -> Array:
    """Gives an array a sharding. Under `jit`, `device_put` would not bind automatic mesh axes."""
    if isinstance(x, jax.core.Tracer) and not sharding.mesh.explicit_axes:
        return jax.lax.with_sharding_constraint(x, sharding)
    return jax.device_put(x, sharding)


def replicate(x: Any) -> Any:
    """`x`, gathered over the explicit mesh axes that split it."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x


def where_it_fits(sharding: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    """`sharding`, or a replicated one if it cannot split this shape."""
    counts = [device_count(sharding.mesh, names) for names in sharding.spec]
    fits = len(counts) <= len(shape) and all(size % n == 0 for size, n in zip(shape, counts))
    return sharding if fits else sharding.update(spec=PartitionSpec())


def part_spec(weight: NamedSharding, layout: Layout, part_shape: tuple[int, ...]) -> PartitionSpec:
    """How to split codes or scales like the weight. What does not divide evenly is replicated."""
    entries: list[Any] = [None] * len(part_shape)
    followed = _matching_axes(layout)
    for axis, part_axis in followed.items():
        names = weight.spec[axis] if axis < len(weight.spec) else None
        if names and part_shape[part_axis] % device_count(weight.mesh, names) == 0:
            entries[part_axis] = names
    # If the stored order cannot follow a split, splitting the columns saves as much memory.
    columns = len(layout.unstacked()[0]) + 1
    for axis, names in enumerate(weight.spec):
        fits = names and part_shape[columns] % device_count(weight.mesh, names) == 0
        if axis not in followed and fits and entries[columns] is None:
            entries[columns] = names
    return PartitionSpec(*entries)


def weight_spec(codes: NamedSharding, layout: Layout) -> PartitionSpec:
    """The inverse of `part_spec`."""
    entries: list[Any] = [None] * len(layout.shape)
    for axis, part_axis in _matching_axes(layout).items():
        names = codes.spec[part_axis] if part_axis < len(codes.spec) else None
        if names and layout.shape[axis] % device_count(codes.mesh, names) == 0:
            entries[axis] = names
    return PartitionSpec(*entries)


def explicit_spec(mesh: Mesh | AbstractMesh, entries: Sequence[Any]) -> PartitionSpec:
    """What an array's type shows of a spec: only the mesh's explicit axes."""
    shown = ([n for n in jax.tree.leaves(names) if n in mesh.explicit_axes] for names in entries)
    return PartitionSpec(*(tuple(names) or None for names in shown))


def shard_layout(layout: Layout, counts: Sequence[int]) -> Layout | None:
    """The layout of one shard, when the axes of an unstacked weight's parts are cut `counts` ways.

    It is None if such a shard is not a block of the weight.
    """
    shape, runs = list(layout.shape), list(layout.runs)
    axes = {PART_ROLES[part_axis]: axis for axis, part_axis in _matching_axes(layout).items()}
    for role, count in zip(PART_ROLES, counts):
        if count == 1:
            continue
        if role not in axes or shape[axes[role]] % count:
            return None
        # The axis is cut into blocks of the stored order only if it leads its role.
        stride, size = math.prod(layout.shape[axes[role] + 1 :]), shape[axes[role]]
        if layout.locate(stride, size) != (role, layout.size(role) // size):
            return None
        shape[axes[role]] //= count
        first = [own for own, _ in runs].index(role)
        runs[first] = role, runs[first][1] // count
    return Layout.from_runs(shape, runs, layout.taps)


def cuts_groups(spec: Spec, depth: int, shards: int) -> bool:
    """Whether a boundary between equal shards of `depth` lies inside one of several groups."""
    group = spec.group_length(depth)
    return group < depth and depth % (shards * group) != 0


def can_split_depth(spec: Spec, packing: Packing, depth: int, shards: int) -> bool:
    """Whether equal shards of a matrix's codes and groups are matrices themselves."""
    step = packing.depth_step(spec.bits)
    return depth % (shards * step) == 0 and not cuts_groups(spec, depth, shards)


def device_count(mesh: Mesh | AbstractMesh, names: str | tuple[str, ...]) -> int:
    return math.prod(mesh.shape[name] for name in jax.tree.leaves(names))


def read_splits(arrays: Sequence[Any]) -> tuple[Mesh, list[Splits]]:
    """Describes the shardings that the compiler chose for some arrays, as splits over a new mesh.

    The compiler may use only part of one of the user's mesh axes, so the new axes have prime sizes.
    If no such mesh describes the shardings exactly, the result is an approximation.
    """
    devices = np.array(list(arrays[0].sharding.devices_indices_map((0,) * arrays[0].ndim)))
    for sizes in _factorings(len(devices)):
        mesh = Mesh(devices.reshape(sizes), tuple(f"factor{i}" for i in range(len(sizes))))
        splits = [_splits(x, mesh) for x in arrays]
        read = (NamedSharding(mesh, PartitionSpec(*each)) for each in splits)
        if all(x.sharding.is_equivalent_to(own, x.ndim) for x, own in zip(arrays, read)):
            break
    return mesh, splits


def _splits(x: Any, mesh: Mesh) -> Splits:
    """Assigns each mesh axis to the array axis along which its next device's block starts."""
    blocks = x.sharding.devices_indices_map((mesh.size,) * x.ndim)
    steps = np.eye(len(mesh.axis_names), dtype=int)
    starts = {
        name: [cut.start or 0 for cut in blocks[mesh.devices[tuple(step)]]]
        for name, step in zip(mesh.axis_names, steps)
    }
    moving = sorted((name for name in starts if any(starts[name])), key=starts.__getitem__)[::-1]
    return [tuple(n for n in moving if np.argmax(starts[n]) == axis) for axis in range(x.ndim)]


def _factorings(n: int) -> list[tuple[int, ...]]:
    """The prime factors, in every order."""
    primes = [p for p in range(2, n + 1) if n % p == 0 and all(p % d for d in range(2, p))]
    return [(p, *rest) for p in primes for rest in _factorings(n // p)] or [()]


def _matching_axes(layout: Layout) -> dict[int, int]:
    """Maps each axis of a weight whose split its parts can follow to the axis of those parts.

    They are the leading stack axes, and the outermost axis of each role.
    """
    leading, item = layout.unstacked()
    unmatched = {role: axis for axis, role in enumerate(PART_ROLES)}
    matches = {axis: axis for axis in range(len(leading))}
    for axis, size in enumerate(item.shape):
        place = size > 1 and item.locate(math.prod(item.shape[axis + 1 :]), size)
        if place and place[0] in unmatched:
            matches[len(leading) + axis] = len(leading) + unmatched.pop(place[0])
    return matches
