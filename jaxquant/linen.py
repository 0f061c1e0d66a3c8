"""Flax Linen modules over the transform. Ranges live in the collection `quant_ranges`."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax.core import Scope
from jax import Array

from jaxquant._compat import call_with_variables, lift_methods, running_linen_modules
from jaxquant.arrays import Spec, dequantize
from jaxquant.ranges import Observer, Range
from jaxquant.ranges.range import as_range
from jaxquant.recipe import Recipe, as_recipe
from jaxquant.transform.calling import call_plan
from jaxquant.transform.keywords import split_controls
from jaxquant.transform.nesting import converting
from jaxquant.transform.plan import Plan, make_plan
from jaxquant.transform.programs import Programs
from jaxquant.transform.tracking import Controls
from jaxquant.transform.wrappers import (
    WrapperOptions,
    convert_layers,
    fake_quant_step,
    picklable_subclass,
    public_methods,
)
from jaxquant.tree import is_stored

__all__ = ["RANGES", "FakeQuant", "convert", "quantized"]

RANGES = "quant_ranges"
"""The name of the variable collection that holds quantization ranges."""


def quantized(target: Any, recipe: Recipe | str, *, observer: Observer | None = Observer()) -> Any:
    """Wraps a Linen module so that all its methods run in low precision.

    The methods also take the keywords `quantize` and `rounding_key`, as the result of
    `jq.quantized` does.

    Args:
        target: A module, its class, or a `functools.partial` of its class.
        recipe: A `Recipe`, or the name of a preset.
        observer: Updates the ranges in calls where the collection `quant_ranges` is mutable. None
            leaves them as they are.

    Returns:
        The same kind of thing as `target`, with the float module's name, parameters and initial
        values.

    Examples:
        >>> import flax.linen as nn
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> model, x = jq.linen.quantized(nn.Dense(4), "w8"), jnp.ones((2, 8))
        >>> model.apply(model.init(jax.random.key(0), x), x).shape
        (2, 4)
    """
    settings = WrapperOptions(as_recipe(recipe), observer)
    if isinstance(target, functools.partial):
        return functools.partial(_wrap(target.func, settings), *target.args, **target.keywords)
    if not isinstance(target, nn.Module):
        return _wrap(target, settings)
    cls: Any = type(target)
    wrapped = _wrap(cls, settings)
    if target.scope is None:
        fields = (field.name for field in dataclasses.fields(target) if field.init)
        return wrapped(**{name: getattr(target, name) for name in fields})
    # It was made inside a parent, which has already given it a name and a scope.
    twin = copy.copy(target)
    object.__setattr__(twin, "__class__", wrapped)
    return twin


def convert(model: nn.Module, variables: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Quantizes the weights of every wrapped layer of a Linen model, for inference.

    Args:
        model: A module from `quantized`, or one that holds some.
        variables: Its variables.
        *args: The arguments of an example `model.apply`, of which only the shapes matter.
        **kwargs: That call's keywords.

    Returns:
        `variables` with each such weight as a `QArray`, for the same `model.apply`.

    Examples:
        >>> import flax.linen as nn
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> model, x = jq.linen.quantized(nn.Dense(4), jq.Recipe(jq.Spec("int8"))), jnp.ones((2, 8))
        >>> jq.linen.convert(model, model.init(jax.random.key(0), x), x)["params"]["kernel"]
        QArray(int8, shape=(8, 4), dtype=float32)
    """
    return convert_layers(variables, lambda variables: model.apply(variables, *args, **kwargs))


class FakeQuant(nn.Module):
    """A Linen layer that simulates quantizing its input, with a range that it tracks.

    Attributes:
        spec: The number format.
        observer: Updates the range in calls where the collection `quant_ranges` is mutable.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> layer, x = jq.linen.FakeQuant(), jnp.array([-1.0, 3.0])
        >>> y, state = layer.apply({}, x, mutable=["quant_ranges"])
        >>> float(state["quant_ranges"]["range"].upper)
        3.0
    """

    spec: Spec = Spec("int8", symmetric=False)
    observer: Observer = Observer()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Rounds the input to the range's levels, with straight-through gradients.

        Args:
            x: A float array.

        Returns:
            The rounded values, in the shape and dtype of `x`.
        """
        kept = self.variable(RANGES, "range", Range.empty)
        observer = self.observer if self.is_mutable_collection(RANGES) else None
        y, new = fake_quant_step(x, as_range(kept.value), self.spec, observer)
        if observer:
            kept.value = _provisional(new) if self.is_initializing() else new
        return y


@functools.cache
def _wrap(cls: Any, settings: WrapperOptions) -> Any:
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"Expected a Linen module or its class, got {cls!r}.")

    cls = vars(cls).get("_float_class", cls)

    def call_function(self: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    def redirected(method: Any) -> Any:
        """`method=Model.encode` names the float class's function, which would bypass ours."""
        if not callable(method):
            return method
        name, function = getattr(method, "__name__", ""), getattr(method, "__func__", method)
        function = getattr(cls, name) if function is getattr(wrapped, name, None) else function
        return lambda module, *args, **kwargs: module._call_function(function, *args, **kwargs)

    def entry(name: str) -> Callable[..., Any]:
        def enter(self: Any, *args: Any, method: Any = None, **kwargs: Any) -> Any:
            return getattr(cls, name)(self, *args, method=redirected(method), **kwargs)

        return nn.nowrap(functools.wraps(getattr(cls, name))(enter))

    @nn.nowrap
    def param(self: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        # The wrapper runs `setup` too, where Flax would reject a stored weight's shape.
        value = nn.unbox(self.get_variable("params", name))
        return dequantize(value) if is_stored(value) else cls.param(self, name, *args, **kwargs)

    methods = {"_call_function": None} | {
        name: member
        for name, member in public_methods(cls, nn.Module).items()
        if name == "__call__" or not hasattr(member, "nowrap")
    }
    base = picklable_subclass(cls, {"_call_function": call_function})
    shared = {"settings": settings, "programs": Programs()}
    options = {name: {"name": name, "original": fn, **shared} for name, fn in methods.items()}
    wrapped = lift_methods(_lift, base, options)
    wrapped._made_by = _wrap, (cls, settings)
    wrapped.apply, wrapped.init_with_output = entry("apply"), entry("init_with_output")
    wrapped.param, wrapped._float_class = param, cls
    wrapped.__name__, wrapped.__qualname__ = cls.__name__, cls.__qualname__
    return wrapped


def _lift(
    method: Callable[..., Any],
    name: str,
    original: Callable[..., Any] | None,
    settings: WrapperOptions,
    programs: Programs,
) -> Callable[..., Any]:
    """Quantizes a function of scopes, of which the module's own is the last.

    `original` is the method behind it, or None if that is the first argument.
    """

    def lifted(scopes: list[Scope], *args: Any, **kwargs: Any) -> Any:
        own, roots, recipe = scopes[-1], _roots(scopes), _usable_here(settings.recipe)
        is_initializing = own.get_flag("initializing", False)
        is_mutable = own.is_mutable_collection(RANGES)
        observer = settings.observer if is_mutable else None
        observer = observer or (Observer() if is_initializing else None)
        kept = _own_ranges(own)
        ours, kwargs = split_controls(original or args[0], kwargs, ("quantize", "rounding_key"))
        controls = Controls(
            kept, **ours, observer=observer, starts_ranges=bool(observer), may_be_unset=True
        )
        new_ranges: dict[str, Range] = {}

        def as_function(scope_fn: Any, repack: Any, groups: Any, rngs: Any, **flags: bool) -> Any:
            # Rules see the module's own variables; and by path, those of modules passed to it.
            names = ["/".join(root.path) for root in roots]
            variables = groups[0][0] if len(roots) == 1 else dict(zip(names, groups[0]))

            def fn(variables: Any, *args: Any, **kwargs: Any) -> Any:
                by_root = [variables] if len(roots) == 1 else [variables[name] for name in names]
                # The wrapper's ranges are not the module's. A bridge to NNX refuses such strays.
                shown = [_without(kept, v) if r is own else v for r, v in zip(roots, by_root)]
                inner = scope_fn((tuple(shown),), rngs)
                for scope in inner:
                    scope.flags = {**scope.flags, **flags}
                return method(inner, *args, **kwargs), repack(inner)

            return fn, (variables, *args)

        def in_float(*packed: Any) -> Any:
            fn, inputs = as_function(*packed)
            return fn(*inputs, **kwargs)

        def plan_of(*packed: Any, **flags: bool) -> Plan:
            fn, inputs = as_function(*packed, **flags)
            return make_plan(fn, recipe, inputs, kwargs, controls)

        def run(plan: Plan) -> Any:
            if name == "__call__":  # Other methods may use no weight.
                plan.check_sites()
            plan.check_rules()
            if not (kept or observer or converting.value) and plan.range_shapes():
                raise ValueError(_no_ranges_message(own))
            outcome = call_plan(plan, controls, programs, name)
            for site, new in outcome.ranges.items():
                is_guess = is_initializing and site in plan.static.kept
                new_ranges[site] = _provisional(new) if is_guess else new
            return outcome.result

        def start_ranges(scope_fn: Any, repack: Any, groups: Any, rngs: Any) -> Any:
            # Attention that finds a cache would take `init`'s whole sequence for one step.
            uncached = [{k: v for k, v in group.items() if k != "cache"} for group in groups[0]]
            plan = plan_of(scope_fn, repack, [uncached], rngs)
            if plan.changed - set(plan.state):
                # A bridge to NNX makes its weights anew for as long as it is initializing.
                plan = plan_of(scope_fn, repack, [uncached], rngs, initializing=False)
            return run(plan)[0], ()

        call = in_float if is_initializing else lambda *packed: run(plan_of(*packed))
        result = call_with_variables(call, scopes)
        if is_initializing and is_mutable and recipe.keeps_ranges:
            # The weights exist only now. This pass stores nothing but the ranges.
            call_with_variables(start_ranges, scopes)
        for site, new in new_ranges.items():
            own.put_variable(RANGES, site, new)
        return result

    return lifted


def _usable_here(recipe: Recipe) -> Recipe:
    """`WeightNorm` would normalize its layer's ranges and never update them, so it keeps none."""
    if not any(isinstance(module, nn.WeightNorm) for module in running_linen_modules()):
        return recipe
    if recipe.learns_ranges:
        raise ValueError("A layer inside nn.WeightNorm cannot keep the ranges that it would learn.")
    return dataclasses.replace(recipe, static=False, scale_table=None)


def _own_ranges(scope: Scope) -> dict[str, Any]:
    """A module's ranges, not its submodules'. In a restored checkpoint each is a dictionary."""
    found = scope.variables().get(RANGES, {})
    return {name: x for name, x in found.items() if isinstance(x, Range) or "lower" in x}


def _without(ranges: dict[str, Any], variables: Any) -> Any:
    if not ranges:
        return variables
    return {**variables, RANGES: {k: x for k, x in variables[RANGES].items() if k not in ranges}}


def _no_ranges_message(scope: Scope) -> str:
    return (
        f"The quantized module at {scope.path_text!r} has no ranges. A call with "
        f"mutable=[{RANGES!r}] starts them. Inside nn.scan, nn.vmap or nn.RNN, list that "
        "collection in variable_axes, or wrap the module that holds the loop."
    )


def _roots(scopes: list[Scope]) -> list[Scope]:
    """The scopes that lie inside no other, in the order in which Flax packs their variables."""

    def is_inside(scope: Scope) -> bool:
        return scope.parent is not None and (scope.parent in scopes or is_inside(scope.parent))

    return [scope for scope in dict.fromkeys(scopes) if not is_inside(scope)]


def _provisional(kept: Range) -> Range:
    """`init` is often given a dummy input, so the first real batch replaces what it saw."""
    return kept._replace(weight=jnp.zeros_like(kept.weight))
