"""The matmul primitive: float activations times stored weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.kernels import plain, primitive


def matmul(
    x: Array, weights: Matrices, index: Array, activations: Spec | None, precise: bool = False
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
    """
    parts, tree = jax.tree.flatten(lax.stop_gradient(weights))
    return matmul_p.bind(
        x.astype(jnp.float32),
        index.astype(jnp.int32),
        *parts,
        tree=tree,
        activations=activations,
        precise=precise,
    )


def matmul_kernel_name(weights: Matrices, activations: Spec | None) -> str:
    """What `matmul` runs on one device of the default backend."""
    from jaxquant.kernels import cpu

    is_tuned = jax.default_backend() == "cpu" and cpu.choose_matmul(weights, activations, False)
    return cpu.instruction_set_name() if is_tuned else "plain JAX"


def _plain(x: Array, index: Array, *parts: Array, tree: Any, **options: Any) -> Array:
    return plain.matmul(x, tree.unflatten(parts).take(index), **options)


def _choose_tuned(x: Any, _: Any, *parts: Any, tree: Any, **options: Any) -> Callable | None:
    from jaxquant.kernels import cpu  # LLVM loads on first use.

    kernel = cpu.choose_matmul(tree.unflatten(parts), **options)
    if kernel is None or x.size == 0:
        return None
    return lambda x, index, *parts, **_: kernel(x, tree.unflatten(parts), index)


matmul_p = primitive.define("quantized_matmul", _plain, _choose_tuned)


@matmul_p.def_abstract_eval
def _result_type(x: Any, _: Any, *parts: Any, tree: Any, **options: Any) -> Any:
    return x.update(shape=(*x.shape[:2], tree.unflatten(parts).columns), weak_type=False)


def _jvp(operands: list[Array], tangents: list[Array], **params: Any) -> tuple[Array, Array]:
    dx = ad.instantiate_zeros(tangents[0])
    dy = matmul_p.bind(dx, *operands[1:], **{**params, "activations": None})
    return matmul_p.bind(*operands, **params), dy


def _transpose(g: Any, x: Any, index: Array, *parts: Array, tree: Any, **options: Any) -> list:
    # The barrier keeps XLA from dequantizing every layer ahead of the backward pass.
    g, parts = lax.optimization_barrier((ad.instantiate_zeros(g), parts))
    weights = tree.unflatten(parts).take(index).dequantize()
    return [jnp.einsum("bmn,bkn->bmk", g, weights), None, *[None] * len(parts)]


def _batch(operands: list[Array], axes: list[int | None], **params: Any) -> tuple[Array, int]:
    x, index, *parts = operands
    size = next(a.shape[axis] for a, axis in zip(operands, axes) if axis is not None)
    activations = params["activations"]
    rows_are_independent = activations is None or not activations.per_tensor
    if axes[0] is not None and all(axis is None for axis in axes[1:]) and rows_are_independent:
        x = jnp.moveaxis(x, axes[0], 1)
        y = matmul_p.bind(lax.collapse(x, 1, 3), index, *parts, **params)
        return y.reshape(*x.shape[:3], y.shape[-1]), 1
    x, index = (batching.bdim_at_front(a, axis, size) for a, axis in zip((x, index), axes))
    if any(axis is not None for axis in axes[2:]):
        parts = [batching.bdim_at_front(a, axis, size) for a, axis in zip(parts, axes[2:])]
        index += jnp.arange(size, dtype=index.dtype)[:, None] * parts[0].shape[1]
        parts = [lax.collapse(part, 0, 2) for part in parts]
    y = matmul_p.bind(lax.collapse(x, 0, 2), index.ravel(), *parts, **params)
    return y.reshape(*x.shape[:3], y.shape[-1]), 0


ad.primitive_jvps[matmul_p] = _jvp
ad.primitive_transposes[matmul_p] = _transpose
batching.primitive_batchers[matmul_p] = _batch
