"""Gives learned ranges an optimizer of their own."""

from typing import TYPE_CHECKING, Any

import jax

from jaxquant.ranges.range import Range

if TYPE_CHECKING:
    from optax import GradientTransformation


def with_range_optimizer(
    weights: "GradientTransformation", ranges: "GradientTransformation"
) -> "GradientTransformation":
    """Combines two Optax optimizers: one for weights, and one for learned ranges.

    An `nnx.Optimizer` can train ranges only through this.

    Args:
        weights: The transformation for every leaf outside a `Range`.
        ranges: The one for the ranges' bounds, which usually want another learning rate and no
            weight decay.

    Returns:
        An Optax transformation for any tree that holds both weights and `Range`s.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import jaxquant as jq
        >>> optimizer = jq.with_range_optimizer(optax.sgd(1.0), optax.sgd(0.5))
        >>> gradients = {"w": jnp.ones(()), "range": jq.Range(*jnp.ones(3))}
        >>> updates, _ = optimizer.update(gradients, optimizer.init(gradients))
        >>> float(updates["w"]), float(updates["range"].upper)
        (-1.0, -0.5)
    """
    import optax  # It is slow to import, and nothing else needs it.

    def label(node: Any) -> Any:
        if not isinstance(node, Range):
            return "weights"
        return Range("ranges", "ranges", *jax.tree.map(lambda _: "frozen", node[2:]))  # type: ignore[arg-type]

    def labels(tree: Any) -> Any:
        return jax.tree.map(label, tree, is_leaf=lambda node: isinstance(node, Range))

    parts = {"weights": weights, "ranges": ranges, "frozen": optax.set_to_zero()}
    partitioned = optax.partition(parts, labels)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        new, state = partitioned.update(_unboxed(updates), state, _unboxed(params), **extra)
        return jax.tree.unflatten(jax.tree.structure(updates), jax.tree.leaves(new)), state

    return optax.GradientTransformationExtraArgs(
        lambda tree: partitioned.init(_unboxed(tree)), update
    )


def _unboxed(tree: Any) -> Any:
    """Without the NNX variables around ranges. `nnx.Optimizer` keeps only one array in each."""

    def is_variable(node: object) -> bool:
        return hasattr(node, "get_raw_value")

    def unbox(node: Any) -> Any:
        value = node.get_raw_value() if is_variable(node) else None
        return value if isinstance(value, Range | dict) else node

    return jax.tree.map(unbox, tree, is_leaf=is_variable)
