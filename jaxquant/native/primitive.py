"""Makes a function of pytrees one JAX primitive, so that a platform can run it in its own way."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from jaxquant._compat import standard_promotion, varying_axes

_DEFINITIONS: dict[Primitive, Callable[..., Sequence[Array]]] = {}


class Operation:
    """A primitive that means `definition`, a function in plain JAX that returns a list of arrays.

    The definition takes pytrees by position, and hashable settings by keyword. It is what runs,
    and what JAX transforms, unless `kernels.registry` or a rule of the primitive says otherwise.

    Args:
        name: The primitive's.
        definition: What it computes.
        result_types: A quicker way to the results' types than tracing the definition.
    """

    def __init__(
        self,
        name: str,
        definition: Callable[..., Sequence[Array]],
        result_types: Callable[..., Sequence[Any]] | None = None,
    ) -> None:
        self.definition = definition
        self.primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        plain = _DEFINITIONS[primitive] = on_leaves(definition)

        @functools.cache
        def jitted(**params: Any) -> Callable[..., list[Array]]:
            return jax.jit(partial(primitive.bind, **params))

        def run_eagerly(*leaves: Array, **params: Any) -> list[Array]:
            with jax.disable_jit(False):
                return jitted(**params)(*leaves)

        def traced_types(*types: Any, **params: Any) -> Sequence[Any]:
            return jax.make_jaxpr(partial(plain, **params))(*types).out_avals

        def jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
            tangents = tuple(map(ad.instantiate_zeros, tangents))
            _, tangents = jax.jvp(partial(plain, **params), tuple(primals), tangents)
            return primitive.bind(*primals, **params), tangents

        def batch(leaves: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
            results = jax.vmap(partial(plain, **params), tuple(axes))(*leaves)
            return results, [0] * len(results)

        primitive.def_impl(run_eagerly)
        primitive.def_abstract_eval(on_leaves(result_types) if result_types else traced_types)
        ad.primitive_jvps[primitive] = jvp
        batching.primitive_batchers[primitive] = batch
        mlir.register_lowering(primitive, mlir.lower_fun(plain))

    def __call__(self, *operands: Any, **settings: Any) -> list[Array]:
        leaves, tree = jax.tree.flatten(operands)
        return self.primitive.bind(*vary_together(*leaves), tree=tree, **settings)

    def map_leading_axes(self) -> None:
        """Has `vmap` keep the primitive, which must take operands with any leading axes."""

        def batch(leaves: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
            results = self.primitive.bind(*batched_in_front(leaves, axes), **params)
            return results, [0] * len(results)

        batching.primitive_batchers[self.primitive] = batch


def on_leaves[T](fn: Callable[..., T]) -> Callable[..., T]:
    """A function of an operation's operands and settings, as one of its equation's."""

    @standard_promotion()
    def flat(*leaves: Any, tree: PyTreeDef, **settings: Any) -> T:
        return fn(*jax.tree.unflatten(tree, leaves), **settings)

    return flat


def in_plain_jax(eqn: JaxprEqn) -> Callable[..., Sequence[Array]]:
    """What an operation's equation means, as a function of its inputs."""
    return partial(_DEFINITIONS[eqn.primitive], **eqn.params)


def batched_in_front(operands: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """For a batching rule: each operand with the mapped axis first, repeated if it had none."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    return [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes)]


def vary_together(*arrays: Array) -> list[Array]:
    """Types the arrays as varying over the same mesh axes, as a primitive's operands must."""
    axes = frozenset().union(*map(varying_axes, arrays))
    if not axes:
        return list(arrays)
    return [lax.pcast(x, tuple(sorted(axes - varying_axes(x))), to="varying") for x in arrays]
