"""Casts, and computing in another dtype where runtimes have no kernel for JAX's."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, dtypes
from jax.extend.core import JaxprEqn

from jaxquant.export.onnx.graph import (
    Node,
    Tensor,
    as_node,
    carrier,
    cast,
    constant_value,
    is_float,
    op,
)
from jaxquant.export.onnx.translate import Rule, result_type, rule, trace


@rule("convert_element_type")
def _convert(eqn: JaxprEqn, x: Tensor) -> Node:
    return converted(x, result_type(eqn).dtype).node


def converted(x: Tensor, dtype: np.dtype) -> Tensor:
    """`x.astype(dtype)`."""
    if x.dtype == dtype:
        return x
    if is_float(x.dtype) and jnp.issubdtype(dtype, jnp.integer):
        return Tensor(_saturated(x, dtype), x.shape, dtype)
    if (x.dtype, dtype) == (np.float32, jnp.bfloat16) and x.node.follows_bfloat16:
        # Such a model computes in float32. Rounding would part a convolution from its batch norm.
        return Tensor(x.node, x.shape, dtype)
    node = x.node if carrier(x.dtype) == carrier(dtype) else cast(x, carrier(dtype))
    return Tensor(_narrowed(node, x.shape, dtype), x.shape, dtype)


def in_carrier(compute: Rule) -> Rule:
    """Makes a rule for arithmetic see only the dtypes that the graph computes in.

    A 16-bit float keeps float32's precision, as it may in XLA. Narrower results are rounded.
    """

    @functools.wraps(compute)
    def carried_rule(eqn: JaxprEqn, *operands: Tensor) -> Node:
        result, node = result_type(eqn), as_node(compute(eqn, *map(_carried, operands)))
        return _narrowed(node, result.shape, result.dtype) if result.dtype.itemsize == 1 else node

    return carried_rule


def widened(make: Callable[..., Node], dtype: np.dtype, *operands: Tensor) -> Node:
    """Calls `make` with booleans and other integers as int32 or int64, and casts to `dtype`.

    Unsigned integers of those widths keep their bits, but not their order: see `ranked`.
    """
    own = operands[0].dtype
    if is_float(own) or own in (np.int32, np.int64):
        return make(*operands)
    wide = np.dtype(np.int64 if own.itemsize == 8 else np.int32)
    return cast(make(*(Tensor(cast(x, wide), x.shape, wide) for x in operands)), carrier(dtype))


def has_ordered_kernels(dtype: np.dtype) -> bool:
    """Whether `widened` suits a maximum or a sign. In ONNX Runtime 1.30, int64's are wrong."""
    return dtype.itemsize < 4 or dtype == np.int32


def ranked(x: Tensor) -> Tensor:
    """Floats, int32 or int64 that are in the same order as the elements of `x`."""
    if x.dtype in (np.uint32, np.uint64):
        signed = np.dtype(f"i{x.dtype.itemsize}")
        return trace(lambda x: x.astype(signed) ^ np.iinfo(signed).min, x)
    return x if is_float(x.dtype) or x.dtype == np.int64 else converted(x, np.dtype(np.int32))


def _carried(x: Tensor) -> Tensor:
    dtype = carrier(x.dtype)
    if dtype == x.dtype:
        return x
    return Tensor(x.node, x.shape, dtype, (lambda: x.array().astype(dtype)) if x.known else None)


def _saturated(x: Tensor, dtype: np.dtype) -> Node:
    """JAX takes the nearest end for a float out of range, and 0 for NaN. ONNX defines neither."""
    info, source, target = jnp.iinfo(dtype), carrier(x.dtype).type, carrier(dtype)
    past_end = source(info.max + 1)
    highest = np.floor(np.nextafter(past_end, source(0)))
    clip = x.node.shortcut or x.node
    bounds = [constant_value(end) for end in clip.inputs[1:]] if clip.op == "Clip" else [None]
    is_inside = all(end is not None and info.min <= end <= highest for end in bounds)
    whole = cast(x if is_inside else op("Clip", x, source(info.min), highest), target)
    if shortfall := info.max - int(highest):  # No float equals the largest integer.
        is_past_end = cast(op("GreaterOrEqual", x, past_end), target)
        whole = op("Add", whole, op("Mul", is_past_end, target.type(shortfall)))
    return op("Mul", whole, cast(op("Equal", x, x), target))


def _narrowed(node: Node, shape: tuple[int, ...], dtype: np.dtype) -> Node:
    """Rounds or wraps a node of the carrier of `dtype` to the values that `dtype` has."""
    if carrier(dtype) == dtype:
        return node
    if dtype.itemsize == 2:
        return cast(cast(node, dtype), np.float32)
    narrow = _round_to_small_float if is_float(dtype) else _wrap_to_small_integer
    return trace(functools.partial(narrow, dtype=dtype), Tensor(node, shape, carrier(dtype))).node


def _wrap_to_small_integer(x: Array, dtype: np.dtype) -> Array:
    lowest = int(jnp.iinfo(dtype).min)
    return ((x - lowest) & (2 ** dtypes.itemsize_bits(dtype) - 1)) + lowest


def _round_to_small_float(x: Array, dtype: np.dtype) -> Array:
    """ONNX has few of these formats, and ONNX Runtime's casts to them are wrong near overflow."""
    info = jnp.finfo(dtype)
    overflow, nan, minus_zero = np.array([np.inf, np.nan, -0.0]).astype(dtype).astype(np.float32)
    size = abs(x)
    if not info.nmant:  # Only positive powers of two, as for the scales of microscaling.
        # Just above a power, this finds the one before, which then rounds up.
        power = 2 ** jnp.floor(jnp.log2(size) - 0.25)
        power = jnp.where(size >= 1.5 * power, 2 * power, power)
        return jnp.where((x > 0) & (power < jnp.inf), power, jnp.nan)

    # Each sum has its last place where the format does, so float32's own rounding does the work.
    dropped_places = 2.0 ** (np.finfo(np.float32).nmant - info.nmant)
    shifted, offset = size * (dropped_places + 1), float(info.smallest_normal) * dropped_places
    is_subnormal = size < float(info.smallest_normal)
    nearest = jnp.where(is_subnormal, size + offset - offset, shifted - (shifted - size))
    nearest = jnp.where(nearest <= float(info.max), nearest, overflow)
    signed = nearest * jnp.clip(x + 1 / x, -1, 1)
    signed = signed if np.isnan(nan) else jnp.where(x == x, signed, nan)
    return signed if np.signbit(minus_zero) else jnp.where(nearest == 0, 0, signed)
