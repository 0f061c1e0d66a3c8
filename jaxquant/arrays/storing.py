"""From floats to a `QArray`, and back."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxquant._compat import standard_promotion
from jaxquant.arrays.balancing import choose_basis
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.devices import (
    float_spec,
    known_sharding,
    pack_sharded,
    part_shardings,
    split_like,
)
from jaxquant.arrays.layout import Axes, Layout
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import Packing, packing_for, platform_of
from jaxquant.arrays.qarray import QArray
from jaxquant.arrays.rounding import LARGEST_SCALE, saturate
from jaxquant.arrays.sharding import auto_sharded
from jaxquant.arrays.spec import Spec
from jaxquant.ops.numerics import largest_magnitude


def quantize(w: ArrayLike, spec: Spec, contract_axes: Axes = 0, *, stack_axes: Axes = ()) -> QArray:
    """Quantizes one weight.

    Args:
        w: A float array with only finite values. One that is traced cannot be checked; its
            non-finite values make their whole group NaN.
        spec: The format and granularity.
        contract_axes: The axes that a product sums over. Scales are shared along them.
        stack_axes: The axes that hold separate matrices, such as layers for `scan`.

    Returns:
        A `QArray` with the shape and sharding of `w`, packed for its device.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> jq.quantize(jnp.ones((64, 32)), jq.Spec("int4", group_size=32)).nbytes
        1152
    """
    return store(w, spec, Layout.from_axes(jnp.shape(w), contract_axes, stack_axes), "The array")


def store(
    w: ArrayLike,
    spec: Spec,
    layout: Layout,
    name: str,
    seed: Array | None = None,
    basis: Basis | None = None,
) -> QArray:
    """Does the work of `quantize`, for any layout.

    Args:
        w: The float weight, or some of its columns.
        spec: The format and granularity.
        layout: How the axes of `w` map to matrices.
        name: What errors call the weight.
        seed: If given, the rounding is stochastic.
        basis: That of the whole weight, if `w` is only some of its columns.
    """
    if not isinstance(spec, Spec):
        raise TypeError(f"Expected a Spec such as Spec('int8'), got {spec!r}.")
    check_has_values(w, name)
    w, spec = jnp.asarray(w), spec.at_depth(layout.matrices_shape[1])
    packing = packing_for(platform_of(w), spec)
    if not jnp.issubdtype(w.dtype, jnp.floating) or w.size == 0:
        raise ValueError(f"{name} must be a non-empty float array, got {w.dtype}{list(w.shape)}.")
    q, largest = _store(w, spec, layout, seed, known_sharding(w), packing, basis)
    # A value that is huge or not finite shows in the scales, so most weights need no second pass.
    if not isinstance(largest, jax.core.Tracer) and not float(largest) < 2.0**100:
        check_finite(w, name)
        if largest > LARGEST_SCALE or not jnp.isfinite(dequantize(q)).all():
            raise ValueError(f"{name} is too large for {spec}, or too near float32's largest.")
    return split_like(q, w)


def check_has_values(x: object, name: str) -> None:
    if isinstance(x, jax.ShapeDtypeStruct):
        raise TypeError(f"{name} is abstract, with no values.")
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted():
        raise ValueError(f"{name} has been deleted. Was it donated to a jitted function?")


def check_finite(w: Array, name: str) -> None:
    finite = jnp.isfinite(w.astype(jnp.float32)).all()
    if not isinstance(finite, jax.core.Tracer) and not finite:
        cause = "NaN" if jnp.isnan(w).any() else "an infinity (or a value beyond float32)"
        raise ValueError(f"{name} holds {cause}, so it cannot be quantized.")


@partial(jax.jit, static_argnums=(1, 2, 4, 5))
@standard_promotion()
def _store(
    w: Array,
    spec: Spec,
    layout: Layout,
    seed: Array | None,
    sharding: NamedSharding | None,
    packing: Packing,
    given: Basis | None = None,
) -> tuple[QArray, Array]:
    def pack(w: Array, seed: Array | None) -> QArray:
        values = layout.to_matrices(jax.lax.stop_gradient(w)).astype(jnp.float32)
        basis = given or (choose_basis(values, spec) if spec.rotate else None)
        values = basis.to_stored(values) if basis else values
        return QArray.of(Matrices.quantize(values, spec, seed, packing), layout, w.dtype, basis)

    q = pack_sharded(pack, jax.typeof(w).sharding, w, seed)
    if sharding and not sharding.mesh.explicit_axes:
        # Without the constraint, XLA may compute all of the codes on each device.
        q = jax.lax.with_sharding_constraint(q, part_shardings(q, sharding))
    scales = q.scale.astype(jnp.float32) * (1 if q.unit is None else q.unit)
    return q, largest_magnitude(scales, tuple(range(scales.ndim))).squeeze()


def stored_shapes(w: Any, spec: Spec, layout: Layout) -> QArray:
    """What `store` returns, with only a shape and dtype in each field."""
    spec = spec.at_depth(layout.matrices_shape[1])
    shape, packing = jax.ShapeDtypeStruct(w.shape, w.dtype), packing_for(platform_of(w), spec)
    return _store.eval_shape(shape, spec, layout, None, None, packing)[0]


def dequantize(q: QArray) -> Array:
    """Turns a quantized weight back into floats.

    Args:
        q: The weight. For a pytree of them, use `dequantize_tree`.

    Returns:
        The values that it stands for, with any adapter added, in its original shape and dtype.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> q = jq.quantize(jnp.array([[127.0], [2.4]]), jq.Spec("int8"))
        >>> jq.dequantize(q).tolist()
        [[127.0], [2.0]]
    """
    if not isinstance(q, QArray):
        raise TypeError(f"Expected a QArray, got {type(q).__name__}. Trees take dequantize_tree.")
    return _dequantize(q)


@jax.jit
@standard_promotion()
def _dequantize(q: QArray) -> Array:
    def unpack(q: QArray) -> Array:
        values = q.matrices().dequantize()
        if basis := q.flat_basis():
            values = basis.from_stored(values)
        if adapter := q.flat_adapter():
            values += adapter.down @ adapter.up
        return q.layout.from_matrices(saturate(values, jax.dtypes.canonicalize_dtype(q.dtype)))

    return auto_sharded(unpack, partial(float_spec, q), q)
