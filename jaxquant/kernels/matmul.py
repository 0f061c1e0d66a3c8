"""The matmul primitive: float activations times stored weights."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import Grid, fit_grid
from jaxquant.kernels import plain
from jaxquant.native import primitive
from jaxquant.ops.numerics import vary_together


def matmul(
    x: Array,
    weights: Matrices,
    index: Array,
    activations: Spec | None,
    precise: bool = False,
    grid: Grid | None = None,
) -> Array:
    """`y[b] = round(x[b]) @ weights[index[b]]`, in float32.

    Gradients pass straight through the rounding to `x`. The weights get none.

    Args:
        x: `[batch, row, depth]`.
        weights: The whole stack, so that picking a layer copies nothing.
        index: `[batch]`, each a valid position in the stack.
        activations: How to round each row of `x`, or None to leave it float.
        precise: With float activations, keeps all of float32's precision. Otherwise a tuned
            kernel may keep 16 bits of each, relative to the largest nearby.
        grid: A static scalar grid for `x`. Otherwise each call finds its own.
    """
    x = x.astype(jnp.float32)
    if activations and activations.per_tensor and grid is None:
        grid = fit_grid(x, (0, 1, 2), activations)
    # One row for each batch: the scale and zero point, or nothing.
    table = jnp.array([jnp.squeeze(part) for part in grid or ()], jnp.float32)
    table = jnp.broadcast_to(lax.stop_gradient(table), (len(x), len(table)))
    parts, tree = jax.tree.flatten(lax.stop_gradient(weights))
    x, *rest = vary_together(x, index.astype(jnp.int32), table, *parts)
    return matmul_p.bind(x, *rest, tree=tree, activations=activations, precise=precise)[0]


def matmul_kernel_name(weights: Matrices, activations: Spec | None, static: bool) -> str:
    """What `matmul` runs on one device of the default backend."""
    from jaxquant.kernels import cpu

    static = static or (activations is not None and activations.per_tensor)
    is_tuned = jax.default_backend() == "cpu" and primitive.is_enabled()
    is_tuned = is_tuned and cpu.choose_matmul(weights, activations, False, static) is not None
    return cpu.isa.current().name if is_tuned else "plain JAX"


def _plain(x: Array, index: Array, table: Array, *parts: Array, tree: Any, **options: Any) -> list:
    grid = Grid(*table.T) if table.shape[1] else None
    return [plain.matmul(x, tree.unflatten(parts).take(index), grid=grid, **options)]


def _choose_tuned(x: Any, _: Any, table: Any, *parts: Any, tree: Any, **options: Any) -> Any:
    from jaxquant.kernels import cpu  # LLVM loads on first use.

    kernel = cpu.choose_matmul(tree.unflatten(parts), static=table.shape[1] > 0, **options)
    if kernel is None or x.size == 0:
        return None
    return lambda x, index, table, *parts: [kernel(x, tree.unflatten(parts), index, table)]


matmul_p = primitive.define("quantized_matmul", _plain, _choose_tuned)


@matmul_p.def_abstract_eval
def _result_type(x: Any, _: Any, table: Any, *parts: Any, tree: Any, **options: Any) -> list:
    return [x.update(shape=(*x.shape[:2], tree.unflatten(parts).columns), weak_type=False)]


def _jvp(operands: list[Array], tangents: list[Array], **params: Any) -> tuple[list, list]:
    _, index, table, *parts = operands
    dx = ad.instantiate_zeros(tangents[0])
    dy = matmul_p.bind(dx, index, table[:, :0], *parts, **{**params, "activations": None})
    return matmul_p.bind(*operands, **params), dy


def _transpose(
    gs: list, x: Any, index: Array, _: Array, *parts: Array, tree: Any, **__: Any
) -> list:
    g = ad.instantiate_zeros(gs[0])
    weights = tree.unflatten(parts).take(index).dequantize(after=g)
    return [jnp.einsum("bmn,bkn->bmk", g, weights), None, None, *[None] * len(parts)]


def _batch(operands: list[Array], axes: list[int | None], **params: Any) -> tuple[list, list]:
    size = next(a.shape[axis] for a, axis in zip(operands, axes) if axis is not None)
    if axes[0] is not None and all(axis is None for axis in axes[1:]):
        x = jnp.moveaxis(operands[0], axes[0], 1)
        (y,) = matmul_p.bind(lax.collapse(x, 1, 3), *operands[1:], **params)
        return [y.reshape(*x.shape[:3], y.shape[-1])], [1]
    count = 3 if all(axis is None for axis in axes[3:]) else len(operands)
    mapped = [batching.bdim_at_front(a, axis, size) for a, axis in zip(operands[:count], axes)]
    if count > 3:
        mapped[1] += jnp.arange(size, dtype=jnp.int32)[:, None] * mapped[3].shape[1]
    (y,) = matmul_p.bind(*(lax.collapse(a, 0, 2) for a in mapped), *operands[count:], **params)
    return [y.reshape(*mapped[0].shape[:3], y.shape[-1])], [0]


ad.primitive_jvps[matmul_p] = _jvp
ad.primitive_transposes[matmul_p] = _transpose
batching.primitive_batchers[matmul_p] = _batch
