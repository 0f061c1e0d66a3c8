"""How far a model's output is from the float model's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import eval_jaxpr
from jax.extend.core import Literal

from jaxquant._compat import type_of
from jaxquant._errors import unknown
from jaxquant.transform.control import inner_equations
from jaxquant.transform.plan import Plan
from jaxquant.transform.scope import Atom, Scope, Source, variables
from jaxquant.transform.sites import LookupSite
from jaxquant.tree import dequantize_tree, is_float
from jaxquant.tuning.padding import without_padding

METRICS = {"logits": "KL divergence", "values": "relative squared error"}
# Unit vectors, probabilities and the results of `tanh` span no more than this.
LEAST_LOGIT_SPAN = 2.0


def check_kind(kind: str | None) -> None:
    if kind not in (None, *METRICS):
        raise unknown("kind of outputs", kind, METRICS)


def first_output(result: Any, kind: str | None = None) -> Array:
    """The first float array that a function returned, in float32."""
    y = next(filter(is_float, jax.tree.leaves(result)), None)
    if y is None:
        raise ValueError("The function returns no float array, so its error cannot be measured.")
    if kind == "logits" and y.shape[-1:] in ((), (1,)):
        raise ValueError(f"An output of shape {y.shape} is no logits. Pass outputs='values'.")
    return jnp.asarray(y, jnp.float32)


def guess_kind(plan: Plan, y: Array, mask: np.ndarray | None) -> str:
    """Tells logits from other values.

    Logits come straight from a layer, with no norm or residual after it, and span a wide range.
    """
    root = plan.walk.root
    first = next(v for v in root.jaxpr.outvars if jnp.issubdtype(type_of(v).dtype, jnp.floating))
    if y.ndim == 0 or not _comes_from_layer(root, first):
        return "values"
    spans = np.ptp(np.asarray(without_padding(mask, y)), axis=-1)
    is_wide = (spans > LEAST_LOGIT_SPAN).sum() > (spans <= LEAST_LOGIT_SPAN).sum()
    return "logits" if is_wide else "values"


def float_output(plan: Plan) -> Array:
    """The first output of a planned call, in float."""
    root = plan.walk.root
    inputs = dequantize_tree([*plan.arrays, *plan.consts])
    return first_output(plan.results.fill(eval_jaxpr(root.jaxpr, root.consts, *inputs)))


def output_error(exact: Array, actual: Array, kind: str, mask: Array | None = None) -> Array:
    """The mean KL divergence of logits, or the squared error of values over their energy."""
    exact, actual = (without_padding(mask, y, 0) for y in (exact, actual))
    if kind == "values":
        return ((actual - exact) ** 2).sum() / jnp.maximum((exact**2).sum(), 1e-30)
    p, q = jax.nn.log_softmax(exact), jax.nn.log_softmax(actual)
    # A masked logit is minus infinity in both.
    return (jnp.exp(p) * jnp.where(p > -jnp.inf, p - q, 0)).sum() / _row_count(exact, mask)


@jax.jit(static_argnames="kind")
def probe(y: Array, key: Array, kind: str, mask: Array | None = None) -> Array:
    """A random direction, whose squared product with a small error averages `output_error`."""
    y, signs = without_padding(mask, y, 0), jax.random.rademacher(key, y.shape, y.dtype)
    if kind == "values":
        return without_padding(mask, signs, 0) * jnp.maximum(jnp.nansum(y**2), 1e-30) ** -0.5
    p = jax.nn.softmax(y)
    drawn = jnp.sqrt(p) * signs
    direction = drawn - p * drawn.sum(-1, keepdims=True)
    return without_padding(mask, direction, 0) * (2 * _row_count(y, mask)) ** -0.5


def _row_count(y: Array, mask: Array | None) -> Array:
    return without_padding(mask, jnp.ones((*y.shape[:-1], 1), jnp.float32), 0).sum()


def _comes_from_layer(scope: Scope, atom: Atom) -> bool:
    """Whether the way back to a weight's product meets no other activation."""
    while not isinstance(atom, Literal) and atom in scope.made_at:
        position, eqn = scope.made_at[atom], scope.makers[atom]
        if position in scope.sites:
            return not isinstance(scope.sites[position], LookupSite)
        if position in scope.constructs:
            body = scope.constructs[position].scopes[-1]
            return _comes_from_layer(body, body.jaxpr.outvars[eqn.outvars.index(atom)])
        sources = {var for var in variables(eqn.invars) if scope.source(var) & Source.SITES}
        reduces = any(inner.primitive.name.startswith("reduce_") for inner in inner_equations(eqn))
        if len(sources) != 1 or (reduces and eqn.params.get("name") != "log_softmax"):
            return False
        (atom,) = sources
    return False
