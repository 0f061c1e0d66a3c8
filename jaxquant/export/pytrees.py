"""Lets `jax.export` serialize programs that take or give our pytrees."""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.arrays import Layout, QArray, Role, Spec
from jaxquant.arrays.basis import Basis, CentredBasis
from jaxquant.arrays.cache import KVCache
from jaxquant.arrays.packing import Tiled, Untiled
from jaxquant.arrays.qarray import Adapter
from jaxquant.ranges import Range

# What static fields may hold. Serialized programs have these names, so they must never change.
_DATACLASSES = {"Layout": Layout, "Spec": Spec, "Tiled": Tiled, "Untiled": Untiled}


def register() -> None:
    for cls in (Adapter, Range):
        jax.export.register_namedtuple_serialization(
            cls, serialized_name=f"jaxquant.{cls.__name__}"
        )
    for node in (Basis, CentredBasis, KVCache, QArray):
        jax.export.register_pytree_node_serialization(
            node,
            serialized_name=f"jaxquant.{node.__name__}",
            serialize_auxdata=lambda fields: json.dumps(_encode(fields)).encode(),
            deserialize_auxdata=lambda text: _decode(json.loads(text)),
        )


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_encode, value))
    if isinstance(value, Role):
        return {"kind": "Role", "name": value.name}
    if dataclasses.is_dataclass(value):
        fields = {f.name: _encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {"kind": type(value).__name__, **fields}
    if isinstance(value, jnp.dtype | type):
        return {"kind": "dtype", "name": jnp.dtype(value).name}
    return int(value) if isinstance(value, jnp.integer) else value


def _decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return tuple(map(_decode, value)) if isinstance(value, list) else value
    fields = {name: _decode(each) for name, each in value.items()}
    kind = fields.pop("kind")
    if kind in _DATACLASSES:
        return _DATACLASSES[kind](**fields)
    return Role[fields["name"]] if kind == "Role" else jnp.dtype(fields["name"])
