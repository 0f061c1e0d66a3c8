"""Primitives that combine the elements along axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant.export.onnx.graph import Node, Tensor, carrier, cast, full, is_float, is_symbolic, op
from jaxquant.export.onnx.rules.casts import has_ordered_kernels, in_carrier, widened
from jaxquant.export.onnx.rules.zeros import keeping_signs, signs, with_signs
from jaxquant.export.onnx.translate import Unsupported, result_type, rule, trace
from jaxquant.ops.numerics import LARGEST_MAGNITUDE

REDUCTIONS = {
    "reduce_and": "Min",
    "reduce_max": "Max",
    "reduce_min": "Min",
    "reduce_or": "Max",
    "reduce_prod": "Prod",
    "reduce_sum": "Sum",
}

RUNNING: dict[str, Callable[[Array, Array], Array]] = {
    "cumlogsumexp": jnp.logaddexp,
    "cummax": lax.max,
    "cummin": lax.min,
    "cumprod": lax.mul,
}


@rule(*REDUCTIONS)
@in_carrier
def _reduce(eqn: JaxprEqn, x: Tensor) -> Node | Tensor:
    name, axes, result = eqn.primitive.name, eqn.params["axes"], result_type(eqn)
    kind = REDUCTIONS[name]

    def reduce(kind: str, x: Node | Tensor) -> Node:
        return op(f"Reduce{kind}", x, axes, keepdims=0)

    if name in ("reduce_and", "reduce_or") and x.dtype != bool:
        raise Unsupported("integers")
    if not axes:  # ONNX would reduce them all.
        return x.node
    if not x.size:
        return full(result.shape, identity(name, result.dtype), x.dtype)
    if kind == "Sum" and x.dtype == np.float32 and (0 in axes or min(axes) < x.ndim - 1):
        # Except along rows, ONNX Runtime adds one element at a time, so long sums would drift.
        return cast(reduce(kind, cast(x, np.float64)), x.dtype)
    if kind in ("Prod", "Sum"):
        if is_float(x.dtype):
            return reduce(kind, x)
        # ONNX Runtime's own reductions of integers pass through float64, and saturate.
        return trace(partial(_integer_sum if kind == "Sum" else _integer_product, axes=axes), x)
    if x.dtype == bool:
        return cast(reduce(kind, cast(x, np.uint8)), bool)
    if is_float(x.dtype):
        return extreme(kind, partial(reduce, kind), partial(reduce, "Sum"), x)
    if has_ordered_kernels(x.dtype):
        return widened(partial(reduce, kind), x.dtype, x)
    find = jnp.argmax if kind == "Max" else jnp.argmin
    return trace(lambda x: _found_by(find, _as_rows(x, axes)).reshape(result.shape), x)


@rule(LARGEST_MAGNITUDE.primitive.name)
def _largest_magnitude(eqn: JaxprEqn, x: Tensor) -> list[Node]:
    axes, sizes = eqn.params["axes"], op("Abs", x)
    if not x.size:
        return [full(result_type(eqn).shape, 0, carrier(x.dtype))]
    if not axes:
        return [sizes]
    return [keeping_nan("Max", op("ReduceMax", sizes, axes), op("ReduceSum", sizes, axes))]


def identity(reduction: str, dtype: np.dtype) -> float:
    """What the primitive named `reduction` gives for no elements."""
    kind = REDUCTIONS[reduction]
    if kind in ("Prod", "Sum") or dtype == np.bool_:
        return kind in ("Min", "Prod")
    if is_float(dtype):
        return -np.inf if kind == "Max" else np.inf
    return int(jnp.iinfo(dtype).min if kind == "Max" else jnp.iinfo(dtype).max)


def extreme(
    kind: str, pick: Callable[..., Node], add: Callable[..., Node], *operands: Tensor
) -> Node:
    """`pick(*operands)`, a "Max" or "Min" of some elements, with JAX's NaNs and zeros.

    `add` sums the elements that `pick` compares.
    """
    if not is_float(operands[0].dtype):
        return pick(*operands)
    magnitudes = (Tensor(op("Abs", x), x.shape, x.dtype) for x in operands)
    y = keeping_nan(kind, pick(*operands), add(*magnitudes))
    return with_signs(y, pick(*map(signs, operands)))


def keeping_nan(kind: str, y: Node, magnitudes: Node) -> Node:
    """Puts back the NaN that ONNX Runtime's maxima and minima skip.

    The sum of the `magnitudes` keeps NaN, and otherwise bounds `y` and so leaves it as it is.
    """
    return op("Min", y, magnitudes) if kind == "Max" else op("Max", y, op("Neg", magnitudes))


def _as_rows(x: Array, axes: Sequence[int]) -> Array:
    """A row of elements for each result of a reduction."""
    moved = jnp.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(-1, math.prod(x.shape[axis] for axis in axes))


def _found_by(find: Callable[..., Array], rows: Array) -> Array:
    return jnp.take_along_axis(rows, find(rows, axis=1)[:, None], axis=1, mode="clip")


def _integer_sum(x: Array, axes: Sequence[int]) -> Array:
    ones = jnp.ones([x.shape[axis] for axis in axes], x.dtype)
    return lax.dot_general(x, ones, ((axes, range(len(axes))), ((), ())))


def _integer_product(x: Array, axes: Sequence[int]) -> Array:
    columns = _as_rows(x, axes).T
    product = jnp.ones_like(columns[:1]).at[jnp.zeros(columns.shape[0], jnp.int32)].mul(columns)
    return product.reshape([n for axis, n in enumerate(x.shape) if axis not in axes])


@rule("cumsum")
@in_carrier
def _running_sum(eqn: JaxprEqn, x: Tensor) -> Node:
    axis, reverse = np.int64(eqn.params["axis"]), int(eqn.params["reverse"])

    def accumulate(x: Node | Tensor) -> Node:
        return op("CumSum", x, axis, reverse=reverse)

    if x.dtype == np.float32:  # JAX adds in a tree, which drifts far less than a running total.
        return cast(accumulate(cast(x, np.float64)), x.dtype)
    return widened(accumulate, x.dtype, x)


@rule(*RUNNING)
@in_carrier
def _running(eqn: JaxprEqn, x: Tensor) -> Node:
    name = eqn.primitive.name

    if is_symbolic(x.shape[eqn.params["axis"]]):
        raise Unsupported("an axis of any size")

    def scan(x: Tensor) -> Node:
        return trace(partial(lax.associative_scan, RUNNING[name], **eqn.params), x).node

    # JAX joins the scan's halves by adding zeros, which turns minus zero into plus zero.
    return scan(x) if name == "cumlogsumexp" else keeping_signs(scan, x)
