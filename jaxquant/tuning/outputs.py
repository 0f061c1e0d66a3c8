"""How far a model's output is from the float model's."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant._errors import unknown
from jaxquant.tree import is_float

KINDS = ("logits", "values")


def first_output(result: Any, kind: str) -> Array:
    """The first float array that a function returned, in float32."""
    if kind not in KINDS:
        raise unknown("kind of outputs", kind, KINDS)
    y = next(filter(is_float, jax.tree.leaves(result)), None)
    if y is None:
        raise ValueError("The function returns no float array, so its error cannot be measured.")
    if kind == "logits" and y.shape[-1:] in ((), (1,)):
        raise ValueError(f"An output of shape {y.shape} is no logits. Pass outputs='values'.")
    return y.astype(jnp.float32)


def divergence(exact: Array, actual: Array, kind: str) -> Array:
    """The mean KL divergence of logits, or the squared error of values over their energy."""
    if kind == "values":
        return ((actual - exact) ** 2).sum() / jnp.maximum((exact**2).sum(), 1e-30)
    p, q = jax.nn.log_softmax(exact), jax.nn.log_softmax(actual)
    # A masked logit is minus infinity in both.
    return (jnp.exp(p) * jnp.where(p > -jnp.inf, p - q, 0)).sum(-1).mean()


def probe(y: Array, key: Array, kind: str) -> Array:
    """A random scalar. Its squared change under a small error is on average `divergence`."""
    if kind == "values":
        energy = jax.lax.stop_gradient(jnp.maximum((y**2).sum(), 1e-30))
        return jnp.vdot(y, jax.random.normal(key, y.shape, y.dtype)) * energy**-0.5
    drawn = jax.random.categorical(key, y)[..., None]
    return (
        jnp.take_along_axis(jax.nn.log_softmax(y), drawn, axis=-1).sum() * (2 * drawn.size) ** -0.5
    )
