"""The definition of the matmul, in plain JAX. It runs on any backend."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import pad_to_multiple
from jaxquant.arrays.rounding import Grid, fake_quantize_rows, from_groups, round_rows, to_groups

# The most products of two 8-bit codes that one int32 sum takes.
LONGEST_SPAN = 2**15

# The most int32 sums held at once.
MOST_SUMS = 2**24


def matmul(
    x: Array, weights: Matrices, activations: Spec | None, precise: bool, grid: Grid | None = None
) -> Array:
    """`round(x[b]) @ weights[b]`, with an 8-bit dot where both sides fit one."""
    x = x.astype(jnp.float32)
    if activations and has_narrow_dot(weights, activations):
        return _narrow_matmul(x, weights, activations, grid)
    if activations:
        x = fake_quantize_rows(x, activations, grid)
    precision = lax.Precision.HIGHEST if precise else None
    return jnp.einsum("bmk,bkn->bmn", x, weights.dequantize(), precision=precision)


def transposed(g: Array, weights: Matrices) -> Array:
    """`g[b] @ weights[b].T`: the gradient of `matmul`'s `x`."""
    return jnp.einsum("bmn,bkn->bmk", g, weights.dequantize(after=g).astype(g.dtype))


def has_narrow_dot(weights: Matrices, activations: Spec | None) -> bool:
    dtypes: list[Any] = [spec and spec.levels.dot_dtype for spec in (activations, weights.spec)]
    fits = all(dtypes) and not weights.has_float_zero_point
    return fits and len({jnp.issubdtype(dtype, jnp.integer) for dtype in dtypes}) == 1


def _narrow_matmul(x: Array, weights: Matrices, activations: Spec, grid: Grid | None) -> Array:
    """Sums 8-bit products over each span in which neither scale changes, then sums the spans."""
    depth, spec = weights.depth, weights.spec
    x_group, w_group = activations.group_length(depth), spec.group_length(depth)
    span = math.gcd(*(group for group in (x_group, w_group) if group < depth)) or depth
    span = span if span <= LONGEST_SPAN else math.gcd(span if span < depth else 0, LONGEST_SPAN)
    starts = jnp.arange(0, depth, span)

    def codes_by_span(groups: Array, spec: Spec) -> Array:
        levels = spec.levels.decode(from_groups(groups, 2, depth), spec.levels.zero)
        return jnp.moveaxis(to_groups(levels.astype(spec.levels.dot_dtype), 2, span), 2, 0)

    def grid_by_span(values: Any, group: int) -> Array:
        return jnp.moveaxis(jnp.take(values, starts // group, axis=2, mode="clip"), 2, 0)

    x_codes, x_grid = round_rows(x, activations, grid)
    w_codes, w_grid = weights.unpack()
    spans = {
        "x": codes_by_span(x_codes, activations),  # [span, batch, row, member]
        "w": codes_by_span(w_codes, spec),  # [span, batch, tile, member, column]
        "x_scale": grid_by_span(x_grid.scale, x_group)[..., None],
        "w_scale": grid_by_span(w_grid.scale, w_group).swapaxes(2, 3),
    }
    if not spec.symmetric:
        spans["w_offset"] = grid_by_span(w_grid.zero_point - spec.levels.zero, w_group).swapaxes(
            2, 3
        )
    if not activations.symmetric:
        spans["x_offset"] = grid_by_span(x_grid.zero_point - activations.levels.zero, x_group)[
            ..., None
        ]
        spans["length"] = jnp.minimum(depth - starts, span).reshape(-1, 1, 1, 1, 1)

    def total(some: dict[str, Array]) -> Array:
        wide = jnp.int32 if some["x"].dtype == jnp.int8 else jnp.float32
        # On a GPU, XLA gets an int8 product wrong at depths such as 3 and 6.
        padded = (pad_to_multiple(some[side], 3, 16) for side in "xw")
        sums = jnp.einsum("sbmk,sbtkc->sbmtc", *padded, preferred_element_type=wide)
        w_offset = some["w_offset"].astype(wide) if "w_offset" in some else 0
        if "w_offset" in some:
            sums -= w_offset * some["x"].sum(-1, dtype=wide)[..., None, None]
        if "x_offset" in some:
            w_sums = some["w"].sum(3, dtype=wide)[:, :, None] - w_offset * some["length"]
            sums -= some["x_offset"].astype(wide) * w_sums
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
