"""Flax NNX modules over the transform. Ranges live in `QuantRanges` variables."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from flax import nnx
from jax import Array

from jaxquant import tuning
from jaxquant.arrays import Spec
from jaxquant.ranges import Observer
from jaxquant.recipe import Recipe, as_recipe
from jaxquant.transform import Quantized, Report
from jaxquant.transform.layers import (
    Settings,
    controls_of,
    convert_layers,
    fake_quant_step,
    recording,
)
from jaxquant.transform.quantized import plan_call

__all__ = ["FakeQuant", "QuantRanges", "calibrate", "convert", "quantized", "report"]

# While converting, each variable carries its path in the whole model under this name.
PATH_TAG = "jaxquant_path"


class QuantRanges(nnx.Variable):
    """Holds a wrapper's ranges by site name, or a `FakeQuant`'s one range."""


def quantized(model: Any, recipe: Recipe | str, *, observer: Observer | None = Observer()) -> Any:
    """A copy of `model` whose methods all run in low precision, with the same parameters.

    If the recipe keeps ranges, they are in `quant_ranges`. `observer` updates them until `eval()`.
    The methods also take the keywords `quantize` and `rounding_key`, as `jq.quantized`'s do.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"Expected an NNX module, got {model!r}.")
    settings = Settings(_sparing_overwritten(model, as_recipe(recipe)), observer)
    twin: Any = nnx.clone(model)
    _set_class(twin, _wrap(getattr(model, "_float_class", type(model)), settings))
    if settings.recipe.keeps_ranges and not hasattr(twin, "quant_ranges"):
        twin.quant_ranges = QuantRanges({})
        # `train()` and `eval()` set this attribute wherever they find it.
        twin.use_running_average = getattr(twin, "use_running_average", False)
    return twin


def convert(model: Any, /, *args: Any, method: str = "__call__", **kwargs: Any) -> Any:
    """A copy of `model` with the weights of every wrapped layer stored.

    The other arguments are an example call, of which only the shapes matter.
    """
    graph, state = nnx.split(model)

    def call() -> list[Any]:
        twin, (own_args, own_kwargs) = nnx.merge(graph, state, copy=True), nnx.clone((args, kwargs))
        for path, variable in nnx.to_flat_state(nnx.state(twin)):
            if isinstance(variable, nnx.Variable):
                variable.set_metadata(PATH_TAG, _join(path))
        return [getattr(twin, method)(*own_args, **own_kwargs)]

    variables = {_join(path): variable for path, variable in nnx.to_flat_state(state)}
    stored = convert_layers(state, call, lambda owner: variables[owner].get_value())
    return nnx.merge(graph, stored, copy=True)


def calibrate(model: Any, batches: Iterable[Any], /, **options: Any) -> None:
    """Sets a wrapper's ranges by `jq.calibrate`, whose arguments these are. Call `eval()` first."""
    apply, (weights, rest) = _function(model, "__call__"), _split(model, (), {})[1]

    def calls() -> Iterable[tuple]:
        for batch in batches:
            yield rest, *(batch if isinstance(batch, tuple) else (batch,))

    ranges = tuning.calibrate(apply, weights, calls(), **options)
    model.quant_ranges.set_value(ranges)


def report(model: Any, /, *args: Any, method: str = "__call__", **kwargs: Any) -> Report:
    """`jq.report` for a wrapper."""
    _, (weights, rest) = _split(model, args, kwargs)
    return tuning.report(_function(model, method), weights, rest, ranges=_ranges(model))


class FakeQuant(nnx.Module):
    """Rounds its input to one kept range, which `observer` updates until `eval()`."""

    def __init__(
        self, spec: Spec = Spec("int8", symmetric=False), observer: Observer = Observer()
    ) -> None:
        self.spec, self.observer, self.use_running_average = spec, observer, False
        self.quant_ranges = QuantRanges(observer.empty_range())

    def __call__(self, x: Array) -> Array:
        observer = None if self.use_running_average else self.observer
        y, new = fake_quant_step(x, self.quant_ranges.get_value(), self.spec, observer)
        if observer:
            self.quant_ranges.set_value(new)
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        if use_running_average is not None:
            self.use_running_average = use_running_average


def _sparing_overwritten(model: Any, recipe: Recipe) -> Recipe:
    """Spectral norm writes its layer's weights back, which must not be their rounded values."""
    norms = (path for path, node in nnx.iter_modules(model) if isinstance(node, nnx.SpectralNorm))
    rules = [(_join((*path, "layer_instance", "**")), None) for path in norms]
    return dataclasses.replace(recipe, rules=[*rules, *recipe.rules])


@functools.cache
def _wrap(cls: Any, settings: Settings) -> Any:
    members = {
        name: _wrap_method(name, member)
        for name, member in inspect.getmembers(cls, inspect.isfunction)
        if name == "__call__"
        or not (name.startswith("_") or name == "set_view" or hasattr(nnx.Module, name))
        if not isinstance(inspect.getattr_static(cls, name), staticmethod)
    }
    if settings.recipe.keeps_ranges:
        members["set_view"] = _set_view_too if hasattr(cls, "set_view") else FakeQuant.set_view
    return type(cls)(cls.__name__, (cls,), {**members, "_float_class": cls, "_settings": settings})


def _set_view_too(self: Any, **modes: Any) -> None:
    """For a class with modes of its own, of which `nnx.view` passes only those that it names."""
    inherited = self._float_class.set_view
    own = inspect.getfullargspec(inherited)
    inherited(
        self, **{k: v for k, v in modes.items() if own.varkw or k in own.args + own.kwonlyargs}
    )
    FakeQuant.set_view(self, modes.get("use_running_average"))


def _wrap_method(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(
        self: Any, *args: Any, quantize: Any = True, rounding_key: Any = None, **kwargs: Any
    ) -> Any:
        apply, (nodes, inputs) = _function(self, name), _split(self, args, kwargs)
        kept = getattr(self, "quant_ranges", None)
        observer = (
            self._settings.observer if kept is not None and not self.use_running_average else None
        )
        controls = controls_of(_ranges(self), quantize, rounding_key, observer)
        outcome = apply.run(inputs, {}, controls)
        if recording.value:
            tags = {
                _join(path): v.get_metadata().get(PATH_TAG) for path, v in _variables(inputs[0])
            }
            owner = None if kept is None else kept.get_metadata().get(PATH_TAG)
            recording.value.add(plan_call(apply, inputs, {}), lambda path: tags.get(path), owner)
        result, changes = outcome.result
        for path, variable in changes:
            _publish(nodes, path, variable)
        if observer and kept is not None:
            kept.set_value(outcome.ranges)
        return result

    return method


def _split(model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, Any]]:
    """A call as one graph, and as pure arguments: the model's variables, and all else."""
    nodes = (model, args, kwargs)
    # Ranges go with the rest, so that nothing takes them for weights.
    graph, state = nnx.split(nodes)
    ranges, state = nnx.split_state(state, QuantRanges, ...)
    return nodes, (state.pop(0, nnx.State({})), (graph, state, ranges))


def _ranges(model: Any) -> Any:
    return model.quant_ranges.get_value() if hasattr(model, "quant_ranges") else None


def _function(model: Any, name: str) -> Quantized:
    return _class_function(model.__class__, name)


@functools.cache
def _class_function(cls: Any, name: str) -> Quantized:
    """The quantized pure function of a wrapper's method. It also returns the changed variables."""
    if not hasattr(cls, "_settings"):
        raise TypeError(f"Expected a module from jq.nnx.quantized, got a {cls.__name__}.")

    def call(weights: Any, rest: Any, *more: Any, **more_kwargs: Any) -> tuple[Any, Any]:
        graph, others, ranges = rest
        state = nnx.State({0: weights, **others})
        nodes = model, args, kwargs = nnx.merge(graph, state, ranges, copy=True)
        before = {path: jax.tree.leaves(v) for path, v in _variables(nnx.state(nodes))}
        _set_class(model, cls._float_class)
        result = getattr(model, name)(*args, *more, **kwargs, **more_kwargs)
        changes = [
            (path, variable)
            for path, variable in _variables(nnx.state(nodes))
            if list(map(id, jax.tree.leaves(variable))) != list(map(id, before.get(path, ())))
        ]
        return result, changes

    call.__name__ = f"{cls.__name__}_{name}"
    return Quantized(call, cls._settings.recipe, must_quantize=name == "__call__")


def _publish(nodes: Any, path: tuple[Any, ...], variable: Any) -> None:
    """Updates the variable at a path, or adds it if the call made it."""

    def child(node: Any, key: Any) -> Any:
        return (
            node[key]
            if isinstance(node, Mapping) or isinstance(key, int)
            else getattr(node, key, None)
        )

    owner = functools.reduce(child, path[:-1], nodes)
    if isinstance(old := child(owner, path[-1]), nnx.Variable):
        old.set_raw_value(variable.get_raw_value())
    else:
        setattr(owner, path[-1], nnx.data(variable))


def _variables(state: Any) -> list[tuple[Any, Any]]:
    return [(path, v) for path, v in nnx.to_flat_state(state) if isinstance(v, nnx.Variable)]


def _join(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def _set_class(module: Any, cls: Any) -> None:
    object.__setattr__(module, "__class__", cls)
