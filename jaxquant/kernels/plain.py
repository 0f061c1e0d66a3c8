"""The definition of the matmul, in plain JAX. It runs on any backend."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import fake_quantize_rows, from_groups, round_rows, to_groups

# The most products of two 8-bit codes that one int32 sum takes.
LONGEST_SPAN = 2**15

# The most int32 sums held at once.
MOST_SUMS = 2**24


def matmul(x: Array, weights: Matrices, activations: Spec | None, precise: bool) -> Array:
    """`round(x[b]) @ weights[b]`, with an int8 dot where both sides fit one."""
    if activations is not None:
        if activations.symmetric and max(activations.bits, weights.spec.bits) <= 8:
            return _integer_matmul(x, weights, activations)
        x = fake_quantize_rows(x, activations)
    precision = lax.Precision.HIGHEST if precise else None
    return jnp.einsum("bmk,bkn->bmn", x, weights.dequantize(), precision=precision)


def _integer_matmul(x: Array, weights: Matrices, activations: Spec) -> Array:
    """Sums integers over each span in which neither scale changes, then sums spans as floats."""
    depth, midpoint = weights.depth, weights.spec.midpoint
    x_group, w_group = activations.group_length(depth), weights.spec.group_length(depth)
    span = math.gcd(*(group for group in (x_group, w_group) if group < depth)) or depth
    span = span if span <= LONGEST_SPAN else math.gcd(span if span < depth else 0, LONGEST_SPAN)
    starts = jnp.arange(0, depth, span)

    def codes_by_span(groups: Array, middle: int) -> Array:
        signed = (from_groups(groups, 2, depth) - middle).astype(jnp.int8)
        return jnp.moveaxis(to_groups(signed, 2, span), 2, 0)

    def grid_by_span(values: Array, group: int) -> Array:
        return jnp.moveaxis(jnp.take(values, starts // group, axis=2, mode="clip"), 2, 0)

    x_codes, x_grid = round_rows(x, activations)
    w_codes, w_grid = weights.unpack()
    spans = {
        "x": codes_by_span(x_codes, activations.midpoint),  # [span, batch, row, member]
        "w": codes_by_span(w_codes, midpoint),  # [span, batch, tile, member, column]
        "x_scale": grid_by_span(x_grid.scale, x_group)[..., None],
        "w_scale": grid_by_span(w_grid.scale, w_group).swapaxes(2, 3),
    }
    if not weights.spec.symmetric:
        offset = jnp.asarray(w_grid.zero_point - midpoint, jnp.int32)
        spans["w_offset"] = grid_by_span(offset, w_group).swapaxes(2, 3)

    def total(some: dict[str, Array]) -> Array:
        sums = jnp.einsum("sbmk,sbtkc->sbmtc", some["x"], some["w"], preferred_element_type="i4")
        if "w_offset" in some:
            sums -= some["w_offset"] * some["x"].sum(-1, dtype=jnp.int32)[..., None, None]
        return (sums.astype(jnp.float32) * some["w_scale"] * some["x_scale"]).sum(0)

    count = len(starts)
    outputs = x.shape[0] * x.shape[1] * weights.columns
    room = max(MOST_SUMS // max(outputs, 1), 1) if isinstance(outputs, int) else 1
    at_once = max(n for n in range(1, min(room, count) + 1) if count % n == 0)
    steps = jax.tree.map(lambda a: a.reshape(count // at_once, at_once, *a.shape[1:]), spans)
    y = total(jax.tree.map(lambda a: a[0], steps))
    if at_once < count:
        rest = jax.tree.map(lambda a: a[1:], steps)
        y, _ = lax.scan(lambda y, some: (y + total(some), None), y, rest)
    return lax.collapse(y, 2, 4)[..., : weights.columns]
