"""`quantized`, `observe` and `convert`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding

from jaxquant.arrays.devices import split_like
from jaxquant.arrays.storing import check_finite
from jaxquant.ranges import Observer, Range, Ranges
from jaxquant.recipe import Recipe, as_recipe
from jaxquant.transform.plan import Plan, Skeleton, make_plan, refuse_modules
from jaxquant.transform.run import run, store_kept
from jaxquant.transform.sites import Weight
from jaxquant.transform.static import Static
from jaxquant.transform.tracking import Controls, Sightings, weight_range
from jaxquant.tree import flatten, is_array, is_float, is_stored, leaf_shardings, put, store_leaves

CONTROL_KEYWORDS = ("ranges", "quantize", "rounding_key")


class Outcome(NamedTuple):
    """A call's result, the ranges after it, and for each static site what it saw and its plan."""

    result: Any
    ranges: dict[str, Range]
    seen: Sightings
    statics: dict[str, Static]


class Quantized:
    """A function that runs in low precision. See `quantized`."""

    def __init__(self, fn: Callable[..., Any], recipe: Recipe, must_quantize: bool = True) -> None:
        self.fn, self.recipe, self.must_quantize = fn, recipe, must_quantize
        self.__name__ = f"quantized_{getattr(fn, '__name__', type(fn).__name__)}"

        def call(skeleton: Skeleton, arrays: list[Any]) -> tuple[Skeleton, list[Any]]:
            args, kwargs, controls = skeleton.fill(arrays)
            return Skeleton.split(
                run_plan(make_plan(fn, recipe, args, kwargs, must_quantize), controls)
            )

        call.__name__ = self.__name__
        self._call, self._jitted = call, jax.jit(call, static_argnums=0)

    def __call__(
        self,
        params: Any,
        /,
        *args: Any,
        ranges: Ranges | None = None,
        quantize: Any = True,
        rounding_key: Array | None = None,
        **kwargs: Any,
    ) -> Any:
        """Calls the function, with all other arguments passed through.

        Args:
            ranges: For a static recipe or learned ranges, from `calibrate` or `observe`.
            quantize: False runs it in float. It may be traced, as `step >= 1000` is, so that
                turning quantization on does not compile again.
            rounding_key: A random key, new for each step, if the recipe quantizes `gradients`.
        """
        return self.run((params, *args), kwargs, Controls(ranges, quantize, rounding_key)).result

    def run(self, args: tuple, kwargs: dict[str, Any], controls: Controls) -> Outcome:
        skeleton, arrays = Skeleton.split((args, kwargs, controls))
        call = self._jitted if _is_hashable(skeleton) else self._call
        outcome, arrays = call(skeleton, arrays)
        return outcome.fill(arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Quantized, (self.fn, self.recipe, self.must_quantize)

    def __repr__(self) -> str:
        return f"quantized({self.fn!r}, {self.recipe!r})"


def run_plan(plan: Plan, controls: Controls) -> Outcome:
    results, ranges, seen = run(plan, controls)
    if controls.calibrating:  # Dropping the result lets XLA skip all that follows the last site.
        return Outcome(None, ranges, seen, plan.static.kept)
    return Outcome(
        plan.results.fill(results), ranges if controls.observer else {}, {}, plan.static.kept
    )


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


def observe(apply: Quantized, method: str = "moving_average", **options: Any) -> Callable[..., Any]:
    """Makes `apply` also return its `ranges`, updated by this call's activations.

    Each site uses its updated range, and `ranges=None` starts them. `apply` itself never changes
    them, so evaluate with that. The arguments are those of `Observer`.
    """
    check_quantized(apply)
    observer = Observer(method, **options)

    def observed(
        params: Any,
        /,
        *args: Any,
        ranges: Ranges | None = None,
        quantize: Any = True,
        rounding_key: Array | None = None,
        **kwargs: Any,
    ) -> tuple[Any, dict[str, Range]]:
        controls = Controls(ranges, quantize, rounding_key, observer, starts_ranges=not ranges)
        outcome = apply.run((params, *args), kwargs, controls)
        return outcome.result, outcome.ranges

    return observed


def convert(
    apply: Quantized,
    params: Any,
    /,
    *args: Any,
    ranges: Ranges | None = None,
    sharding: Any = None,
    **kwargs: Any,
) -> Any:
    """`params` with each weight stored as a `QArray`, in the layout that `apply` uses it in.

    The other arguments are an example call, of which only the shapes matter. `ranges` is needed
    only for weights that learn theirs. Each weight keeps its sharding, or takes one from
    `sharding`, as in `quantize_tree`.
    """
    plan = plan_call(apply, (params, *args), kwargs)
    skeleton, leaves = Skeleton.split(params)
    each = zip(flatten(params)[1], leaf_shardings(params, sharding))
    targets = [target for leaf, target in each if is_array(leaf)]
    return skeleton.fill(store_weights(leaves, plan.weights, ranges or {}, targets))


def store_weights(
    leaves: list[Any],
    weights: Mapping[int, Weight],
    ranges: Ranges,
    shardings: Sequence[NamedSharding | None] = (),
) -> list[Any]:
    """Stores the leaves at the positions that `weights` gives a format."""
    given = list(leaves)
    formats = {i: (w.path, w.spec, w.layout) for i, w in sorted(weights.items()) if w.spec}
    for i, (path, _, _) in formats.items():
        if not is_stored(leaves[i]) and (kept := weight_range(i, weights, leaves, ranges)):
            w = jnp.asarray(put(leaves[i], shardings[i] if shardings else None))
            check_finite(w, f"The weight {path!r}")
            given[i] = split_like(store_kept(w, kept, weights[i]), w)
    return store_leaves(given, formats, shardings)


def plan_call(apply: Quantized, args: tuple, kwargs: dict[str, Any]) -> Plan:
    check_quantized(apply)
    kwargs = {name: value for name, value in kwargs.items() if name not in CONTROL_KEYWORDS}
    return make_plan(apply.fn, apply.recipe, args, kwargs, apply.must_quantize)


def check_quantized(apply: object) -> None:
    if not isinstance(apply, Quantized):
        raise TypeError(
            f"Expected the function that jq.quantized returns, not jitted, got {apply!r}."
        )


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
