"""Reports with data: how much error each site makes, and how much of it reaches the output."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from tqdm import tqdm

from jaxquant._compat import standard_promotion
from jaxquant.arrays import QArray, Spec
from jaxquant.arrays.formats import Integer
from jaxquant.arrays.matrices import group
from jaxquant.ranges import Seen
from jaxquant.transform import Quantized, Report
from jaxquant.transform.describe import describe
from jaxquant.transform.keywords import refusing_shared_keywords
from jaxquant.transform.plan import Plan
from jaxquant.transform.quantized import check_quantized, plan_call, store_plan, store_weights
from jaxquant.transform.report import SiteRow
from jaxquant.transform.sites import Context, LookupSite
from jaxquant.transform.skeleton import Skeleton
from jaxquant.transform.stepwise import Pause, steps
from jaxquant.transform.tracking import Controls, Tracker
from jaxquant.tree import dequantize_tree, is_stored
from jaxquant.tuning.batches import calls
from jaxquant.tuning.clipping import Distribution
from jaxquant.tuning.lockstep import result_of
from jaxquant.tuning.outputs import (
    METRICS,
    check_kind,
    first_output,
    float_output,
    guess_kind,
    output_error,
    probe,
)
from jaxquant.tuning.padding import check_mask, without_padding
from jaxquant.tuning.untuned import with_plain_rounding

# Each probe is one backward pass. This many estimate an effect to within about a quarter.
PROBES = 32


@standard_promotion()
@refusing_shared_keywords
def report(
    apply: Quantized,
    params: Any,
    /,
    *args: Any,
    batches: Iterable[Any] | None = None,
    stored: Any = None,
    outputs: str | None = None,
    **kwargs: Any,
) -> Report:
    """Says what `apply` does with each weight in a call and, given data, what error that makes.

    Args:
        apply: A function from `quantized`.
        params: Its weights. They may be stored, unless there are `batches`.
        *args: An example call's other arguments, of which only the shapes matter.
        batches: As for `calibrate`, in the place of the example call. Each site's error is then
            measured on them.
        stored: The weights to report on, such as `tune`'s. By default, `convert`'s. Those that
            are only plainly rounded are marked so, with the reason.
        outputs: What the function's first output is: `"logits"`, whose KL divergence counts, or
            `"values"`, whose squared error does. By default it is taken for logits only if it
            comes straight from a layer and its rows span more than 2.
        **kwargs: Passed to each call. With `ranges=`, each static site's bounds are shown too.

    Returns:
        A `Report`, which prints as tables.

    Examples:
        >>> import jaxquant as jq
        >>> w, x = jax.random.normal(jax.random.key(0), (2, 32, 32))
        >>> apply = jq.quantized(lambda w, x: jnp.tanh(x @ w), "w8")
        >>> report(apply, w, batches=[x]).metric
        'relative squared error'
    """
    check_quantized(apply)
    check_kind(outputs)
    if batches is None:
        return _describe(apply, params, stored, args, kwargs)
    if any(map(is_stored, Skeleton.split(params)[1])):
        raise ValueError("Measuring needs the float weights. Pass the stored ones as stored=.")
    inputs = list(calls(params, batches, kwargs, "The report"))
    first = inputs[0]
    described = _describe(apply, params, stored, first.args[1:], first.kwargs)
    plan = plan_call(apply, first.args, first.kwargs)
    if stored is None:
        stored = store_plan(plan, params, apply.split_keywords(kwargs)[1].ranges)
    kind = outputs or guess_kind(plan, float_output(plan), first.mask)
    floats, sites = Skeleton.split(params)[1], dict[str, _Site]()

    @partial(jax.jit, static_argnums=0)
    def measure(
        skeleton: Skeleton, arrays: list[Any], floats: list[Array], key: Array, mask: Array | None
    ) -> tuple[Array, Array, dict[str, Any]]:
        args, keywords = skeleton.fill(arrays)
        plan = plan_call(apply, args, keywords)
        check_mask(mask, plan)
        count = sum(math.prod(n for _, n in site.view.indexed()) for site in plan.walk.sites)
        tracker = Tracker.start(plan, Controls(apply.split_keywords(keywords)[1].ranges))
        run = partial(_run_with_errors, plan, tracker, floats, sites, kind, mask)
        exact, pull_back, sums = jax.vjp(run, jnp.zeros(count, jnp.float32), has_aux=True)
        keys = jax.random.split(key, math.ceil(PROBES / len(inputs)))
        effects = lax.map(lambda key: pull_back(probe(exact, key, kind, mask))[0] ** 2, keys)
        actual = first_output(apply(*args, **keywords), kind)
        return output_error(exact, actual, kind, mask), effects.mean(0), sums

    totals: Any = None
    for number, call in enumerate(tqdm(inputs, "Measuring", delay=1, leave=False)):
        split = Skeleton.split(((stored, *call.args[1:]), call.kwargs))
        measured = measure(*split, floats, jax.random.key(number), call.mask)
        new = jax.tree.map(np.float64, jax.device_get(measured))
        totals = new if totals is None else jax.tree.map(np.add, totals, new)
    overall, effects, sums = totals
    leaves = Skeleton.split(stored)[1]
    rows = [
        _row(name, site, sums[name], effects[site.position] / len(inputs), leaves, floats)
        for name, site in sites.items()
    ]
    rows.sort(key=lambda row: -row.effect)
    return replace(
        described, sites=tuple(rows), divergence=float(overall / len(inputs)), metric=METRICS[kind]
    )


def _describe(
    apply: Quantized, params: Any, stored: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Report:
    """The report's rows for the weights, which need no data."""
    if stored is None:
        return describe(apply, params, *args, **kwargs)
    described, leaves = describe(apply, stored, *args, **kwargs), Skeleton.split(params)[1]
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((leaves, stored))):
        return described
    plan, ranges = plan_call(apply, (params, *args), kwargs), apply.split_keywords(kwargs)[1].ranges
    # Without their ranges, weights that learn them cannot be compared.
    known = {
        i: w
        for i, w in (plan.claimed | plan.weights).items()
        if ranges or i not in plan.learned_weights()
    }
    converted = store_weights(leaves, known, ranges or {})
    return with_plain_rounding(described, plan, Skeleton.split(stored)[1], converted)


class _Site(NamedTuple):
    """A site that was measured, which under a scan is one layer's.

    Attributes:
        position: Its place in the order of running.
        leaves: The positions of its weights.
        layers: How many layers of a scan share those leaves.
        activations: The format of its inputs.
    """

    position: int
    leaves: tuple[int, ...]
    layers: int
    activations: Spec | None


def _run_with_errors(
    plan: Plan,
    tracker: Tracker,
    floats: list[Array],
    sites: dict[str, _Site],
    kind: str,
    mask: Array | None,
    gains: Array,
) -> tuple[Array, dict[str, Any]]:
    """Runs the float model, and adds each site's quantization error times a gain to its result.

    The `gains` are zero, so the output is exact, and its derivative by each gain is the effect of
    that site's error. It fills `sites`, and also returns the sums that each one's row needs.
    """
    rounded = dequantize_tree(plan.arrays[: len(floats)])
    others = [*plan.arrays[len(floats) :], *plan.consts]
    runs = [steps(plan.walk.root, [*own, *others], {}) for own in (floats, rounded)]
    sums: dict[str, Any] = {}
    y: Any = None
    while True:
        try:
            pause, rounded_pause = [run.send(y) for run in runs]
        except StopIteration as end:
            return first_output(plan.results.fill(end.value), kind), sums
        site = pause.site
        y = result_of(pause)
        leaves = tuple(dict.fromkeys(piece.leaf for piece in site.view.pieces()))
        if not any(plan.weights[i].spec or plan.weights[i].activations for i in leaves):
            continue
        actual, spec, terms = _run_quantized(plan, tracker, rounded_pause, mask)
        exact = lax.stop_gradient(y).astype(jnp.float32)
        exact, error = (without_padding(mask, part, 0) for part in (exact, actual - exact))
        layers = {k: n for k, n in site.view.indexed() if isinstance(pause.indices[k], int)}
        place = "".join(f"[{pause.indices[key]}]" for key in layers)
        name = f"{plan.paths[leaves[0]]}{place}:{site.kind}"
        own = sites.setdefault(name, _Site(len(sites), leaves, math.prod(layers.values()), spec))
        terms |= {"signal": (exact**2).sum(), "noise": (error**2).sum(), "turns": 1}
        sums[name] = jax.tree.map(jnp.add, sums[name], terms) if name in sums else terms
        y += (gains[own.position] * error).astype(y.dtype)


def _run_quantized(
    plan: Plan, tracker: Tracker, pause: Pause, mask: Array | None
) -> tuple[Array, Spec | None, dict[str, Any]]:
    """The site's result, its inputs' format, and sums that describe those inputs."""
    site, terms, kept = pause.site, dict[str, Any](), None
    operands = lax.stop_gradient([pause.operand(i) for i in range(len(site.eqn.invars))])
    static, x = plan.static.inputs.get(site), operands[1 - site.operand]
    weights = plan.site_weights(site)
    if not isinstance(site, LookupSite):
        terms["histogram"] = Seen.of(without_padding(mask, x), with_histogram=True).histogram
        terms["count"] = without_padding(mask, jnp.ones(x.shape, jnp.float32), 0).sum()
    if static:
        kept, _ = tracker.visit(static, x, pause.indices, {}, True)
        lower, upper = terms["bounds"] = kept.bounds(static.spec)
        terms["clipped"] = without_padding(mask, (x < lower) | (x > upper), 0).sum()
    codes = {i: plan.arrays[i] for i in weights}
    y = site.run(Context(weights, codes, pause.indices, kept, None, None), operands)
    spec = None if isinstance(site, LookupSite) else next(iter(weights.values())).activations
    return y, spec, terms


def _row(
    name: str,
    site: _Site,
    sums: dict[str, Any],
    effect: float,
    stored: list[Any],
    floats: list[Array],
) -> SiteRow:
    q, histogram, bounds = stored[site.leaves[0]], None, None
    if "histogram" in sums:
        seen = Distribution.of(sums["histogram"], -np.inf, np.inf)
        histogram = seen.values, seen.counts
    if "bounds" in sums:
        bounds = float(sums["bounds"][0] / sums["turns"]), float(sums["bounds"][1] / sums["turns"])
    shares = [_clipped_share(stored[i], floats[i]) for i in site.leaves if is_stored(stored[i])]
    return SiteRow(
        name,
        site.position,
        q.spec if is_stored(q) else None,
        site.activations,
        sum(stored[i].nbytes for i in site.leaves) // site.layers,
        10 * math.log10(max(sums["signal"], 1e-300) / sums["noise"]) if sums["noise"] else math.inf,
        float(np.mean(shares or 0)),
        float(sums.get("clipped", 0) / (sums.get("count") or 1)),
        float(effect),
        histogram,
        bounds,
    )


@jax.jit
def _clipped_share(q: QArray, w: Array) -> Array:
    """The share of the float weights that lie beyond the outermost levels of their grid."""
    spec, grid = q.spec, q.matrices().grid()
    steps = group(q.unrounded(w), spec) / grid.scale
    if not isinstance(spec.levels, Integer):
        return (abs(steps) > 1.001 * spec.levels.largest).sum() / w.size
    codes = jnp.round(steps + grid.zero_point)
    return ((codes < spec.lowest_code) | (codes >= 2**spec.bits)).sum() / w.size
