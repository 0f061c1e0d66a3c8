"""The public calls that make, observe and convert a quantized function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxquant._compat import standard_promotion
from jaxquant.arrays.devices import split_like
from jaxquant.arrays.storing import check_finite
from jaxquant.ranges import Observer, Range, Ranges
from jaxquant.recipe import Recipe, as_recipe
from jaxquant.transform.calling import Outcome, call_plan
from jaxquant.transform.keywords import refusing_shared_keywords, split_controls
from jaxquant.transform.nesting import converting
from jaxquant.transform.plan import Plan, make_plan, refuse_modules
from jaxquant.transform.programs import Programs
from jaxquant.transform.run import store_kept
from jaxquant.transform.sites import Weight
from jaxquant.transform.skeleton import Skeleton
from jaxquant.transform.tracking import Controls, weight_range
from jaxquant.tree import flatten, is_array, is_float, is_stored, leaf_shardings, put, store_leaves

UNCLAIMABLE = (
    "the quantized layers get only weights that something else changes, computes with or uses too, "
    "as weight norm and spectral norm do"
)

# Other libraries' models, by package and base class, and how to get a function from each.
FOREIGN_MODELS = {
    ("keras", "Layer"): "fn, weights = jq.keras.split(model)",
    ("torch", "Module"): "weights, fn = torchax.extract_jax(model)",
    ("transformers", "FlaxPreTrainedModel"): "fn = lambda params, x: model(x, params=params)",
}


class Quantized:
    """A function that runs in low precision, as `quantized` returns it.

    Attributes:
        fn: The float function.
        recipe: How it is quantized.

    Examples:
        >>> import jaxquant as jq
        >>> apply = jq.quantized(lambda w, x: x @ w, jq.Recipe(jq.Spec("int8")))
        >>> print(apply.recipe.weights)
        int8
    """

    def __init__(self, fn: Callable[..., Any], recipe: Recipe) -> None:
        self.fn, self.recipe, self._programs = fn, recipe, Programs()
        self.__name__ = f"quantized_{getattr(fn, '__name__', type(fn).__name__)}"

    def __call__(self, params: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function in low precision.

        Args:
            params: The weights, float or from `convert`.
            *args: The function's other arguments.
            **kwargs: Its keywords, and those below. It gets one of those too if it has a parameter
                of that name.

        Keyword Args:
            ranges (Ranges): For a static recipe or learned ranges, from `calibrate` or `observe`.
            quantize (bool): False runs it in float. It may be traced, as `step >= 1000` is, so that
                turning quantization on does not compile again.
            rounding_key (Array): A random key, new for each step, if the recipe quantizes
                `gradients`.

        Returns:
            What the function returns.

        Examples:
            >>> import jax.numpy as jnp
            >>> import jaxquant as jq
            >>> apply = jq.quantized(lambda w, x: x @ w, jq.Recipe(jq.Spec("int4")))
            >>> w, x = jnp.array([[7.0], [0.25]]), jnp.ones(2)
            >>> apply(w, x).item(), apply(w, x, quantize=False).item()
            (7.0, 7.25)
        """
        return self.run((params, *args), *self.split_keywords(kwargs)).result

    def split_keywords(self, kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], Controls]:
        """Separates the function's own keywords from those that control quantization.

        Args:
            kwargs: All the keywords of a call.

        Returns:
            The function's keywords, and the controls.
        """
        ours, others = split_controls(self.fn, kwargs)
        if "ranges" in others and self.recipe.keeps_ranges:
            raise TypeError(
                "'ranges' is a keyword of both the function and its recipe. Give the function's by "
                "position under another name, or bind it with functools.partial."
            )
        return others, Controls(**ours)

    def plan(self, args: tuple, kwargs: dict[str, Any], controls: Controls) -> Plan:
        """Traces a call, and decides what to quantize in it.

        Args:
            args: The positional arguments, with the weights first.
            kwargs: The function's own keywords.
            controls: From `split_keywords`.

        Returns:
            The traced program, with a format for each weight and product.
        """
        plan = make_plan(self.fn, self.recipe, args, kwargs, controls)
        plan.check_sites()
        plan.check_rules()
        return plan

    def run(self, args: tuple, kwargs: dict[str, Any], controls: Controls) -> Outcome:
        """Plans a call and runs it.

        Args:
            args: The positional arguments, with the weights first.
            kwargs: The function's own keywords.
            controls: From `split_keywords`.

        Returns:
            The function's result, and any ranges that the call updated.
        """
        plan = self.plan(args, kwargs, controls)
        return call_plan(plan, controls, self._programs, self.__name__)

    def __repr__(self) -> str:
        return f"quantized({self.fn!r}, {self.recipe!r})"


def quantized(fn: Callable[..., Any], recipe: Recipe | str) -> Quantized:
    """Makes the matmuls, convolutions and embedding lookups of a function run in low precision.

    Float weights are rounded in each call, with straight-through gradients, for training. Stored
    ones, from `convert`, run on integer kernels. Outside `jit`, `fn` is traced in every call, and
    compiled again only if it computes something else.

    Args:
        fn: A function whose first argument holds the weights.
        recipe: A `Recipe`, or the name of a preset.

    Returns:
        A function of the same arguments. `Quantized.__call__` lists the keywords that it adds.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> apply = jq.quantized(lambda w, x: x @ w, "w8a8")
        >>> w, x = jnp.eye(64), jnp.ones((2, 64))
        >>> apply(jq.convert(apply, w, x), x).shape
        (2, 64)
    """
    refuse_modules((fn, getattr(fn, "__self__", None)))
    if not callable(fn):
        raise TypeError(f"Expected a function of the weights and the inputs, got {fn!r}.")
    if remedy := _remedy_for_model(fn):
        raise TypeError(
            f"This {type(fn).__name__} holds its own weights, but they must be the first argument: "
            f"use {remedy}."
        )
    return Quantized(fn, as_recipe(recipe))


def _remedy_for_model(fn: object) -> str | None:
    """What to write instead, if `fn` is a model whose inputs would be taken for its weights."""
    for cls in type(fn).__mro__:
        if line := FOREIGN_MODELS.get((cls.__module__.partition(".")[0], cls.__name__)):
            return f"`{line}`, and then jq.quantized(fn, recipe)"
    if not isinstance(fn, jax.tree_util.Partial) and any(map(is_float, jax.tree.leaves(fn))):
        return "jq.quantized(lambda model, x: model(x), recipe)"
    return None


def observe(apply: Quantized, method: str = "moving_average", **options: Any) -> Callable[..., Any]:
    """Makes a quantized function track its activation ranges, for quantization-aware training.

    Each layer uses its updated range. `apply` itself never changes them, so evaluate with that.

    Args:
        apply: A function from `quantized`.
        method: How a batch moves a range, as in `Observer`.
        **options: The other attributes of `Observer`: `decay`, `window` and `axis_name`.

    Returns:
        A function that is called like `apply`, and returns its result and the updated ranges.
        `ranges=None` starts them.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> step = jq.observe(jq.quantized(lambda w, x: x @ w, "w8a8-static"))
        >>> y, ranges = step(jnp.eye(8), jnp.full((2, 8), 3.0), ranges=None)
        >>> [float(kept.upper) for kept in ranges.values()]
        [3.0]
    """
    check_quantized(apply)
    observer = Observer(method, **options)

    def observed(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Range]]:
        kwargs, controls = apply.split_keywords(kwargs)
        controls = controls._replace(observer=observer, starts_ranges=not controls.ranges)
        outcome = apply.run((params, *args), kwargs, controls)
        return outcome.result, outcome.ranges

    return observed


@refusing_shared_keywords
def convert(
    apply: Quantized,
    params: Any,
    /,
    *args: Any,
    ranges: Ranges | None = None,
    sharding: Any = None,
    **kwargs: Any,
) -> Any:
    """Quantizes a model's weights for inference, each in the layout that the model uses it in.

    Args:
        apply: A function from `quantized`.
        params: Its weights.
        *args: The other arguments of an example call, of which only the shapes matter.
        ranges: Needed only for weights that learn theirs.
        sharding: As in `quantize_tree`. By default, each weight keeps its own.
        **kwargs: The example call's keywords.

    Returns:
        `params` with each quantized weight as a `QArray`, for the same `apply`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> apply = jq.quantized(lambda p, x: x @ p["w"], jq.Recipe(jq.Spec("int8")))
        >>> jq.convert(apply, {"w": jnp.ones((64, 32))}, jnp.ones((2, 64)))
        {'w': QArray(int8, shape=(64, 32), dtype=float32)}
    """
    with converting(True):
        plan = plan_call(apply, (params, *args), kwargs)
    check_stores(plan)
    return store_plan(plan, params, ranges, sharding)


def check_stores(plan: Plan) -> None:
    """Raises if converting would give the float model back."""
    weights = (plan.claimed | plan.weights).values()
    if not any(w.spec for w in weights) and not any(map(is_stored, plan.arrays)):
        is_unclaimable = plan.walk.claims and not plan.claimed
        cause = UNCLAIMABLE if is_unclaimable else "the recipe leaves every weight float"
        raise ValueError(f"There is nothing to store: {cause}.")


def store_plan(plan: Plan, params: Any, ranges: Ranges | None, sharding: Any = None) -> Any:
    """`params` with the weights stored that the call, or a quantized call inside it, uses."""
    skeleton, leaves = Skeleton.split(params)
    each = zip(flatten(params)[1], leaf_shardings(params, sharding))
    targets = [target for leaf, target in each if is_array(leaf)]
    return skeleton.fill(store_weights(leaves, plan.claimed | plan.weights, ranges or {}, targets))


@standard_promotion()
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
    return apply.plan(args, *apply.split_keywords(kwargs))


def check_quantized(apply: object) -> None:
    if not isinstance(apply, Quantized):
        raise TypeError(
            f"Expected the function that jq.quantized returns, not jitted, got {apply!r}."
        )
