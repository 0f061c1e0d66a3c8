"""The matmul primitive: float activations times stored weights."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import Grid, fake_quantize_rows, fit_grid
from jaxquant.kernels import plain
from jaxquant.kernels.settings import Settings
from jaxquant.kernels.sharded import by_shard, transposed_by_shard
from jaxquant.native import primitive
from jaxquant.ops.numerics import vary_together


def matmul(
    x: Array,
    weights: Matrices,
    index: Array | np.ndarray,
    activations: Spec | None,
    precise: bool = False,
    grid: Grid | None = None,
    dtype: Any = jnp.float32,
) -> Array:
    """`y[b] = round(x[b]) @ weights[index[b]]`, summed in float32.

    Gradients pass straight through the rounding to `x`. The weights get none.

    Args:
        x: `[batch, row, depth]`.
        weights: The whole stack, so that picking a layer copies nothing.
        index: `[batch]`, each a valid position in the stack. As a NumPy array, it can show that
            a stack which is split over devices need not move.
        activations: How to round each row of `x`, or None to leave it float.
        precise: With float activations, keeps all of float32's precision. Otherwise a tuned
            kernel may keep 16 bits of each, relative to the largest nearby.
        grid: A static scalar grid for `x`. Otherwise each call finds its own.
        dtype: The result's: float32 or bfloat16.
    """
    in_order = isinstance(index, np.ndarray) and np.array_equal(index, range(len(weights.codes)))
    is_static = grid is not None or (activations is not None and activations.per_tensor)
    tree = jax.tree.structure(weights)
    how = Settings(tree, activations, precise, is_static, jnp.dtype(dtype), in_order)
    return _bind(x, weights, index, grid, how)


@partial(jax.jit, static_argnums=4, inline=True)  # Layers of one shape are traced once.
def _bind(x: Array, weights: Matrices, index: Array, grid: Grid | None, how: Settings) -> Array:
    x = x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)
    if how.activations and how.is_static and grid is None:
        grid = fit_grid(x.astype(jnp.float32), (0, 1, 2), how.activations)
    # One row for each batch: the scale and zero point. Without a grid, nothing reads it.
    table = jnp.array([jnp.squeeze(part) for part in grid or (0, 0)], jnp.float32)
    table = jnp.broadcast_to(lax.stop_gradient(table), (len(x), 2))
    parts = jax.tree.leaves(lax.stop_gradient(weights))
    return matmul_p.bind(*vary_together(x, index.astype(jnp.int32), table, *parts), how=how)[0]


def matmul_kernel_name(weights: Matrices, activations: Spec | None, static: bool) -> str:
    """What `matmul` runs on one device of the default backend."""
    from jaxquant.kernels import cpu, cuda

    static = static or (activations is not None and activations.per_tensor)
    backend = primitive.is_enabled() and jax.default_backend()
    if backend == "cpu" and cpu.choose_matmul(weights, activations, False, static):
        return cpu.isa.current().name
    if backend == "gpu" and cuda.TileReader.choose(weights):
        return "cuda"
    return "plain JAX"


def _plain(x: Array, index: Array, table: Array, *parts: Array, how: Settings) -> list:
    weights = how.tree.unflatten(parts).take(index)
    y = plain.matmul(x, weights, how.activations, how.precise, how.grid(table))
    return [y.astype(how.dtype)]


def _choose_tuned(x: Any, _: Any, __: Any, *parts: Any, how: Settings) -> Any:
    from jaxquant.kernels import cpu  # LLVM loads on first use.

    stack, rows = how.tree.unflatten, x.shape[1]
    kernel = cpu.choose_matmul(stack(parts), how.activations, how.precise, how.is_static, rows)
    if kernel is None or x.size == 0:
        return None

    def run(x: Array, index: Array, table: Array, *parts: Array) -> list:
        x, weights = x.astype(jnp.float32), stack(parts)
        if isinstance(kernel, cpu.Matmul):
            y = kernel(x, weights, index, table)
        else:
            x = fake_quantize_rows(x, how.activations, how.grid(table)) if how.activations else x
            y = kernel(x, weights, index)
        return [(y if weights.unit is None else y * weights.unit[index, 0]).astype(how.dtype)]

    return run


def _choose_for_cuda(context: Any, x: Any, _: Any, __: Any, *parts: Any, how: Settings) -> Any:
    if primitive.is_exporting(context) or not primitive.is_enabled() or x.size == 0:
        return None
    from jaxquant.kernels import cuda

    weights = how.tree.unflatten(parts)
    reader = cuda.TileReader.choose(weights) if primitive.can_call_out(context) else None

    def run(x: Array, index: Array, table: Array, *parts: Array) -> list:
        operands = x, how.tree.unflatten(parts), index, how.grid(table)
        y = cuda.matmul(*operands, how.activations, how.precise, how.dtype, reader)
        return [y.astype(how.dtype)]

    return run


def _plain_transposed(g: Array, index: Array, _: Array, *parts: Array, how: Settings) -> list:
    return [plain.transposed(g, how.tree.unflatten(parts).take(index))]


def _by_shard(*operands: Array, how: Settings) -> list:
    return by_shard(matmul_p.bind, *operands, how=how)


matmul_p = primitive.define("quantized_matmul", _plain, _choose_tuned, _choose_for_cuda, _by_shard)
_transposed_p = primitive.define(
    "quantized_matmul_transposed",
    _plain_transposed,
    None,
    by_shard=transposed_by_shard,
)


@matmul_p.def_abstract_eval
def _result_type(x: Any, _: Any, __: Any, *parts: Any, how: Settings) -> list:
    shape = (*x.shape[:2], how.tree.unflatten(parts).columns)
    return [x.update(shape=shape, dtype=how.dtype, weak_type=False)]


def _jvp(operands: list[Array], tangents: list[Array], how: Settings) -> tuple[list, list]:
    dx, unrounded = (
        ad.instantiate_zeros(tangents[0]),
        replace(how, activations=None, is_static=False),
    )
    return matmul_p.bind(*operands, how=how), matmul_p.bind(dx, *operands[1:], how=unrounded)


def _transpose(gs: list, x: Any, *operands: Array, how: Settings) -> list:
    g = ad.instantiate_zeros(gs[0]).astype(x.aval.dtype)
    return [*_transposed_p.bind(g, *operands, how=how), *[None] * len(operands)]


def _batch(operands: list[Array], axes: list[int | None], **params: Any) -> tuple[list, list]:
    if axes[0] is not None and all(axis is None for axis in axes[1:]):
        x = jnp.moveaxis(operands[0], axes[0], 1)
        (y,) = matmul_p.bind(lax.collapse(x, 1, 3), *operands[1:], **params)
        return [y.reshape(*x.shape[:3], y.shape[-1])], [1]
    count = 3 if all(axis is None for axis in axes[3:]) else len(operands)
    mapped = primitive.batched_in_front(operands[:count], axes)
    if count > 3:
        mapped[1] += jnp.arange(len(mapped[1]), dtype=jnp.int32)[:, None] * mapped[3].shape[1]
    (y,) = matmul_p.bind(*(lax.collapse(a, 0, 2) for a in mapped), *operands[count:], **params)
    return [y.reshape(*mapped[0].shape[:3], y.shape[-1])], [0]


ad.primitive_jvps[matmul_p] = _jvp
ad.primitive_transposes[matmul_p] = _transpose
batching.primitive_batchers[matmul_p] = _batch
