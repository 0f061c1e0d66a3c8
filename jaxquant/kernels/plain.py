"""The definition of the product, in plain JAX, and the parts of it that implementations share."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxquant.arrays import Spec
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import Grid, from_groups, round_rows, to_groups
from jaxquant.arrays.tiles import pad_to_multiple
from jaxquant.kernels.operands import (
    UNBOUNDED,
    After,
    Before,
    Coded,
    Operands,
    Settings,
    as_floats,
    by_channel,
    has_after,
    leading,
)
from jaxquant.kernels.window import Window

# The most products of two 8-bit codes that one int32 sum takes.
LONGEST_SPAN = 2**15
# The most int32 sums held at once.
MOST_SUMS = 2**24

# Rounds the inputs and multiplies, with nothing else before or after.
Multiply = Callable[[Operands, Settings], Array]


def around(multiply: Multiply) -> Callable[[Operands, Settings], list[Array]]:
    """A whole product, of which XLA runs all but the rounding and multiplying."""

    def run(operands: Operands, settings: Settings) -> list[Array]:
        bare, simple = prepare(operands, settings)
        if has_after(operands, settings):
            bare, simple = bare._replace(after=After()), simple.without_after()
        return finish(multiply(bare, simple), operands.after, settings)

    return run


def prepare(operands: Operands, settings: Settings) -> tuple[Operands, Settings]:
    """The same product, with its norm and its basis already applied to the inputs."""
    x, (terms, basis, grid) = operands.x, operands.before
    if settings.norm:
        x = settings.norm(as_floats(x), *(by_channel(term, 3) for term in terms))
    if basis:
        x = chosen(basis, operands, settings).inputs(as_floats(x))
    return operands._replace(x=x, before=Before(grid=grid)), replace(settings, norm=None)


def finish(y: Array, after: After, settings: Settings) -> list[Array]:
    """The results of a product that came to `y`: floats, then the leaves of `Coded`."""
    if after.scale is not None:
        y *= by_channel(after.scale, y.ndim)
    if after.shift is not None:
        y += by_channel(after.shift, y.ndim)
    if after.residual is not None:
        y += as_floats(after.residual)
    if settings.bounds != UNBOUNDED:
        y = jnp.clip(y, *settings.bounds)
    if settings.program:
        y = settings.program(y, *after.whole, *(by_channel(x, y.ndim) for x in after.by_channel))
    results = [] if settings.dtype is None else [y.astype(settings.dtype)]
    if settings.output:
        rows = lax.collapse(y, 2)
        codes, grid = round_rows(rows, settings.output, after.grid, rows.shape[2])
        by_row = (jnp.broadcast_to(part, grid.scale.shape)[..., 0, 0] for part in grid)
        results += [codes.reshape(y.shape).astype(jnp.uint8), *by_row]
    return results


def multiply(operands: Operands, settings: Settings) -> Array:
    """In 8 bits where both sides fit them, and otherwise in float32."""
    if operands.weights is None:
        assert settings.window
        return _each_batch(settings.window.pool, rounded_inputs(operands, settings))
    if is_one_narrow_product(operands, settings):
        return narrow_product(operands, settings)
    if has_narrow_dot(operands.weights, settings.activations) and not settings.window:
        return _narrow_spans(operands, settings)
    return dequantized_product(operands, settings)


def transposed(g: Array, weights: Matrices, matrix: Array, settings: Settings) -> list[Array]:
    """`g[b] @ weights[matrix[b]].T`: the gradient of a matmul's inputs."""
    own = chosen_weights(Operands(g, weights, matrix), settings)
    values = own.dequantize(after=g).astype(g.dtype)
    return [jnp.einsum("bmn,bkn->bmk", g, values)]


def round_inputs(operands: Operands, settings: Settings) -> tuple[Array, Grid]:
    """Codes `[batch, row, group, member]` and their grid. An image is one group."""
    x, spec = operands.x, settings.activations
    assert spec
    if isinstance(x, Coded):
        return lax.collapse(x.codes, 2)[:, :, None], Grid(*(leading(part, 4) for part in x.grid))
    rows = lax.collapse(x, 2)
    return round_rows(rows, spec, operands.before.grid, rows.shape[2] if settings.window else 0)


def rounded_inputs(operands: Operands, settings: Settings) -> Array:
    """The float32 values that the inputs stand for once they are rounded."""
    x, spec = operands.x, settings.activations
    if spec is None or isinstance(x, Coded):
        return as_floats(x)
    codes, grid = round_inputs(operands, settings)
    return from_groups(grid.decode(codes, spec), 2, math.prod(x.shape[2:])).reshape(x.shape)


def dequantized_product(operands: Operands, settings: Settings) -> Array:
    x, weights = rounded_inputs(operands, settings), chosen_weights(operands, settings)
    return contract(x, weights.dequantize(), settings, jnp.float32)


def chosen_weights(operands: Operands, settings: Settings) -> Matrices:
    assert operands.weights
    return chosen(operands.weights, operands, settings)


def chosen[Stack: (Matrices, Basis)](stack: Stack, operands: Operands, settings: Settings) -> Stack:
    """Each batch's own. If that is all of them in order, XLA must not see a gather."""
    is_all = (
        settings.in_order and operands.weights and operands.weights.count == len(operands.matrix)
    )
    return stack if is_all else stack.take(operands.matrix)


def contract(x: Array, w: Array, settings: Settings, dtype: Any) -> Array:
    """XLA's matmul or convolution with `w[batch, depth, column]`, summed in `dtype`."""
    precision = lax.Precision.HIGHEST if settings.precise else None
    product = settings.window.convolve if settings.window else jnp.matmul
    return _each_batch(partial(product, precision=precision, preferred_element_type=dtype), x, w)


def _each_batch(fn: Callable[..., Array], *arrays: Array) -> Array:
    return fn(*(x[0] for x in arrays))[None] if arrays[0].shape[0] == 1 else jax.vmap(fn)(*arrays)


def has_narrow_dot(weights: Matrices, activations: Spec | None) -> bool:
    """Whether both sides are 8-bit integers, or both 8-bit floats."""
    dtypes: list[Any] = [spec and spec.levels.dot_dtype for spec in (activations, weights.spec)]
    fits = all(dtypes) and not weights.has_float_zero_point
    return fits and len({jnp.issubdtype(dtype, jnp.integer) for dtype in dtypes}) == 1


def is_one_narrow_product(operands: Operands, settings: Settings) -> bool:
    """Whether `narrow_product` can run it: no scale changes along the depth."""
    weights, spec = operands.weights, settings.activations
    if not (weights and spec and has_narrow_dot(weights, spec)) or weights.is_grouped:
        return False
    fits = weights.spec.symmetric if settings.window else not spec.is_grouped(weights.depth)
    return fits and weights.depth <= LONGEST_SPAN


class Side(NamedTuple):
    """An operand of an 8-bit product, which stands for `(levels - offset) * scale`."""

    levels: Array
    scale: Array
    offset: Array | None

    @classmethod
    def of(cls, levels: Array, grid: Grid, spec: Spec) -> "Side":
        zero_point = jnp.broadcast_to(grid.zero_point, grid.scale.shape)
        offset = None if spec.symmetric else zero_point.astype(jnp.int32) - spec.levels.zero
        return cls(levels, grid.scale, offset)

    @classmethod
    def of_weights(cls, weights: Matrices) -> "Side":
        return cls.of(weights.levels(weights.spec.levels.dot_dtype), weights.grid(), weights.spec)


def narrow_sides(operands: Operands, settings: Settings) -> tuple[Side, Side]:
    """Inputs with grids `[batch, row, group, 1]`, and weights with `[batch, group, 1, column]`."""
    (codes, grid), weights = round_inputs(operands, settings), chosen_weights(operands, settings)
    spec, shape = settings.activations, operands.x.shape
    assert spec
    levels = spec.levels.as_levels(codes, spec.levels.dot_dtype)
    x = Side.of(from_groups(levels, 2, math.prod(shape[2:])).reshape(shape), grid, spec)
    return x, Side.of_weights(weights)


def narrow_product(operands: Operands, settings: Settings) -> Array:
    """One 8-bit matmul or convolution."""
    return whole_product(*narrow_sides(operands, settings), settings.window)


def whole_product(x: Side, w: Side, window: Window | None, float_sums: Any = jnp.float32) -> Array:
    """For sides with one group each."""
    rank, depth = x.levels.ndim, w.levels.shape[1]
    x_scale, x_offset = jax.tree.map(lambda part: leading(part[:, :, 0, 0], rank), x[1:])
    w_scale, w_offset = jax.tree.map(lambda part: by_channel(part[:, 0, 0], rank), w[1:])
    x, w = Side(x.levels, x_scale, x_offset), Side(w.levels, w_scale, w_offset)
    if window and x.offset is not None:
        # Padding stands for zero, which is not the level zero.
        levels, inside = (
            _each_batch(window.pad, part) for part in (x.levels, jnp.ones_like(x.levels, bool))
        )
        x = x._replace(levels=jnp.where(inside, levels, x.offset.astype(levels.dtype)))
        window = replace(window, padding=((0, 0), (0, 0)))
    return _scaled_sums(x, w, depth, window, float_sums)


def _scaled_sums(
    x: Side, w: Side, depth: Array | int, window: Window | None, float_sums: Any
) -> Array:
    """Levels past `depth` are zero."""
    wide, pair = jnp.int32 if x.levels.dtype == jnp.int8 else float_sums, (x.levels, w.levels)
    if not window:  # On a GPU, XLA gets an int8 product wrong at depths such as 3 and 6.
        pair = pad_to_multiple(x.levels, -1, 16), pad_to_multiple(w.levels, 1, 16)
    sums = contract(*pair, Settings(window), wide)
    if w.offset is not None:
        sums -= w.offset * x.levels.sum(-1, wide, keepdims=True)
    if x.offset is not None:
        column_sums = by_channel(w.levels.sum(1, wide), sums.ndim)
        sums -= x.offset * (column_sums if w.offset is None else column_sums - w.offset * depth)
    return sums.astype(jnp.float32) * w.scale * x.scale


def _narrow_spans(operands: Operands, settings: Settings) -> Array:
    """Sums 8-bit products over each span in which neither scale changes, then sums the spans."""
    (x, w), weights, spec = narrow_sides(operands, settings), operands.weights, settings.activations
    assert weights and spec
    depth = weights.depth
    x_group, w_group = spec.group_length(depth), weights.spec.group_length(depth)
    span = math.gcd(*(group for group in (x_group, w_group) if group < depth)) or depth
    span = span if span <= LONGEST_SPAN else math.gcd(span if span < depth else 0, LONGEST_SPAN)
    starts = jnp.arange(0, depth, span)

    def by_span(side: Side, axis: int, group: int) -> Side:
        grid = jax.tree.map(lambda part: part.take(starts // group, axis, mode="clip"), side[1:])
        parts = Side(to_groups(side.levels, axis, span), *grid)
        return jax.tree.map(lambda part: jnp.moveaxis(part, axis, 0), parts)

    def total(some: tuple[Side, Side, Array]) -> Array:
        return jax.vmap(partial(_scaled_sums, window=None, float_sums=jnp.float32))(*some).sum(0)

    spans = by_span(x, 2, x_group), by_span(w, 1, w_group), jnp.minimum(depth - starts, span)
    count, outputs = len(starts), math.prod(x.levels.shape[:2]) * weights.columns
    room = max(MOST_SUMS // max(outputs, 1), 1) if isinstance(outputs, int) else 1
    at_once = max(n for n in range(1, min(room, count) + 1) if count % n == 0)
    steps = jax.tree.map(lambda a: a.reshape(count // at_once, at_once, *a.shape[1:]), spans)
    y = total(jax.tree.map(lambda a: a[0], steps))
    if at_once < count:
        rest = jax.tree.map(lambda a: a[1:], steps)
        y, _ = lax.scan(lambda y, some: (y + total(some), None), y, rest)
    return y
