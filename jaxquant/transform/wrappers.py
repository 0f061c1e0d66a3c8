"""What the Flax wrappers share: their classes, and converting the layers of a model."""

import copyreg
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxquant._compat import standard_promotion
from jaxquant.arrays import Spec
from jaxquant.ranges import Observer, Range, Seen
from jaxquant.ranges.unset import or_extremes
from jaxquant.recipe import Recipe
from jaxquant.transform.nesting import converting
from jaxquant.transform.plan import make_plan
from jaxquant.transform.quantized import check_stores, store_plan
from jaxquant.transform.tracking import Controls, manual_axes
from jaxquant.tree import is_stored


@dataclasses.dataclass(frozen=True)
class WrapperOptions:
    recipe: Recipe
    observer: Observer | None


def public_methods(cls: type, base: type) -> dict[str, Callable[..., Any]]:
    """`__call__`, and the methods that `cls` adds to Flax's `base` class."""
    return {
        name: member
        for name, member in inspect.getmembers(cls, inspect.isfunction)
        if name == "__call__" or not (name.startswith("_") or hasattr(base, name))
        if not isinstance(inspect.getattr_static(cls, name), staticmethod)
    }


def picklable_subclass(cls: Any, members: dict[str, Any], **options: Any) -> Any:
    """Makes a subclass that can be pickled, although no module holds it under its name.

    A class that sets `_made_by` to a function and its arguments is pickled as that call.
    """
    metaclass: Any = type(cls)
    members = {"__reduce_ex__": _reduce, **members}
    return _picklable(metaclass)(cls.__name__, (cls,), members, **options)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """Pickles an instance without its class, which cloudpickle would copy with all it refers to."""
    usual: Any = object.__reduce_ex__(module, protocol)
    made_by = vars(type(module)).get("_made_by")
    return (_new_module, made_by, *usual[2:]) if made_by else usual


def _new_module(make_class: Callable[..., type], arguments: tuple) -> Any:
    return object.__new__(make_class(*arguments))


@functools.cache
def _picklable(metaclass: type) -> type:
    derived = type(metaclass.__name__, (metaclass,), {})
    copyreg.pickle(derived, lambda cls: vars(cls).get("_made_by", cls.__qualname__))
    return derived


def convert_layers(tree: Any, call: Callable[[Any], Any]) -> Any:
    """Stores each weight of `tree` that a wrapped layer uses anywhere in `call(tree)`."""

    def without_result(tree: Any) -> None:
        call(tree)

    with converting(True):
        plan = make_plan(without_result, Recipe(), (tree,), {}, Controls())
    if not plan.walk.claims and not any(map(is_stored, plan.arrays)):
        raise ValueError("The call reached no quantized layer. Wrap the model or a layer first.")
    for claim in plan.walk.claims:
        for i, weight in claim.weights(plan.arrays).items():
            if weight is None:
                raise ValueError(
                    f"{plan.paths[i]!r} is cut, moved or cast on its way to its wrapper. Stack "
                    "layers on axis 0, or wrap the module that holds the scan."
                )
    check_stores(plan)
    return store_plan(plan, tree, None)


@standard_promotion()
def fake_quant_step(
    x: jax.Array, kept: Range, spec: Spec, observer: Observer | None
) -> tuple[jax.Array, Range]:
    """One call of a `FakeQuant` module, which gives the rounded `x` and the updated range."""
    if observer:
        kept = observer.update(kept, Seen.of(x).across(observer.axes(manual_axes())), spec)
    return or_extremes(kept, x, spec).fake_quantize(x, spec), jax.lax.stop_gradient(kept)
