"""Gives a value the derivatives of another computation, as the straight-through estimator does.

These are primitives, and not `custom_jvp` functions, because JAX drops such a function's rule when
it differentiates a loop, which makes the next derivative silently wrong.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxquant._compat import standard_promotion, vmap_options
from jaxquant.native.primitive import Operation

Surrogate = Callable[..., Sequence[Array]]
# For each operand of a product, whether its value is zero although it has derivatives.
Vanishing = tuple[bool, bool]


def straight_through(value: Array, surrogate: Array) -> Array:
    """Equals `value`, with the derivatives of `surrogate`, whose own value is never needed."""
    return _surrogate_p.bind(value, surrogate, surrogate=_unchanged, count=1, replaces=False)[0]


def with_derivative_of[T](
    surrogate: Callable[..., T], values: T, *operands: Any, replaces: bool = False
) -> T:
    """Gives a pytree of `values` the derivatives of `surrogate(*operands)`.

    Args:
        surrogate: It is traced only when a derivative is taken, and must not close over tracers.
        values: The result.
        *operands: Pytrees of arrays.
        replaces: Whether a derivative takes the surrogate's results in the place of `values`, so
            that nothing is computed twice.
    """
    (results, result_tree), (leaves, tree) = map(jax.tree.flatten, (values, operands))

    def of_leaves(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(surrogate(*jax.tree.unflatten(tree, leaves)))

    params = {"surrogate": of_leaves, "count": len(results), "replaces": replaces}
    return jax.tree.unflatten(result_tree, _surrogate_p.bind(*results, *leaves, **params))


def _unchanged(*values: Array) -> Sequence[Array]:
    return values


def _values(*operands: Any, count: int, **_: object) -> list[Any]:
    return list(operands[:count])


@standard_promotion()
def _surrogate_jvp(
    primals: Sequence[Array],
    tangents: Sequence[Any],
    surrogate: Surrogate,
    count: int,
    replaces: bool,
) -> tuple[Sequence[Array], Sequence[Any]]:
    values = _surrogate_p.bind(*primals, surrogate=surrogate, count=count, replaces=replaces)
    operands, tangents = primals[count:], tangents[count:]
    if surrogate is _unchanged:
        return values, tangents
    if all(isinstance(tangent, ad.Zero) for tangent in tangents):
        return values, [ad.Zero(jax.typeof(value).to_tangent_aval()) for value in values]
    results, tangents = jvp_of_moving(surrogate, operands, tangents)
    return results if replaces else values, tangents


def jvp_of_moving(
    fn: Surrogate, operands: Sequence[Array], tangents: Sequence[Any]
) -> tuple[Sequence[Array], Sequence[Array]]:
    """`jax.jvp` by the operands that have tangents. A `custom_vjp` would refuse plain zeros."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def of_moving(xs: dict[int, Array]) -> Sequence[Array]:
        return fn(*(xs.get(i, x) for i, x in enumerate(operands)))

    return jax.jvp(of_moving, ({i: operands[i] for i in moving},), (moving,))


def _surrogate_batch(
    axis: Any, operands: list[Array], dims: list[int | None], surrogate: Surrogate, **params: Any
) -> tuple[Sequence[Array], list[int | None]]:
    count = params["count"]
    if all(dim is None for dim in dims):
        return _surrogate_p.bind(*operands, surrogate=surrogate, **params), [None] * count
    options, is_direct = vmap_options(axis), surrogate is _unchanged
    first = len(operands) if is_direct else count
    mapped = jax.vmap(_unchanged, tuple(dims[:first]), **options)(*operands[:first])
    surrogate = surrogate if is_direct else jax.vmap(surrogate, tuple(dims[count:]), **options)
    values = _surrogate_p.bind(*mapped, *operands[first:], surrogate=surrogate, **params)
    return values, [0] * count


_surrogate_p = Primitive("surrogate")
_surrogate_p.multiple_results = True
_surrogate_p.def_impl(_values)
_surrogate_p.def_abstract_eval(_values)
mlir.register_lowering(_surrogate_p, lambda _, *operands, **params: _values(*operands, **params))
ad.primitive_jvps[_surrogate_p] = _surrogate_jvp
batching.fancy_primitive_batchers[_surrogate_p] = _surrogate_batch


def mixed_term(x: Array, w: Array) -> Array:
    """Stands for `(x - stop_gradient(x)) @ (w - stop_gradient(w))`, and computes nothing.

    Its value and its first derivatives are zero, but its derivative by both `x` and `w` is not. A
    product whose derivative by `x` reads the codes lacks that term, which a gradient penalty needs.
    The operands are stacks of matrices.
    """
    return _product(x, w, (True, True))


def _product(a: Array, b: Array, vanishing: Vanishing) -> Array:
    """`a @ b`, where a vanishing operand has the value zero but keeps its derivatives."""
    if not any(vanishing):
        return a @ b
    return _VANISHING(a, b, vanishing=vanishing)[0]


def _zeros(a: Array, b: Array, vanishing: Vanishing) -> list[Array]:
    return [jnp.zeros_like(a, shape=(*a.shape[:-1], b.shape[-1]))]


def _vanishing_type(a: ShapedArray, b: ShapedArray, vanishing: Vanishing) -> list[ShapedArray]:
    return [a.update(shape=(*a.shape[:-1], b.shape[-1]), weak_type=False)]


def _vanishing_transpose(
    gs: list[Any], a: Any, b: Any, vanishing: Vanishing, **_: object
) -> list[Any]:
    g = ad.instantiate_zeros(gs[0])
    if ad.is_undefined_primal(a):
        return [_product(g, b.mT, vanishing), None]
    return [None, _product(a.mT, g, vanishing)]


def _vanishing_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], vanishing: Vanishing, **_: object
) -> tuple[list[Array], list[Array]]:
    (a, b), (da, db) = primals, tangents
    terms = [] if isinstance(da, ad.Zero) else [_product(da, b, (False, vanishing[1]))]
    terms += [] if isinstance(db, ad.Zero) else [_product(a, db, (vanishing[0], False))]
    return [_product(a, b, vanishing)], [sum(terms[1:], terms[0])]


_VANISHING = Operation("vanishing_product", _zeros, _vanishing_type)
_VANISHING.map_leading_axes()
ad.primitive_jvps[_VANISHING.primitive] = _vanishing_jvp
ad.primitive_transposes[_VANISHING.primitive] = _vanishing_transpose
