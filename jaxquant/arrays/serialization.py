"""Lets `flax.serialization` save and restore our pytrees, without the cost of importing Flax."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp


class Serializable:
    """A dataclass pytree whose state is its arrays, and a description of all else in it."""

    def __post_init__(self) -> None:
        if "flax" in sys.modules:
            _register(self.__class__)  # type: ignore[arg-type]

    def describe(self) -> str:
        """What the arrays mean. Saved states hold this text, so it must never change."""
        raise NotImplementedError

    def packed_like(self, other: Any = None) -> Any:
        """Repacks it like `other`, or as saved states are. Most types have only one packing."""
        return self


@functools.cache
def _register(cls: type) -> None:
    from flax import serialization

    serialization.register_serialization_state(cls, _to_state, _from_state, override=True)


def _to_state(value: Serializable) -> dict[str, Any]:
    return {"format": value.describe(), **_arrays(value.packed_like())}


def _from_state(template: Any, state: Any) -> Any:
    from flax import serialization

    saved = jax.eval_shape(type(template).packed_like, template)
    place, arrays = serialization.current_path(), _arrays(saved)
    found = state.get("format") if isinstance(state, Mapping) else "a plain array"
    if found != template.describe():
        raise ValueError(f"{place!r} was saved as {found}, but is {template.describe()} here.")
    shapes = {name: jnp.shape(x) for name, x in state.items() if name != "format"}
    if shapes != {name: x.shape for name, x in arrays.items()}:
        raise ValueError(f"{place!r} was saved with the arrays {shapes}, which do not fit it here.")
    restored = jax.tree.unflatten(jax.tree.structure(saved), [state[name] for name in arrays])
    return restored.packed_like(template)


def _arrays(value: Any) -> dict[str, Any]:
    paths = jax.tree.leaves_with_path(value)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in paths}
