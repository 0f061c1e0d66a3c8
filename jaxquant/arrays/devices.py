"""Places a stored weight's arrays on the devices where its floats would be."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxquant.arrays.packing import Packing, packing_for
from jaxquant.arrays.qarray import QArray
from jaxquant.arrays.sharding import (
    auto_sharded,
    explicit_spec,
    move,
    part_spec,
    weight_spec,
    where_it_fits,
)


def pack_sharded(pack: Callable[..., QArray], sharding: NamedSharding, *operands: Any) -> QArray:
    """Calls `pack(*operands)`, and splits its result as a float weight with `sharding` is split.

    Only explicit mesh axes count. The compiler chooses for the others.
    """

    def specs() -> QArray:
        whole = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        shardings = part_shardings(jax.eval_shape(pack, *whole), sharding)
        return jax.tree.map(lambda each: each.spec, shardings)

    return _with_unsplit(auto_sharded(pack, specs, *operands), sharding)


def part_shardings(q: QArray, weight: NamedSharding) -> QArray:
    """A sharding for each array of `q`, given the weight's. Adapters are replicated."""
    if len(weight.spec) > q.ndim:
        raise ValueError(f"{weight.spec} has more axes than {q!r}.")

    def split(part: Array) -> NamedSharding:
        return weight.update(spec=part_spec(weight, q.layout, part.shape))

    def like_rows(part: Array) -> NamedSharding:
        *stack, _, rows = tuple(split(q.codes).spec)[: len(q.leading) + 3]
        return where_it_fits(weight.update(spec=PartitionSpec(*stack, rows)), part.shape)

    def of_part(path: jax.tree_util.KeyPath, part: Array) -> NamedSharding:
        if path[0].name == "adapter":
            return weight.update(spec=PartitionSpec())
        return like_rows(part) if path[0].name == "basis" else split(part)

    return jax.tree.map_with_path(of_part, q)


def place(q: QArray, weight: NamedSharding) -> QArray:
    """`jax.device_put` for a stored weight, given the sharding that it would have as floats."""
    return _with_unsplit(jax.tree.map(move, q, part_shardings(q, weight)), weight)


def repack(q: QArray, platform: str) -> QArray:
    """The same values on the same devices, in a platform's packing. `q` may be abstract."""
    packing = packing_for(platform, q.spec)
    if packing == q.packing:
        return q
    sharding = known_sharding(q.codes)
    weight = sharding and sharding.update(spec=weight_spec(sharding, q.layout))
    if not isinstance(q.codes, jax.ShapeDtypeStruct):
        new = _repack(q, packing)
        return replace(place(new, weight), unsplit=q.unsplit) if weight else new
    new = _repack.eval_shape(q, packing)
    shardings = (
        part_shardings(new, weight) if weight else jax.tree.map(lambda _: q.codes.sharding, new)
    )
    return jax.tree.map(lambda part, own: part.update(sharding=own), new, shardings)


@partial(jax.jit, static_argnums=1)
def _repack(q: QArray, packing: Packing) -> QArray:
    sharding = jax.typeof(q.codes).sharding.update(spec=float_spec(q))
    return pack_sharded(lambda q: q.with_matrices(q.matrices().repack(packing)), sharding, q)


def split_like(q: QArray, w: Array) -> QArray:
    """`q` with the sharding of `w`, unless that is still for the compiler to choose."""
    return place(q, sharding) if (sharding := known_sharding(w)) else q


def known_sharding(w: Array) -> NamedSharding | None:
    """The sharding of a concrete array over a mesh, outside any `shard_map`. Otherwise None."""
    sharding = None if isinstance(w, jax.core.Tracer) else w.sharding
    if isinstance(sharding, NamedSharding) and not sharding.mesh.manual_axes:
        return sharding
    return None


def _with_unsplit(q: QArray, weight: NamedSharding) -> QArray:
    """Records in `unsplit` a split that the codes do not show, for `dequantize` to restore."""
    wanted = explicit_spec(weight.mesh, (*weight.spec, *[None] * q.ndim)[: q.ndim])
    is_implied = not any(wanted) or weight_spec(jax.typeof(q.codes).sharding, q.layout) == wanted
    return replace(q, unsplit=() if is_implied else tuple(wanted)[::-1])


def float_spec(q: QArray) -> PartitionSpec:
    """The explicit mesh axes of the floats that `q` stands for."""
    codes = jax.typeof(q.codes).sharding
    if q.unsplit:
        return explicit_spec(codes.mesh, (*q.unsplit, *[None] * q.ndim)[: q.ndim][::-1])
    return weight_spec(codes, q.layout)
