"""Says what is quantized, what is not, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jaxquant.arrays import Spec
from jaxquant.arrays.storing import stored_shapes
from jaxquant.ranges import Ranges
from jaxquant.ranges.unset import are_disparate
from jaxquant.transform.plan import Plan
from jaxquant.transform.products import describe_products
from jaxquant.transform.quantized import Quantized, plan_call
from jaxquant.transform.report import RangeRow, Report, Row
from jaxquant.transform.sites import ConvolutionSite, LookupSite, Site
from jaxquant.transform.static import Planner, StaticRange
from jaxquant.transform.tracking import range_of
from jaxquant.transform.views import Piece
from jaxquant.tree import is_float, is_stored


def describe(apply: Quantized, params: Any, /, *args: Any, **kwargs: Any) -> Report:
    """The part of a report that needs no data."""
    plan = _as_stored(plan_call(apply, (params, *args), kwargs))
    uses = defaultdict(list)
    for site in plan.walk.sites:
        for piece in site.view.pieces():
            uses[piece.leaf].append((site, piece))
    products, ends = describe_products(plan), _dead_ends(plan)
    leaves = [i for i in range(len(plan.paths)) if is_float(plan.arrays[i])]
    ranges = apply.split_keywords(kwargs)[1].ranges
    return Report(
        tuple(_row(plan, products[i], i, uses[i], ends[i]) for i in leaves),
        tuple(_range_row(plan.static, static, ranges) for static in plan.static.kept.values()),
        tuple(
            f"{count} x {primitive} in float: {reason}."
            for (primitive, reason), count in plan.walk.float_products.items()
        ),
        notes=(*plan.static.notes, *_float_joins(plan.static, ranges)),
    )


def _as_stored(plan: Plan) -> Plan:
    """The plan as it will be once its weights are converted, with abstract stored weights."""
    arrays, weights = list(plan.arrays), dict(plan.weights)
    for i, weight in (plan.claimed | plan.weights).items():
        if weight.spec and not weight.is_stored:
            arrays[i] = stored_shapes(arrays[i], weight.spec, weight.layout)
            weights |= {i: replace(weight, is_stored=True)} if i in weights else {}
    return replace(plan, arrays=arrays, weights=weights)


def _range_row(planner: Planner, static: StaticRange, ranges: Ranges | None) -> RangeRow:
    algorithm = static.algo.name if static.algo else "calibrated"
    row = RangeRow(static.name, static.spec, algorithm, None)
    if cause := planner.open.get(static.name):
        is_float = static.name in planner.between_layers()
        return replace(row, note=f"{'left float' if is_float else 'found in each call'}: {cause}")
    if not ranges:
        return row
    kept = range_of(static.name, static.shape, ranges)
    note = "" if kept.is_set(static.spec).all() else "not set: no real batch has reached it"
    return replace(row, bounds=(float(kept.lower.min()), float(kept.upper.max())), note=note)


def _float_joins(planner: Planner, ranges: Ranges | None) -> Iterator[str]:
    """Yields a note for each concatenation that the scale table leaves float."""
    points = (static for each in planner.by_scope.values() for static in each.rounded.values())
    for static in points:
        if ranges and len(static.sources) > 1 and not planner.is_open(static):
            parts = [range_of(name, planner.kept[name].shape, ranges) for name in static.sources]
            if are_disparate(parts):
                names = ", ".join(static.sources)
                yield f"A concatenation is left float: no one scale holds all of {names}."


def _row(
    plan: Plan, products: list[str], i: int, uses: list[tuple[Site, Piece]], ends: set[str]
) -> Row:
    leaf, weight = plan.arrays[i], plan.weights.get(i) or plan.claimed.get(i)
    others = ", ".join(sorted(ends))
    if is_stored(leaf):
        counts = Counter([*products, *filter(None, (_other_use(plan, *use) for use in uses))])
        notes = [use if count == 1 else f"{count} x {use}" for use, count in counts.items()]
        if i in plan.claimed:
            notes = ["used by a quantized call inside this one"]
        elif others:
            notes += [f"dequantized for {others}, once stored"]
    elif i in plan.state and others:
        notes = [f"state, not a weight: {plan.state[i]}"]
    elif weight:
        notes = ["left float by the recipe"]
    elif others:
        notes = [f"not quantized: reaches {others}, but is no matmul's, conv's or lookup's weight"]
    else:
        notes = []
    return Row(
        plan.paths[i],
        leaf.shape,
        leaf.size,
        leaf.nbytes if is_stored(leaf) else leaf.size * leaf.dtype.itemsize,
        leaf.spec if is_stored(leaf) else None,
        next(filter(None, (_input_format(plan, site, i) for site, _ in uses)), None),
        "; ".join(notes) or "not used in this call",
    )


def _dead_ends(plan: Plan) -> dict[int, set[str]]:
    """The primitives that each leaf reaches besides its sites. Being returned is not one."""
    ends = defaultdict(set, {leaf: set(names) for leaf, names in plan.walk.dead_ends.items()})
    for view in filter(None, plan.walk.results):
        for piece in view.pieces():
            if not view.is_leaf(piece.leaf, plan.arrays[piece.leaf].shape):
                ends[piece.leaf].add("the result")
    return ends


def _input_format(plan: Plan, site: Site, leaf: int) -> Spec | None:
    spec = None if isinstance(site, LookupSite) else plan.site_weights(site)[leaf].activations
    # A convolution has one scale for a whole example.
    return replace(spec, group_size=None) if spec and isinstance(site, ConvolutionSite) else spec


def _other_use(plan: Plan, site: Site, piece: Piece) -> str | None:
    """How a site reads a stored weight, unless it does so in a product."""
    weight = plan.site_weights(site)[piece.leaf]
    if isinstance(site, ConvolutionSite):
        return None if site.form(weight) else "conv in plain JAX, dequantized"
    is_indirect = isinstance(site, LookupSite) and (site.view is not piece or piece.gathered)
    if is_indirect or not piece.exact:
        return f"{site.kind}, dequantized: which part is used is not known when tracing"
    if site.place(piece, weight) is None:
        return f"{site.kind}, dequantized: stored for other contracted axes"
    return site.kind if isinstance(site, LookupSite) else None
