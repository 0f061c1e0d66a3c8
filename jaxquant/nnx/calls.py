"""A call of an NNX module as a pure function, whose changes are then made to the module."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
from flax import nnx

from jaxquant.transform.skeleton import Skeleton


class Changes(NamedTuple):
    """What the pure function returns.

    Attributes:
        variables: The path and the new value of each variable that was written.
        by_name: The model's among them, named as its weights are, so that they count as state.
        graph: If more than variables changed: all nodes and the result, split. The other fields
            are then empty.
    """

    result: Any
    variables: list[tuple[tuple[Any, ...], Any]]
    by_name: dict[str, Any]
    graph: tuple[Any, tuple[Skeleton, list[Any]]] | None


class PureCall(contextlib.ExitStack):
    """`method(model, *args, **kwargs)` for `nodes` of those three, within a `with` block.

    Attributes:
        weights: The model's state, under the path `prefix`, without the variables of type `apart`.
        others: All other state.
    """

    def __init__(
        self, method: Callable[..., Any], nodes: tuple, prefix: tuple[Any, ...], apart: type
    ) -> None:
        super().__init__()
        self._method, self._nodes, self._prefix, self._apart = method, nodes, prefix, apart

    def __enter__(self) -> Self:
        # As in Flax's own transforms, this context matches the copied nodes with the originals.
        self.enter_context(nnx.update_context(self))
        with nnx.split_context(self) as context:
            self._graph, apart, state = context.split(self._nodes, self._apart, ...)
        own = state.pop(0, nnx.State({}))
        self.weights = functools.reduce(
            lambda tree, key: nnx.State({key: tree}), self._prefix[::-1], own
        )
        self.others = state, apart
        return self

    def function(self, weights: Any, others: Any, /, *more: Any, **more_kwargs: Any) -> Changes:
        own = functools.reduce(lambda tree, key: tree[key], self._prefix, weights)
        with nnx.merge_context(self, True) as context:
            nodes = context.merge(self._graph, nnx.State({0: own, **others[0]}), others[1])
        before = {path: jax.tree.leaves(leaf) for path, leaf in _flat_state(nodes)}
        model, args, kwargs = nodes
        result = self._method(model, *args, *more, **kwargs, **more_kwargs)

        written = [
            (path, leaf)
            for path, leaf in _flat_state(nodes)
            if list(map(id, jax.tree.leaves(leaf))) != list(map(id, before.get(path, ())))
        ]
        by_name = {
            "/".join(map(str, (*self._prefix, *path[1:]))): leaf
            for path, leaf in written
            if path[0] == 0
        }
        only_variables = all(isinstance(leaf, nnx.Variable) for _, leaf in written)
        is_same_graph = nnx.graphdef(nodes) == self._graph and not _holds_modules(result)
        with nnx.split_context(self) as context:  # Leaving it lets go of the copies' tracers.
            if only_variables and is_same_graph:
                return Changes(result, [(p, v.get_raw_value()) for p, v in written], by_name, None)
            graph, state = context.split((nodes, result))
        return Changes(None, [], by_name, (graph, Skeleton.split(state)))

    def publish(self, changes: Changes) -> Any:
        """Makes the changes to the original nodes, and returns the method's result."""
        if changes.graph:
            graph, (skeleton, arrays) = changes.graph
            with nnx.merge_context(self, False) as context:
                return context.merge(graph, skeleton.fill(arrays))[1]
        # Nothing else is touched, since a model that `jit` closes over must not be written.
        originals = dict(_flat_state(self._nodes)) if changes.variables else {}
        for path, value in changes.variables:
            originals[path].set_raw_value(value)
        return changes.result


def set_class(module: nnx.Module, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)


def _flat_state(nodes: Any) -> list[tuple[tuple[Any, ...], Any]]:
    return list(nnx.to_flat_state(nnx.state(nodes)))


def _holds_modules(result: object) -> bool:
    def is_module(node: object) -> bool:
        return isinstance(node, nnx.Module)

    return any(map(is_module, jax.tree.leaves(result, is_leaf=is_module)))
