"""Traces a function, and decides the format and layout of each weight."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxquant.arrays import QArray, Spec, dequantize
from jaxquant.ranges.weights import range_shape
from jaxquant.recipe import Recipe
from jaxquant.scale_table import ScaleAlgo, scale_algo
from jaxquant.transform.sites import Convolution, Lookup, Site, Weight
from jaxquant.transform.static import Planner
from jaxquant.transform.views import Piece
from jaxquant.transform.walk import Walk
from jaxquant.tree import flatten, is_array, is_float, is_stored


@dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays. It is hashable if the other leaves are."""

    tree: Any
    # Each other leaf with its type, since `1 == True == 1.0`. None marks an array's place.
    others: tuple[tuple[type, Any] | None, ...]

    @classmethod
    def split(cls, value: Any) -> tuple["Skeleton", list[Any]]:
        leaves, tree = jax.tree.flatten(value, is_leaf=is_stored)
        others = tuple(None if is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
        return cls(tree, others), [leaf for leaf, other in zip(leaves, others) if other is None]

    def fill(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return self.tree.unflatten(next(rest) if o is None else o[1] for o in self.others)


jax.tree_util.register_static(Skeleton)


@dataclass(frozen=True)
class Plan:
    """How one call is quantized. Leaves are numbered among the arrays of all its arguments.

    Attributes:
        arrays: Those arrays. The first argument's come first.
        paths: The names of the first argument's.
        weights: The leaves that reach a site or are stored.
        results: The form of the function's result.
    """

    recipe: Recipe
    arrays: Sequence[Any]
    paths: list[str]
    walk: Walk
    weights: dict[int, Weight]
    static: Planner
    results: Skeleton

    def learned_weights(self) -> dict[int, Any]:
        """The weights in training that keep a range."""
        return {
            i: w for i, w in self.weights.items() if w.spec and w.spec.learn and not w.is_stored
        }

    def site_weights(self, site: Site) -> dict[int, Weight]:
        """The weights that a site reads. A scale table may have changed their inputs' format."""
        weights = {piece.leaf: self.weights[piece.leaf] for piece in site.view.pieces()}
        if not self.recipe.static:
            return weights
        spec = self.static.inputs[site].spec if site in self.static.inputs else None
        return {i: replace(w, activations=w.activations and spec) for i, w in weights.items()}

    def range_shapes(self) -> dict[str, tuple[int, ...]]:
        """The ranges that a call needs."""
        learned = {w.path: range_shape(w.spec, w.layout) for w in self.learned_weights().values()}
        return learned | {static.name: static.shape for static in self.static.kept.values()}


def make_plan(
    fn: Callable[..., Any], recipe: Recipe, args: tuple, kwargs: dict[str, Any], must_quantize: bool
) -> Plan:
    """`must_quantize` is false for a wrapped module's other methods, which may use no weight."""
    refuse_modules((args, kwargs))
    skeleton, arrays = Skeleton.split((args, kwargs))
    all_paths, leaves, _ = flatten(args[0])
    paths = [path for path, leaf in zip(all_paths, leaves) if is_array(leaf)]

    def flat_fn(*arrays: Any) -> tuple[Skeleton, list[Any]]:
        args, kwargs = skeleton.fill(arrays)
        return Skeleton.split(fn(*args, **kwargs))

    floats = [jax.eval_shape(dequantize, x) if is_stored(x) else x for x in arrays]
    jaxpr, (results, _) = jax.make_jaxpr(flat_fn, return_shape=True)(*floats)
    shapes = {i: x.shape for i, x in enumerate(arrays[: len(paths)]) if is_float(x) and x.size}
    views = [Piece.whole(i, shapes[i]) if i in shapes else None for i in range(len(arrays))]
    walk = Walk(jaxpr, views, shapes)
    if must_quantize and not walk.sites:
        raise ValueError(_no_site_message(paths, walk))

    weights: dict[int, Weight] = {}
    # A weight is stored once, so its first product decides its layout. A lookup can read any.
    for site in sorted(walk.sites, key=lambda site: isinstance(site, Lookup)):
        for piece in site.view.pieces():
            if piece.leaf not in weights:
                weights[piece.leaf] = _weight(
                    recipe, site, piece, paths[piece.leaf], arrays[piece.leaf]
                )

    # Another call, of another method say, may use the weights that this one leaves untouched.
    untouched = [i for i, shape in shapes.items() if len(shape) > 1 and i not in walk.dead_ends]
    recipe.check_rules([paths[i] for i in {*weights, *untouched}], all_paths)
    static = Planner(recipe, weights)
    if recipe.static:
        static.plan(walk.root, [i >= len(paths) for i in range(len(arrays))], [False] * len(arrays))
    for pair in static.partners:
        first, second = (weights[i] for i in pair)
        if _can_share_scales(first, second):
            weights[pair[0]], weights[pair[1]] = (
                replace(first, partner=pair[1]),
                replace(second, partner=pair[0]),
            )
    return Plan(recipe, arrays, paths, walk, weights, static, results)


def _weight(recipe: Recipe, site: Site, piece: Piece, path: str, leaf: Any) -> Weight:
    spec, activations = recipe.formats(path)
    if isinstance(leaf, QArray):
        has_extras = bool(leaf.adapter or leaf.basis)
        return Weight(path, leaf.spec, activations, leaf.layout, True, has_extras)
    if recipe.scale_table and spec:
        entry = ("conv2d", "Filter") if isinstance(site, Convolution) else ("fc", "W")
        algo = scale_algo(*entry, recipe.scale_table)
        if algo is ScaleAlgo.KL:
            raise ValueError(f"The scale table gives {entry} KL, which is only for activations.")
        if algo in (ScaleAlgo.MAX, ScaleAlgo.NONE):
            spec = (
                replace(spec, per_tensor=True, group_size=None) if algo is ScaleAlgo.MAX else None
            )
    return Weight(path, spec, activations, site.layout(piece, leaf.shape), False)


def _can_share_scales(*pair: Weight) -> bool:
    is_per_column = all(
        w.spec and w.spec == Spec(w.spec.format) and not w.spec.group_size and not w.is_stored
        for w in pair
    )
    return is_per_column and len({w.layout.matrices_shape[::2] for w in pair}) == 1


def refuse_modules(value: Any) -> None:
    """Tracing an NNX module as a pytree would silently drop its updates of its own state."""
    if nnx := sys.modules.get("flax.nnx"):
        for node in jax.tree.leaves(
            value, is_leaf=lambda x: isinstance(x, nnx.Module) or is_stored(x)
        ):
            if isinstance(node, nnx.Module):
                raise TypeError(
                    f"jq.quantized cannot update the NNX module {type(node).__name__}. "
                    "Use jq.nnx.quantized(model, recipe), or pass the state from nnx.split."
                )


def _no_site_message(paths: list[str], walk: Walk) -> str:
    ends = [f"{paths[i]} reaches {', '.join(sorted(to))}" for i, to in walk.dead_ends.items()]
    return (
        "Found nothing to quantize: no leaf of the first argument reaches a matmul, convolution or "
        "embedding lookup. The weights must be that argument, not closed over."
        + "".join(f"\n  {line}" for line in ends[:10])
    )
