"""Places a stored weight's arrays on the devices where its floats would be."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxquant.arrays.layout import Layout
from jaxquant.arrays.qarray import QArray
from jaxquant.arrays.sharding import auto_sharded, explicit_spec, move, part_spec, weight_spec


def pack_sharded(pack: Callable[..., QArray], layout: Layout, w: Array, *others: Any) -> QArray:
    """`pack(w, *others)`, split over the explicit mesh axes of `w`."""
    sharding = jax.typeof(w).sharding

    def specs() -> QArray:
        whole = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (w, *others))
        parts = jax.eval_shape(pack, *whole)
        return jax.tree.map(lambda part: part_spec(sharding, layout, part.shape), parts)

    return _noting_split(auto_sharded(pack, specs, w, *others), sharding)


def part_shardings(q: QArray, weight: NamedSharding) -> QArray:
    """A sharding for each array of `q`, given the weight's. Adapters and bases are replicated."""
    if len(weight.spec) > q.ndim:
        raise ValueError(f"{weight.spec} has more axes than {q!r}.")

    def own(part: Any) -> NamedSharding:
        is_split = part.ndim == q.codes.ndim
        spec = part_spec(weight, q.layout, part.shape) if is_split else PartitionSpec()
        return weight.update(spec=spec)

    return jax.tree.map(own, q)


def place(q: QArray, weight: NamedSharding) -> QArray:
    """`jax.device_put` for a stored weight, given the sharding that it would have as floats."""
    return _noting_split(jax.tree.map(move, q, part_shardings(q, weight)), weight)


def split_like(q: QArray, w: Array) -> QArray:
    """`q` with the sharding of `w`, unless that is still for the compiler to choose."""
    return place(q, sharding) if (sharding := known_sharding(w)) else q


def known_sharding(w: Array) -> NamedSharding | None:
    sharding = None if isinstance(w, jax.core.Tracer) else w.sharding
    return (
        sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.manual_axes else None
    )


def _noting_split(q: QArray, weight: NamedSharding) -> QArray:
    """Sets `unsplit`, so that `dequantize` gives back the weight's type."""
    wanted = explicit_spec(weight.mesh, (*weight.spec, *[None] * q.ndim)[: q.ndim])
    is_implied = not any(wanted) or weight_spec(jax.typeof(q.codes).sharding, q.layout) == wanted
    return replace(q, unsplit=() if is_implied else tuple(wanted)[::-1])


def float_spec(q: QArray) -> PartitionSpec:
    """The explicit mesh axes of the floats that `q` stands for."""
    codes = jax.typeof(q.codes).sharding
    if q.unsplit:
        return explicit_spec(codes.mesh, (*q.unsplit, *[None] * q.ndim)[: q.ndim][::-1])
    return weight_spec(codes, q.layout)
