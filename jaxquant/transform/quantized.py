"""`quantized` and `convert`."""

from collections.abc import Callable
from typing import Any

import jax

from jaxquant.recipe import Recipe, as_recipe
from jaxquant.transform.plan import Plan, Skeleton, make_plan, refuse_modules
from jaxquant.transform.run import run
from jaxquant.tree import is_float, store_leaves


class Quantized:
    """A function that runs in low precision. See `quantized`."""

    def __init__(self, fn: Callable[..., Any], recipe: Recipe) -> None:
        self.fn, self.recipe = fn, recipe
        self.__name__ = f"quantized_{getattr(fn, '__name__', type(fn).__name__)}"

        def call(skeleton: Skeleton, arrays: list[Any]) -> tuple[Skeleton, list[Any]]:
            plan = make_plan(fn, recipe, *skeleton.fill(arrays))
            return plan.results, run(plan)

        call.__name__ = self.__name__
        self._call = call
        self._jitted = jax.jit(call, static_argnums=0)

    def __call__(self, params: Any, /, *args: Any, **kwargs: Any) -> Any:
        skeleton, arrays = Skeleton.split(((params, *args), kwargs))
        call = self._jitted if _is_hashable(skeleton) else self._call
        results, arrays = call(skeleton, arrays)
        return results.fill(arrays)

    def __repr__(self) -> str:
        return f"quantized({self.fn!r}, {self.recipe!r})"


def quantized(fn: Callable[..., Any], recipe: Recipe | str) -> Quantized:
    """Makes the matmuls, convolutions and embedding lookups of `fn` run in low precision.

    The first argument of `fn` holds the weights. Float weights are rounded in each call, with
    straight-through gradients, for training. Stored ones, from `convert`, run on integer kernels.
    Arguments that are not arrays are static, so each new value of one compiles `fn` again.

    >>> apply = quantized(lambda w, x: x @ w, "w8a8")
    >>> w, x = jax.numpy.eye(64), jax.numpy.ones((2, 64))
    >>> apply(convert(apply, w, x), x).shape
    (2, 64)
    """
    refuse_modules((fn, getattr(fn, "__self__", None)))
    if not callable(fn):
        raise TypeError(f"Expected a function of the weights and the inputs, got {fn!r}.")
    if not isinstance(fn, jax.tree_util.Partial) and any(map(is_float, jax.tree.leaves(fn))):
        raise TypeError(
            f"This {type(fn).__name__} holds its own weights, but they must be the first argument: "
            "use jq.quantized(lambda model, x: model(x), recipe)."
        )
    return Quantized(fn, as_recipe(recipe))


def convert(apply: Quantized, params: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`params` with each weight stored as a `QArray`, in the layout that `apply` uses it in.

    The other arguments are an example call, of which only the shapes matter.
    """
    plan = plan_call(apply, (params, *args), kwargs)
    skeleton, leaves = Skeleton.split(params)
    formats = {i: (w.spec, w.layout) for i, w in sorted(plan.weights.items()) if w.spec}
    return skeleton.fill(store_leaves(plan.paths, leaves, formats))


def plan_call(apply: Quantized, args: tuple, kwargs: dict[str, Any]) -> Plan:
    if not isinstance(apply, Quantized):
        raise TypeError(
            f"Expected the function that jq.quantized returns, not jitted, got {apply!r}."
        )
    return make_plan(apply.fn, apply.recipe, args, kwargs)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
