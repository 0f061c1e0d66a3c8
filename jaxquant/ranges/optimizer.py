"""Gives learned ranges an optimizer of their own."""

from typing import Any

import jax

from jaxquant.ranges.range import Range


def with_range_optimizer(weights: Any, ranges: Any) -> Any:
    """An Optax transformation for any tree that holds both weights and `Range`s.

    Args:
        weights: The transformation for all other leaves.
        ranges: The one for the ranges' bounds, which usually want another learning rate and no
            weight decay.
    """
    import optax  # It is slow to import, and nothing else needs it.

    def label(node: Any) -> Any:
        if not isinstance(node, Range):
            return "weights"
        return Range("ranges", "ranges", *jax.tree.map(lambda _: "frozen", node[2:]))  # type: ignore[arg-type]

    def labels(tree: Any) -> Any:
        return jax.tree.map(label, tree, is_leaf=lambda node: isinstance(node, Range))

    parts = {"weights": weights, "ranges": ranges, "frozen": optax.set_to_zero()}
    return optax.partition(parts, labels)
