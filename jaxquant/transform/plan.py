"""Traces a function, and decides the format and layout of each weight."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxquant._compat import scope_names, without_consts
from jaxquant.arrays import QArray, Role, Spec, dequantize
from jaxquant.ranges.weights import range_shape
from jaxquant.recipe import Recipe
from jaxquant.scale_table import ScaleAlgo, scale_algo
from jaxquant.transform.control import inner_equations
from jaxquant.transform.sites import ConvolutionSite, LookupSite, Site, Weight
from jaxquant.transform.skeleton import Skeleton
from jaxquant.transform.stacked_cache import updating_in_place
from jaxquant.transform.state import CHANGED, changed_leaves, declared_state, without_ruled
from jaxquant.transform.static import Planner
from jaxquant.transform.tracking import Controls
from jaxquant.transform.views import Piece
from jaxquant.transform.walk import Walk
from jaxquant.tree import flatten, is_array, is_float, is_stored


@dataclass(frozen=True)
class Plan:
    """How one call is quantized. Leaves are numbered among the arrays of all its arguments.

    Attributes:
        arrays: Those arrays. The first argument's come first.
        consts: The arrays that the function closes over, which are its jaxpr's last inputs.
        paths: The names of the first argument's.
        weights: The leaves that reach a site.
        claimed: Those that only a quantized call inside this one uses.
        state: Those that are no weights, whatever they reach, and why.
        changed: Those that the call returns with other values.
        results: The form of the function's result.
    """

    recipe: Recipe
    arrays: Sequence[Any]
    consts: Sequence[Any]
    paths: list[str]
    walk: Walk
    weights: dict[int, Weight]
    claimed: dict[int, Weight]
    state: dict[int, str]
    changed: set[int]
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

    def check_sites(self) -> None:
        """Raises if the call has nothing to quantize."""
        if self.walk.sites or self.walk.claims:
            return
        ends = [
            f"{self.paths[i]} is state: {self.state[i]}"
            if i in self.state
            else f"{self.paths[i]} reaches {', '.join(sorted(to))}"
            for i, to in self.walk.dead_ends.items()
        ]
        raise ValueError(
            "Found nothing to quantize: no weight in the first argument reaches a matmul, "
            "convolution or embedding lookup. The weights must be that argument, not closed over."
            + "".join(f"\n  {line}" for line in ends[:10])
        )

    def check_rules(self) -> None:
        """Another call, of another method say, may use the weights that this one leaves alone."""
        leaves = enumerate(self.arrays[: len(self.paths)])
        untouched = [i for i, x in leaves if _is_matrix(x) and i not in self.walk.dead_ends]
        weights = {*self.weights, *self.claimed, *untouched}
        self.recipe.check_rules([self.paths[i] for i in weights], self.paths)


def make_plan(
    fn: Callable[..., Any], recipe: Recipe, args: tuple, kwargs: dict[str, Any], controls: Controls
) -> Plan:
    """Of `controls`, only the names of the ranges, and which of them are open, matter."""
    refuse_modules((args, kwargs))
    skeleton, arrays = Skeleton.split((args, kwargs))
    paths = [path for path, leaf in zip(*flatten(args[0])[:2]) if is_array(leaf)]
    leaves = arrays[: len(paths)]

    def as_state(reasons: Mapping[int, str]) -> dict[int, str]:
        floats = {i: why for i, why in reasons.items() if not is_stored(leaves[i])}
        return without_ruled(floats, paths, recipe)

    state = as_state(declared_state(args[0], paths))
    jaxpr, consts, results, shapes = _trace(fn, skeleton, arrays, (), recipe)
    walk = Walk(jaxpr, leaves, len(arrays), state)
    claimed = _claimed(walk, leaves, paths)
    if passed := [i for i in claimed if is_stored(leaves[i])]:
        jaxpr, consts, results, shapes = _trace(fn, skeleton, arrays, passed, recipe)
        walk = Walk(jaxpr, leaves, len(arrays), state)

    changed = changed_leaves(paths, leaves, results.fill(shapes), walk.results)
    used = {piece.leaf for site in walk.sites for piece in site.view.pieces()}
    # A call that changes every weight, or takes a gradient, is a step of training.
    if changed & used and used - changed and not any(map(_is_gradient, jaxpr.eqns)):
        state = as_state(dict.fromkeys(changed - set(claimed), CHANGED)) | state
        walk = Walk(jaxpr, leaves, len(arrays), state)

    weights: dict[int, Weight] = {}
    # A weight is stored once, so its first product decides its layout. A lookup can read any.
    for site in sorted(walk.sites, key=lambda site: isinstance(site, LookupSite)):
        for piece in site.view.pieces():
            if (i := piece.leaf) not in weights:
                weights[i] = _weight(recipe, site, piece, paths[i], leaves[i])

    static = Planner(recipe, weights)
    if recipe.static:
        static.plan(walk.root, controls)
    for first, second in static.partners:
        if _can_share_scales(weights[first], weights[second]):
            weights[first] = replace(weights[first], partner=second)
            weights[second] = replace(weights[second], partner=first)
    return Plan(
        recipe, arrays, consts, paths, walk, weights, claimed, state, changed, static, results
    )


def _trace(
    fn: Callable[..., Any],
    skeleton: Skeleton,
    arrays: list[Any],
    passed: Collection[int],
    recipe: Recipe,
) -> tuple[Any, list[Any], Skeleton, list[Any]]:
    """The jaxpr, the arrays that it closes over, and its result's form and shapes.

    `fn` gets floats for its stored weights, except for those that are `passed` as they are.
    """

    def flat_fn(*floats: Any) -> tuple[Skeleton, list[Any]]:
        args, kwargs = skeleton.fill(
            [arrays[i] if i in passed else x for i, x in enumerate(floats)]
        )
        return Skeleton.split(fn(*args, **kwargs))

    floats = [jax.eval_shape(dequantize, x) if is_stored(x) else x for x in arrays]
    with jax.disable_jit(False):  # Or scans would be unrolled, and their sites get other names.
        jaxpr, (results, shapes) = jax.make_jaxpr(flat_fn, return_shape=True)(*floats)
    if not recipe.static:  # Its ranges are named after the equations that the model itself has.
        jaxpr = updating_in_place(jaxpr)
    return *without_consts(jaxpr), results, shapes


def _claimed(walk: Walk, leaves: Sequence[Any], paths: Sequence[str]) -> dict[int, Weight]:
    """The leaves that nothing but quantized calls use, each as its first such call plans it."""
    found: dict[int, Weight] = {}
    unfit = {piece.leaf for site in walk.sites for piece in site.view.pieces()} | {*walk.dead_ends}
    for claim in walk.claims:
        for i, weight in claim.weights(leaves).items():
            if weight is None:
                unfit.add(i)
            elif i not in found or found[i].spec is None:
                found[i] = replace(weight, path=paths[i], is_stored=is_stored(leaves[i]))
    return {i: weight for i, weight in found.items() if i not in unfit}


def _is_gradient(eqn: JaxprEqn) -> bool:
    """JAX names the equations of a backward pass so, for profilers to show."""
    return any("transpose(" in scope_names(e) for e in (eqn, *inner_equations(eqn)))


def _is_matrix(leaf: Any) -> bool:
    return is_float(leaf) and leaf.ndim > 1 and leaf.size > 0


def _weight(recipe: Recipe, site: Site, piece: Piece, path: str, leaf: Any) -> Weight:
    spec, activations = recipe.formats(path)
    if spec and isinstance(site, ConvolutionSite):
        spec = replace(spec, rotate=False)
    rotates = bool(spec and spec.rotate)
    rotates_inputs = rotates and not recipe.static
    if isinstance(leaf, QArray):
        extras = leaf.adapter is not None, leaf.basis is not None, rotates_inputs
        weight = Weight(path, leaf.spec, activations, leaf.layout, True, *extras)
        return weight if leaf.basis and leaf.basis.block > 1 else weight.without_basis()
    if recipe.scale_table and spec:
        entry = ("conv2d", "Filter") if isinstance(site, ConvolutionSite) else ("fc", "W")
        algo = scale_algo(*entry, recipe.scale_table)
        if algo is ScaleAlgo.KL:
            raise ValueError(f"The scale table gives {entry} KL, which is only for activations.")
        if algo in (ScaleAlgo.MAX, ScaleAlgo.NONE):
            spec = (
                replace(spec, per_tensor=True, group_size=None) if algo is ScaleAlgo.MAX else None
            )
    layout = site.layout(piece, leaf.shape)
    spec = spec and spec.at_depth(layout.size(Role.CONTRACT))
    weight = Weight(path, spec, activations, layout, False, False, rotates, rotates_inputs)
    return weight.without_basis() if layout.size(Role.CONTRACT) % 2 else weight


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
