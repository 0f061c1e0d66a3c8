"""Flax Linen modules over the transform. Ranges live in the collection `quant_ranges`."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax.core import Scope, lift
from flax.linen.transforms import lift_transform
from jax import Array

from jaxquant.arrays import Spec, dequantize
from jaxquant.ranges import Observer, Range
from jaxquant.recipe import Recipe, as_recipe
from jaxquant.transform.layers import (
    Settings,
    controls_of,
    convert_layers,
    fake_quant_step,
    recording,
)
from jaxquant.transform.plan import make_plan
from jaxquant.transform.quantized import run_plan
from jaxquant.tree import is_stored

__all__ = ["RANGES", "FakeQuant", "convert", "quantized"]

RANGES = "quant_ranges"


def quantized(target: Any, recipe: Recipe | str, *, observer: Observer | None = Observer()) -> Any:
    """A module class or instance whose methods all run in low precision.

    It has the float module's name, parameters and initial values. `observer` updates its ranges
    in calls where their collection is mutable. Its methods also take the keywords `quantize` and
    `rounding_key`, as the result of `jq.quantized` does.
    """
    settings = Settings(as_recipe(recipe), observer)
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
    """`variables` with the weights of every wrapped layer stored, for the same `model.apply`.

    The other arguments are those of an example `model.apply`, of which only the shapes matter.
    """

    def ranges_of(path: tuple[str, ...]) -> Any:
        return functools.reduce(lambda tree, name: tree.get(name, {}), (RANGES, *path), variables)

    return convert_layers(variables, lambda: [model.apply(variables, *args, **kwargs)], ranges_of)


class FakeQuant(nn.Module):
    """Rounds its input to one kept range, which is updated where `quant_ranges` is mutable."""

    spec: Spec = Spec("int8", symmetric=False)
    observer: Observer = Observer()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kept = self.variable(RANGES, "range", Range.empty)
        observer = self.observer if self.is_mutable_collection(RANGES) else None
        y, new = fake_quant_step(x, kept.value, self.spec, observer)
        if observer:
            kept.value = _provisional(new) if self.is_initializing() else new
        return y


@functools.cache
def _wrap(cls: Any, settings: Settings) -> Any:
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

    methods = [
        name
        for name, member in inspect.getmembers(cls, inspect.isfunction)
        if name == "__call__"
        or not (name.startswith("_") or hasattr(nn.Module, name) or hasattr(member, "nowrap"))
        if not isinstance(inspect.getattr_static(cls, name), staticmethod)
    ]
    base = type(cls.__name__, (cls,), {"_call_function": call_function})
    options = {
        name: {"settings": settings, "must_quantize": name == "__call__"} for name in methods
    }
    options["_call_function"] = {"settings": settings, "must_quantize": False}
    wrapped = lift_transform(_lift, base, methods=options)
    wrapped.apply, wrapped.init_with_output = entry("apply"), entry("init_with_output")
    wrapped.param, wrapped._float_class = param, cls
    wrapped.__name__, wrapped.__qualname__ = cls.__name__, cls.__qualname__
    return wrapped


def _lift(
    method: Callable[..., Any], settings: Settings, must_quantize: bool
) -> Callable[..., Any]:
    """Quantizes a function of scopes, of which the module's own is the last."""

    def lifted(
        scopes: list[Scope],
        *args: Any,
        quantize: Any = True,
        rounding_key: Any = None,
        **kwargs: Any,
    ) -> Any:
        own, roots = scopes[-1], _roots(scopes)
        is_initializing, is_mutable = (
            own.get_flag("initializing", False),
            own.is_mutable_collection(RANGES),
        )
        observer = settings.observer if is_mutable else None
        observer = observer or (Observer() if is_initializing else None)
        kept = _own_ranges(own)
        controls = controls_of(kept, quantize, rounding_key, observer)
        new_ranges: dict[str, Range] = {}

        def call(scope_fn: Any, repack: Any, groups: Any, rngs: Any, in_float: bool) -> Any:
            # Rules see the module's own variables; and by path, those of modules passed to it.
            names = ["/".join(root.path) for root in roots]
            variables = groups[0][0] if len(roots) == 1 else dict(zip(names, groups[0]))

            def fn(variables: Any, *args: Any, **kwargs: Any) -> Any:
                by_root = [variables] if len(roots) == 1 else [variables[name] for name in names]
                inner = scope_fn((tuple(by_root),), rngs)
                return method(inner, *args, **kwargs), repack(inner)

            if in_float:
                return fn(variables, *args, **kwargs)
            plan = make_plan(fn, settings.recipe, (variables, *args), kwargs, must_quantize)
            if recording.value:
                recording.value.add(plan, functools.partial(_full_path, roots), own.path)
            if not (kept or controls.starts_ranges) and plan.range_shapes():
                raise ValueError(_no_ranges_message(own))
            outcome = run_plan(plan, controls)
            for name, new in outcome.ranges.items():
                is_guess = is_initializing and name in outcome.statics
                new_ranges[name] = _provisional(new) if is_guess else new
            return outcome.result

        def start_ranges(scope_fn: Any, repack: Any, groups: Any, rngs: Any) -> Any:
            # Attention that finds a cache would take `init`'s whole sequence for one step.
            uncached = [{k: v for k, v in group.items() if k != "cache"} for group in groups[0]]
            return call(scope_fn, repack, [uncached], rngs, False)[0], ()

        everything = (True,), (True,), (True,)
        result = lift.pack(call, *everything)(scopes, bool(is_initializing))
        if is_initializing and is_mutable and settings.recipe.keeps_ranges:
            # The weights exist only now. This pass stores nothing but the ranges.
            lift.pack(start_ranges, *everything)(scopes)
        for name, new in new_ranges.items():
            own.put_variable(RANGES, name, new)
        return result

    return lifted


def _own_ranges(scope: Scope) -> dict[str, Any]:
    """Without those of the modules inside. A restored checkpoint has dictionaries for ranges."""
    found = scope.variables().get(RANGES, {})
    return {name: x for name, x in found.items() if isinstance(x, Range) or "lower" in x}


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


def _full_path(roots: list[Scope], path: str) -> str:
    """A variable's path in the whole model, from the one that a rule sees."""
    root = roots[0]
    if len(roots) > 1:
        root = next(root for root in roots if path.startswith("/".join(root.path) + "/"))
        path = path.removeprefix("/".join(root.path) + "/")
    collection, _, rest = path.partition("/")
    return "/".join([collection, *root.path, rest])


def _provisional(kept: Range) -> Range:
    """`init` is often given a dummy input, so the first real batch replaces what it saw."""
    return kept._replace(weight=jnp.zeros_like(kept.weight))
