"""What the Flax wrappers share: calling a wrapped method, and converting the layers of a model.

A float parent may hold wrapped layers anywhere, so `convert` traces the whole model while each
wrapper records the weights that it would round.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxquant.arrays import Spec
from jaxquant.ranges import Observer, Range, Ranges, Seen
from jaxquant.recipe import Recipe
from jaxquant.transform.plan import Plan
from jaxquant.transform.quantized import store_weights
from jaxquant.transform.sites import Weight
from jaxquant.transform.tracking import Controls, manual_axes
from jaxquant.tree import flatten


@dataclasses.dataclass(frozen=True)
class Settings:
    recipe: Recipe
    observer: Observer | None


@dataclasses.dataclass(eq=False)
class Recording:
    """Each weight by its path in the whole model, with its ranges' owner and its partner's path."""

    weights: dict[str, tuple[Weight, Any, Any]] = dataclasses.field(default_factory=dict)

    def add(self, plan: Plan, locate: Callable[[str], str], owner: Any) -> None:
        for weight in plan.weights.values():
            partner = weight.partner is not None and locate(plan.paths[weight.partner])
            self.weights.setdefault(locate(weight.path), (weight, owner, partner))


# JAX keys its trace caches by this, so that a jitted part of the model is traced again.
recording: Any = jax.make_user_context(None)


def controls_of(
    ranges: Ranges | None, quantize: Any, rounding_key: Any, observer: Observer | None
) -> Controls:
    """For a wrapped method. Converting only traces it, so needs no activation's range."""
    starts_ranges = bool(observer or recording.value)
    return Controls(ranges, quantize, rounding_key, observer, starts_ranges=starts_ranges)


def convert_layers(tree: Any, call: Callable[[], Any], ranges_of: Callable[[Any], Ranges]) -> Any:
    """`tree` with the weights stored that wrapped layers use in `call`."""
    found = Recording()
    with recording(found):
        jax.eval_shape(lambda: call() and None)
    if not found.weights:
        raise ValueError("The call reached no quantized layer. Wrap the model or a layer first.")
    paths, leaves, structure = flatten(tree)
    weights, ranges, positions = {}, {}, {path: i for i, path in enumerate(paths)}
    for i, path in enumerate(paths):
        if path in found.weights:
            weight, owner, partner = found.weights[path]
            # A scan or vmap around the wrapper shows it one layer of a stack.
            shape, seen = leaves[i].shape, weight.layout.shape
            if shape[len(shape) - len(seen) :] != seen:
                raise ValueError(
                    f"{path!r} has shape {shape}, but its wrapper sees {seen}. Stack the layers on "
                    "axis 0, or wrap the module that holds the scan."
                )
            layout = weight.layout.stacked(shape[: len(shape) - len(seen)])
            weights[i] = dataclasses.replace(
                weight, path=path, layout=layout, partner=positions.get(partner)
            )
            if weight.spec and weight.spec.learn and weight.path in ranges_of(owner):
                ranges[path] = ranges_of(owner)[weight.path]
    return structure.unflatten(store_weights(leaves, weights, ranges))


def fake_quant_step(
    x: jax.Array, kept: Range, spec: Spec, observer: Observer | None
) -> tuple[jax.Array, Range]:
    """A `FakeQuant` module's result and range."""
    if observer:
        kept = observer.update(kept, Seen.of(x).across(observer.axes(manual_axes())), spec)
    return kept.fake_quantize(x, spec), jax.lax.stop_gradient(kept)
