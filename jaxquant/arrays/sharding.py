"""Carries a weight's sharding over to its codes and scales, and back."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxquant.arrays.layout import Layout, Role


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


def part_spec(weight: NamedSharding, layout: Layout, part_shape: tuple[int, ...]) -> PartitionSpec:
    """How to split codes or scales like the weight. What does not divide evenly is replicated."""
    entries: list[Any] = [None] * len(part_shape)
    for axis, part_axis in _matching_axes(layout).items():
        names = weight.spec[axis] if axis < len(weight.spec) else None
        if names and part_shape[part_axis] % _device_count(weight, names) == 0:
            entries[part_axis] = names
    return PartitionSpec(*entries)


def weight_spec(codes: NamedSharding, layout: Layout) -> PartitionSpec:
    """The inverse of `part_spec`."""
    entries: list[Any] = [None] * len(layout.shape)
    for axis, part_axis in _matching_axes(layout).items():
        names = codes.spec[part_axis] if part_axis < len(codes.spec) else None
        if names and layout.shape[axis] % _device_count(codes, names) == 0:
            entries[axis] = names
    return PartitionSpec(*entries)


def _matching_axes(layout: Layout) -> dict[int, int]:
    """For the weight's leading axes and the outermost of each role, the axis of a stored part."""
    leading, item = layout.unstacked()
    unmatched = {Role.STACK: 0, Role.OUTPUT: 1, Role.CONTRACT: 2}
    matches = {axis: axis for axis in range(len(leading))}
    for axis, size in enumerate(item.shape):
        place = size > 1 and item.locate(math.prod(item.shape[axis + 1 :]), size)
        if place and place[0] in unmatched:
            matches[len(leading) + axis] = len(leading) + unmatched.pop(place[0])
    return matches


def _device_count(sharding: NamedSharding, names: str | tuple[str, ...]) -> int:
    return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))
