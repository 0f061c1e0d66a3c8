"""The product primitive: a matmul, convolution or pooling, with what comes before and after it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching
from jax.tree_util import PyTreeDef

from jaxquant._compat import standard_promotion
from jaxquant.arrays import Spec
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.matrices import Matrices, result_type
from jaxquant.arrays.rounding import Grid, fit_grid
from jaxquant.kernels import plain
from jaxquant.kernels.operands import (
    FLOAT32,
    Before,
    Coded,
    Operands,
    Settings,
    has_after,
    result_shape,
)
from jaxquant.kernels.window import Window
from jaxquant.native.primitive import Operation, batched_in_front
from jaxquant.ops.derivatives import straight_through

# The fields of the operands that have an axis of rows, and those that belong to the weights.
BY_ROW, BY_MATRIX = {"x", "residual", "whole"}, {"weights", "basis"}


class Results(NamedTuple):
    """Each is None unless the settings ask for it."""

    floats: Any
    coded: Any


@partial(jax.jit, static_argnums=1, inline=True)  # Layers of one shape are traced once.
def product(operands: Operands, settings: Settings) -> Results:
    """Runs a product. Its grids may be scalars.

    Gradients pass straight through the rounding to `x`, unless it has a norm or anything follows
    it. No other operand gets any.
    """
    x, spec, held = operands.x, settings.activations, lax.stop_gradient(operands)
    if isinstance(x, Coded) or settings.norm or has_after(operands, settings):
        x = held.x
    held = in_kernel_types(held._replace(x=x))
    if spec and spec.per_tensor and held.before.grid is None:
        held, settings = plain.prepare(held, settings)
        values = lax.stop_gradient(jnp.asarray(held.x, jnp.float32))
        grid = fit_grid(values, tuple(range(values.ndim)), spec)
        held = held._replace(before=Before(grid=grid))

    def by_batch(part: Array) -> Array:
        return jnp.broadcast_to(jnp.ravel(part).astype(jnp.float32), held.matrix.shape)

    before = held.before._replace(grid=jax.tree.map(by_batch, held.before.grid))
    after = held.after._replace(grid=jax.tree.map(by_batch, held.after.grid))
    results = PRODUCT(held._replace(before=before, after=after), settings=settings)
    floats = None if settings.dtype is None else results.pop(0)
    return Results(floats, Coded(results[0], Grid(*results[1:])) if results else None)


def matmul(
    x: Array,
    weights: Matrices,
    matrix: Array | np.ndarray,
    activations: Spec | None,
    precise: bool = False,
    grid: Grid | None = None,
    dtype: Any = jnp.float32,
    basis: Basis | None = None,
    window: Window | None = None,
) -> Array:
    """`y[b] = round(x[b]) @ weights[matrix[b]]`: a product with nothing after it.

    As a NumPy array, `matrix` can show that a stack which is split over devices need not move.
    """
    x, activations, grid = round_ahead_of_basis(x, activations, grid, basis)
    settings = Settings(
        window,
        activations=activations,
        precise=precise,
        operand_dtype=kernel_dtype(x.dtype),
        dtype=np.dtype(dtype),
        in_order=isinstance(matrix, np.ndarray) and np.array_equal(matrix, range(weights.count)),
    )
    before = Before(basis=basis and basis.centred(None), grid=grid)
    operands = Operands(x, weights, jnp.asarray(matrix), before)
    y = product(operands, settings).floats
    return lax.stop_gradient(basis).take(matrix).with_mean(y, x) if basis else y


def round_ahead_of_basis(
    x: Array, spec: Spec | None, grid: Grid | None, basis: Basis | None
) -> tuple[Array, Spec | None, Grid | None]:
    """A static range holds only in the model's own basis. Returns what is then left to round."""
    if not (basis and spec and grid):
        return x, spec, grid
    exact = x.astype(jnp.float32)
    return straight_through(grid.round(exact, spec), exact), None, None


def in_kernel_types(operands: Operands) -> Operands:
    x = (
        operands.x
        if isinstance(operands.x, Coded)
        else operands.x.astype(kernel_dtype(operands.x.dtype))
    )
    return operands._replace(x=x, matrix=operands.matrix.astype(jnp.int32))


def kernel_dtype(dtype: Any) -> np.dtype:
    """The dtype in which products take and give values of this one."""
    return np.dtype(dtype) if dtype == jnp.bfloat16 else FLOAT32


def result_types(operands: Operands, settings: Settings) -> list[Any]:
    """Those of the definition, which takes far longer to trace."""
    shape, like = result_shape(operands, settings), partial(result_type, operands.matrix)
    floats = [] if settings.dtype is None else [like(shape, settings.dtype)]
    return floats + ([like(shape, jnp.uint8), *[like(shape[:2])] * 2] if settings.output else [])


PRODUCT = Operation("quantized_product", plain.around(plain.multiply), result_types)
TRANSPOSED_PRODUCT = Operation("quantized_product_transposed", plain.transposed)


@standard_promotion()
def _jvp(leaves: Sequence[Array], tangents: Any, tree: PyTreeDef, settings: Settings) -> Any:
    (operands,), dx = tree.unflatten(leaves), ad.instantiate_zeros(tangents[0])
    linear = operands._replace(x=dx, before=Before(basis=operands.before.basis))
    linear, unrounded = plain.prepare(linear, replace(settings, activations=None))
    if settings.window:  # JAX transposes its own convolution.
        dy = plain.finish(plain.multiply(linear, unrounded), linear.after, unrounded)
    else:
        dy = PRODUCT(linear, settings=unrounded)
    return PRODUCT.primitive.bind(*leaves, tree=tree, settings=settings), dy


def _transpose(gs: list[Any], *leaves: Any, tree: PyTreeDef, settings: Settings) -> list[Any]:
    (operands,), dtype = tree.unflatten(leaves), leaves[0].aval.dtype
    g = ad.instantiate_zeros(gs[0]).astype(settings.operand_dtype)
    (dx,) = TRANSPOSED_PRODUCT(g, operands.weights, operands.matrix, settings=settings)
    return [dx.astype(dtype), *[None] * (len(leaves) - 1)]


def _batch(leaves: list[Array], axes: list[int | None], tree: PyTreeDef, settings: Settings) -> Any:
    """The mapped axis joins the rows if only they are mapped, and otherwise the batches."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree.unflatten(leaves))]
    fields = [{getattr(key, "name", None) for key in path} for path in paths]
    mapped = [names for names, axis in zip(fields, axes) if axis is not None]
    joins_rows = all(names & BY_ROW for names in mapped)
    joins_matrices = any(names & BY_MATRIX for names in mapped)
    in_front = batched_in_front(leaves, axes)
    (operands,) = tree.unflatten(in_front)
    size, batch, rows = operands.x.shape[:3]

    def join(names: set[Any], leaf: Array, repeated: Array) -> Array:
        if joins_rows:
            return lax.collapse(repeated.swapaxes(0, 1), 1, 3) if names & BY_ROW else leaf
        if "matrix" in names and joins_matrices:
            repeated += jnp.arange(size, dtype=jnp.int32)[:, None] * operands.weights.codes.shape[1]
        return leaf if names & BY_MATRIX and not joins_matrices else lax.collapse(repeated, 0, 2)

    joined = map(join, fields, leaves, in_front)
    results = PRODUCT.primitive.bind(*joined, tree=tree, settings=settings)
    leading = (batch, size, rows) if joins_rows else (size, batch, rows)
    return [y.reshape(*leading, *y.shape[2:]) for y in results], [int(joins_rows)] * len(results)


ad.primitive_jvps[PRODUCT.primitive] = _jvp
ad.primitive_transposes[PRODUCT.primitive] = _transpose
batching.primitive_batchers[PRODUCT.primitive] = standard_promotion()(_batch)
