"""Gives a module and its submodules classes whose methods run through the transform."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flax import nnx
from jax import Array

from jaxquant import tuning
from jaxquant._compat import is_nnx_pytree
from jaxquant.arrays import Spec
from jaxquant.nnx.calls import PureCall, set_class
from jaxquant.nnx.variables import NoRanges, QuantRanges
from jaxquant.ranges import Observer, Range, Ranges
from jaxquant.ranges.range import as_range
from jaxquant.recipe import Recipe, as_recipe
from jaxquant.transform import Quantized, Report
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
from jaxquant.tree import flatten, is_float
from jaxquant.tuning.batches import Batch, calls

# The path of a wrapper's submodule, which runs in low precision when it is called directly too.
Path = tuple[Any, ...]


def quantized(model: Any, recipe: Recipe | str, *, observer: Observer | None = Observer()) -> Any:
    """Wraps an NNX module so that all its methods, and its submodules', run in low precision.

    A submodule that is a wrapper already keeps its own recipe. The methods also take the keywords
    `quantize` and `rounding_key`, as the result of `jq.quantized` does.

    Args:
        model: The float module, which is not changed.
        recipe: A `Recipe`, or the name of a preset.
        observer: Updates the ranges in each call until `eval()`. None leaves them as they are.

    Returns:
        A copy with the same parameters. If the recipe keeps ranges, they are in its `quant_ranges`,
        which the first call or `calibrate` fills.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxquant as jq
        >>> model = jq.nnx.quantized(nnx.Linear(8, 4, rngs=nnx.Rngs(0)), "w8")
        >>> model(jnp.ones((2, 8))).shape
        (2, 4)
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"Expected an NNX module, got {model!r}.")
    settings = WrapperOptions(as_recipe(recipe), observer)
    twin: Any = nnx.clone(model)
    for path, part in _parts(twin):
        # Rules match by path. Without rules, submodules of one type can share a class.
        set_class(part, _wrap(_float_class(part), settings, path if settings.recipe.rules else ()))
    set_class(twin, _wrap(_float_class(twin), settings, None))
    if settings.recipe.keeps_ranges and not hasattr(twin, "quant_ranges"):
        twin.quant_ranges = QuantRanges(NoRanges())
        # `train()` and `eval()` set this attribute wherever they find it.
        twin.use_running_average = getattr(twin, "use_running_average", False)
        twin._added = (*sorted(vars(twin).keys() - vars(model).keys()), "_added")
    return twin


def convert(model: Any, /, *args: Any, method: str = "__call__", **kwargs: Any) -> Any:
    """Quantizes the weights of every wrapped layer of an NNX model, for inference.

    Args:
        model: A module from `quantized`, or one that holds some.
        *args: The arguments of an example call, of which only the shapes matter.
        method: The name of the method to call.
        **kwargs: That call's keywords.

    Returns:
        A copy of `model` with each such weight as a `QArray`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxquant as jq
        >>> model = jq.nnx.quantized(nnx.Linear(8, 4, rngs=nnx.Rngs(0)), jq.Recipe(jq.Spec("int8")))
        >>> jq.nnx.convert(model, jnp.ones((2, 8))).kernel.get_value()
        QArray(int8, shape=(8, 4), dtype=float32)
    """
    graph, state = nnx.split(model)

    def call(state: Any) -> Any:
        own_args, own_kwargs = nnx.clone((args, kwargs))
        return getattr(nnx.merge(graph, state, copy=True), method)(*own_args, **own_kwargs)

    return nnx.merge(graph, convert_layers(state, call), copy=True)


def calibrate(model: Any, batches: Iterable[Any], /, **options: Any) -> None:
    """Sets the static ranges of an NNX model from sample data, in place.

    Args:
        model: A module from `quantized`. Call its `eval()` first.
        batches: Each is the model's argument, a tuple of its arguments, or a `jq.Batch`.
        **options: The keywords of `jq.calibrate`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxquant as jq
        >>> model = jq.nnx.quantized(nnx.Linear(8, 4, rngs=nnx.Rngs(0)), "w8a8-static")
        >>> model.eval()
        >>> jq.nnx.calibrate(model, [jnp.ones((2, 8))])
        >>> len(model.quant_ranges.get_value())
        1
    """
    with _pure_call(model, "__call__", (), {}) as call:
        # The module's other state is one more argument of the pure function.
        each = calls(call.others, batches, {}, "Calibration")
        with_state = (Batch(one.args, one.kwargs, one.mask) for one in each)
        apply = Quantized(call.function, model._settings.recipe)
        ranges = tuning.calibrate(apply, call.weights, with_state, **options)
    model.quant_ranges.set_value(ranges)


def report(model: Any, /, *args: Any, method: str = "__call__", **kwargs: Any) -> Report:
    """Reports the format, size and use of each weight of an NNX model, as `jq.report` does.

    Args:
        model: A module from `quantized`.
        *args: The arguments of an example call, of which only the shapes matter.
        method: The name of the method to call.
        **kwargs: That call's keywords.

    Returns:
        A `Report`, which prints as tables.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxquant as jq
        >>> model = jq.nnx.quantized(nnx.Linear(8, 4, rngs=nnx.Rngs(0)), "w8")
        >>> [row.path for row in jq.nnx.report(model, jnp.ones((2, 8))).rows if row.weights]
        ['kernel']
    """
    with _pure_call(model, method, args, kwargs) as call:
        apply = Quantized(call.function, model._settings.recipe)
        return tuning.report(apply, call.weights, call.others, ranges=_ranges(model))


class FakeQuant(nnx.Module):
    """An NNX layer that simulates quantizing its input, with a range that it tracks.

    Args:
        spec: The number format.
        observer: Updates the range in each call until `eval()`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> layer = jq.nnx.FakeQuant()
        >>> y = layer(jnp.array([-1.0, 3.0]))
        >>> float(layer.quant_ranges.get_value().upper)
        3.0
    """

    def __init__(
        self, spec: Spec = Spec("int8", symmetric=False), observer: Observer = Observer()
    ) -> None:
        self.spec, self.observer, self.use_running_average = spec, observer, False
        self.quant_ranges = QuantRanges(observer.empty_range())

    def __call__(self, x: Array) -> Array:
        """Rounds the input to the range's levels, with straight-through gradients.

        Args:
            x: A float array.

        Returns:
            The rounded values, in the shape and dtype of `x`.
        """
        observer = None if self.use_running_average else self.observer
        y, new = fake_quant_step(x, as_range(self.quant_ranges.get_value()), self.spec, observer)
        if observer:
            self.quant_ranges.set_value(new)
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Switches between tracking the range and holding it fixed. `nnx.view` calls it.

        Args:
            use_running_average: True holds the range fixed. None keeps the present mode.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average


def _parts(model: nnx.Module) -> Iterator[tuple[Path, nnx.Module]]:
    """The submodules that hold a matrix, except for other wrappers and what is inside them."""
    modules = [(path, module) for path, module in nnx.iter_modules(model) if path]
    wrappers = [path for path, module in modules if _is_wrapper(module)]
    for path, module in modules:
        is_inside = any(path[: len(other)] == other for other in wrappers)
        if not is_inside and not isinstance(module, nnx.List | nnx.Dict):
            leaves = flatten(nnx.state(module))[1]
            if any(is_float(leaf) and leaf.ndim > 1 for leaf in leaves):
                yield path, module


def _is_wrapper(module: nnx.Module) -> bool:
    return getattr(type(module), "_path", ()) is None


def _float_class(module: nnx.Module) -> type:
    return getattr(type(module), "_float_class", type(module))


@functools.cache
def _wrap(cls: Any, settings: WrapperOptions, path: Path | None) -> Any:
    """The class of a wrapper, or given a `path`, of a wrapper's submodule."""
    methods = public_methods(cls, nnx.Module)
    members: dict[str, Any] = {
        name: _wrap_method(name, method) for name, method in methods.items() if name != "set_view"
    }
    if settings.recipe.keeps_ranges and path is None:
        members["set_view"] = _set_view_too if hasattr(cls, "set_view") else FakeQuant.set_view
    members |= {"_float_class": cls, "_settings": settings, "_path": path}
    members["_made_by"] = _wrap, (cls, settings, path)
    return picklable_subclass(cls, members, pytree=is_nnx_pytree(cls))


def _set_view_too(self: Any, **modes: bool | None) -> None:
    """For a class with modes of its own, of which `nnx.view` passes only those that it names."""
    inherited = self._float_class.set_view
    own = inspect.getfullargspec(inherited)
    inherited(
        self, **{k: v for k, v in modes.items() if own.varkw or k in own.args + own.kwonlyargs}
    )
    FakeQuant.set_view(self, modes.get("use_running_average"))


def _wrap_method(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    programs = Programs()

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        ranges, is_whole = _ranges(self), _is_wrapper(self)
        observes = ranges is not None and not self.use_running_average
        observer = self._settings.observer if observes else None
        ours, kwargs = split_controls(original, kwargs, ("quantize", "rounding_key"))
        controls = Controls(ranges, **ours, observer=observer, starts_ranges=bool(observer))
        with _pure_call(self, name, args, kwargs) as call:
            inputs = call.weights, call.others
            plan = make_plan(call.function, self._settings.recipe, inputs, {}, controls)
            if is_whole:
                plan.check_rules()
                if name == "__call__":  # Other methods may use no weight.
                    plan.check_sites()
            if plan.range_shapes() and not (ranges or observer or converting.value):
                controls = _without_ranges(self, plan, controls)
                plan = make_plan(call.function, self._settings.recipe, inputs, {}, controls)
            outcome = call_plan(plan, controls, programs, name)
            result = call.publish(outcome.result)
        if outcome.ranges:
            self.quant_ranges.set_value(outcome.ranges)
        return result

    return method


def _without_ranges(module: nnx.Module, plan: Plan, controls: Controls) -> Controls:
    """Leaves every range open for a call that has none, or raises if it cannot do without."""
    name = type(module).__name__
    if controls.quantize is not False:
        if _is_wrapper(module):
            raise ValueError(
                f"This {name} has no ranges yet. Call it before eval() with an observer, use "
                "jq.nnx.calibrate, or restore its quant_ranges from a checkpoint."
            )
        cause = f"This {name} needs ranges, which the wrapper around it keeps"
        remedy = "Call it through a method of that wrapper, or wrap it on its own."
        if plan.learned_weights():
            raise ValueError(f"{cause}. {remedy}")
        warnings.warn(f"{cause}, so it finds others in each call. {remedy}", stacklevel=3)
    open_ranges = dict.fromkeys(plan.static.kept, Range.empty()._replace(weight=None))
    return controls._replace(ranges=open_ranges, starts_ranges=True)


def _pure_call(model: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> PureCall:
    if not hasattr(type(model), "_settings"):
        raise TypeError(f"Expected a module from jq.nnx.quantized, got a {type(model).__name__}.")

    def call_in_float(model: Any, *args: Any, **kwargs: Any) -> Any:
        """The plan covers the submodules, which must not quantize themselves again."""
        classes = [
            (module, type(module))
            for _, module in nnx.iter_modules(model)
            if getattr(type(module), "_settings", None) == model._settings
            if module is model or not _is_wrapper(module)
        ]
        for module, _ in classes:
            set_class(module, _float_class(module))
        # A bridge to Linen would take the wrapper's attributes for variables of its module.
        added = {key: vars(model).pop(key) for key in vars(model).get("_added", ())}
        result = getattr(model, name)(*args, **kwargs)
        vars(model).update(added)
        for module, cls in classes:
            set_class(module, cls)
        return result

    return PureCall(call_in_float, (model, args, kwargs), model._path or (), QuantRanges)


def _ranges(model: nnx.Module) -> Ranges | None:
    kept = vars(model).get("quant_ranges")
    return kept.get_value() if _is_wrapper(model) and kept is not None else None
