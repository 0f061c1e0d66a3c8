"""The call that is exported: its arrays, their names, and its jaxpr."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr
from jax.tree_util import DictKey, keystr

from jaxquant.ranges import Ranges
from jaxquant.transform.skeleton import Skeleton, hides_arrays, with_open_mappings
from jaxquant.tree import flatten, is_array, is_stored


class TracedCall(NamedTuple):
    """A call's jaxpr, with the values of its constants and the names of its inputs and outputs.

    Attributes:
        jaxpr: It takes the constants, then the inputs.
        constants: The arrays in the weights, then those in the ranges.
        paths: For each constant, the path of its weight, or an empty string if it is a range's.
        inputs: The type of each input, by name and in order.
        outputs: The type of each output, by name and in order.
    """

    jaxpr: Jaxpr
    constants: list[Any]
    paths: list[str]
    inputs: dict[str, jax.ShapeDtypeStruct]
    outputs: dict[str, jax.ShapeDtypeStruct]


def trace_call(
    apply: Callable[..., Any],
    params: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    ranges: Ranges | None,
    dynamic_batch: bool = False,
) -> TracedCall:
    """Traces `apply(params, *args, **kwargs)`, for any batch size if it is dynamic."""
    held, constants = Skeleton.split(jax.device_get((params, ranges)))
    arguments = with_open_mappings((args, kwargs))
    for hidden in filter(hides_arrays, jax.tree.leaves(arguments)):
        raise TypeError(
            f"The arrays in this {type(hidden).__name__} would become constants, not inputs. Pass "
            "them in a dict or another pytree, or close over the object if they are constants."
        )
    given, examples = Skeleton.split(arguments)
    types = list(map(_input_type, examples))
    inputs = dict(zip(_names(arguments, "input"), _any_batch(types) if dynamic_batch else types))
    taken, output_names = set(inputs), list[str]()

    def call(constants: list[Any], inputs: list[Any]) -> list[Any]:
        (params, ranges), (args, kwargs) = held.fill(constants), given.fill(inputs)
        result = apply(params, *args, **kwargs, **({} if ranges is None else {"ranges": ranges}))
        output_names.extend(_names(result, "output", taken))
        return jax.tree.leaves(Skeleton.split(result)[1])

    try:
        jaxpr, outputs = jax.make_jaxpr(call, return_shape=True)(constants, [*inputs.values()])
    except TypeError as error:
        if any(jax.export.is_symbolic_dim(n) for x in inputs.values() for n in x.shape):
            error.add_note("An axis of any size has no len(). Write x.shape[0] for len(x).")
        raise
    named = [*zip(*flatten(params)[:2]), ("", ranges)]
    paths = [path for path, leaf in named for x in jax.tree.leaves(leaf) if is_array(x)]
    return TracedCall(
        jaxpr, jax.tree.leaves(constants), paths, inputs, dict(zip(output_names, outputs))
    )


def _input_type(x: Any) -> jax.ShapeDtypeStruct:
    if is_stored(x):
        raise TypeError("Stored weights must be in params. The other arguments become inputs.")
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        raise TypeError(f"An input of dtype {x.dtype} cannot be exported.")
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))


def _any_batch(types: list[jax.ShapeDtypeStruct]) -> list[jax.ShapeDtypeStruct]:
    """Makes the first axis of every array one symbolic size."""
    shapes = [x.shape for x in types]
    if len({shape[0] for shape in shapes if shape}) != 1:
        raise ValueError(
            f"dynamic_batch needs inputs whose first axes have one size, got the shapes {shapes}."
        )
    scopes = (n.scope for shape in shapes for n in shape if jax.export.is_symbolic_dim(n))
    (batch,) = jax.export.symbolic_shape("batch", scope=next(scopes, None))
    return [x.update(shape=(batch, *x.shape[1:])) if x.ndim else x for x in types]


def _names(tree: Any, kind: str, taken: Collection[str] = ()) -> list[str]:
    """Names each array in a tree of inputs or outputs, which `kind` tells apart.

    An array in a dict is named by its path from that dict on, and any other by its number. Those
    that would share a name, or have one that is `taken`, get the `kind` and their whole path.
    """
    paths = [path for path, leaf in jax.tree.leaves_with_path(tree) if is_array(leaf)]
    # The outputs of transformers are dicts too, but JAX knows their entries as attributes.
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, Mapping))
    dicts = {path for path, node in nodes if isinstance(node, Mapping)}

    def short_name(number: int, path: tuple[Any, ...]) -> str:
        in_dict = (i for i, key in enumerate(path) if isinstance(key, DictKey) or path[:i] in dicts)
        first = next(in_dict, len(path))
        return keystr(path[first:], simple=True, separator=".") or f"{kind}_{number}"

    def long_name(path: tuple[Any, ...]) -> str:
        own = path[1:] if kind == "input" else path  # Without the choice of args or kwargs.
        return f"{kind}.{keystr(own, simple=True, separator='.')}"

    names = [short_name(*each) for each in enumerate(paths)]
    uses = Counter([*names, *taken])
    names = [name if uses[name] == 1 else long_name(path) for name, path in zip(names, paths)]
    for name, count in Counter([*names, *taken]).items():
        if count > 1:
            raise ValueError(f"Two inputs or outputs would be named {name!r}. Rename a key.")
    return names
