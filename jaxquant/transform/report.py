"""Says what is quantized, what is not, and why."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxquant import kernels
from jaxquant.arrays import Spec
from jaxquant.arrays.qarray import stored_shapes
from jaxquant.ranges import Ranges
from jaxquant.transform.plan import Plan
from jaxquant.transform.quantized import Quantized, plan_call
from jaxquant.transform.sites import Convolution, Lookup, Site
from jaxquant.transform.static import Static
from jaxquant.transform.static.chains import UNBOUNDED
from jaxquant.transform.tracking import range_of
from jaxquant.transform.views import Piece
from jaxquant.tree import is_float, is_stored


@dataclass(frozen=True)
class Row:
    """One float or stored leaf. `nbytes` is what it holds once converted."""

    path: str
    shape: tuple[int, ...]
    size: int
    nbytes: int
    weights: Spec | None
    activations: Spec | None
    note: str


@dataclass(frozen=True)
class RangeRow:
    """One kept range. Its bounds, the widest over a stack of layers, are None if not given."""

    name: str
    spec: Spec
    algorithm: str
    bounds: tuple[float, float] | None


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table. `float_products` tells of the matmuls that have no weight to quantize."""

    rows: tuple[Row, ...]
    ranges: tuple[RangeRow, ...]
    float_products: tuple[str, ...]

    @property
    def nbytes(self) -> int:
        return sum(row.nbytes for row in self.rows)

    @property
    def bits_per_weight(self) -> float:
        """Over all float and stored leaves, with scales and padding."""
        return 8 * self.nbytes / sum(row.size for row in self.rows)

    def __repr__(self) -> str:
        shown = [row for row in self.rows if row.weights or row.activations or len(row.shape) > 1]
        table = [("weight", "shape", "format", "inputs", "bytes", "use")] + [
            (
                row.path,
                "x".join(map(str, row.shape)),
                str(row.weights or "float"),
                str(row.activations or "float"),
                f"{row.nbytes:,}",
                row.note,
            )
            for row in shown
        ]
        lines = _tabulate(table)
        if self.ranges:
            lines += [
                "",
                *_tabulate([("range", "format", "algorithm", "bounds"), *map(_cells, self.ranges)]),
            ]
        count = sum(row.weights is not None for row in self.rows)
        lines += [
            "",
            f"{count} quantized and {len(self.rows) - count} float leaves, of which "
            f"{len(self.rows) - len(shown)} vectors are not listed: "
            f"{self.nbytes:,} bytes, {self.bits_per_weight:.2f} bits a weight.",
        ]
        return "\n".join([*lines, *self.float_products])


def _cells(row: RangeRow) -> tuple[str, ...]:
    bounds = "{:.4g} to {:.4g}".format(*row.bounds) if row.bounds else "not given"
    return row.name, str(row.spec), row.algorithm, bounds


def _tabulate(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def report(apply: Quantized, params: Any, /, *args: Any, **kwargs: Any) -> Report:
    """What `apply` does with each weight in this call, float or stored. Nothing is run.

    Pass `ranges=` to see each static site's bounds too.
    """
    plan = plan_call(apply, (params, *args), kwargs)
    uses = defaultdict(list)
    for site in plan.walk.sites:
        for piece in site.view.pieces():
            uses[piece.leaf].append((site, piece))
    leaves = [i for i in range(len(plan.paths)) if is_float(plan.arrays[i])]
    return Report(
        tuple(_row(plan, i, uses[i]) for i in leaves),
        tuple(_range_row(static, kwargs.get("ranges")) for static in plan.static.kept.values()),
        tuple(
            f"{count} x {primitive} in float: {reason}."
            for (primitive, reason), count in plan.walk.float_products.items()
        ),
    )


def _range_row(static: Static, ranges: Ranges | None) -> RangeRow:
    kept = range_of(static.name, static.shape, ranges) if ranges else None
    bounds = (float(kept.lower.min()), float(kept.upper.max())) if kept else None
    return RangeRow(
        static.name, static.spec, static.algo.name if static.algo else "calibrated", bounds
    )


def _row(plan: Plan, i: int, uses: list[tuple[Site, Piece]]) -> Row:
    leaf, weight = plan.arrays[i], plan.weights.get(i)
    if weight and weight.spec and not weight.is_stored:
        leaf = stored_shapes(leaf, weight.spec, weight.layout)
    others = ", ".join(sorted(plan.walk.dead_ends.get(i, ())))
    if is_stored(leaf):
        counts = Counter(_use(plan, site, piece, leaf) for site, piece in uses)
        notes = [use if count == 1 else f"{count} x {use}" for use, count in counts.items()]
        notes += [f"dequantized for {others}"] if others else []
    elif weight:
        notes = ["left float by the recipe"]
    else:
        notes = [f"not quantized: reaches {others}, not a matmul, conv or lookup"] if others else []
    multiplies = weight and not all(isinstance(site, Lookup) for site, _ in uses)
    return Row(
        plan.paths[i],
        leaf.shape,
        leaf.size,
        leaf.nbytes if is_stored(leaf) else leaf.size * leaf.dtype.itemsize,
        leaf.spec if is_stored(leaf) else None,
        weight.activations if weight and multiplies else None,
        "; ".join(notes) or "not used in this call",
    )


def _use(plan: Plan, site: Site, piece: Piece, leaf: Any) -> str:
    weight = plan.weights[piece.leaf]
    chains = (chain for flow in plan.static.flows.values() for chain in flow.chains.values())
    stored = replace(weight, is_stored=True)
    if chain := next((c for c in chains if c.site is site and site.form(stored)), None):
        links = {
            "scale and shift": chain.affine,
            "residual": chain.residual,
            "clamp": chain.bounds != UNBOUNDED,
        }
        return " + ".join([site.kind, *filter(links.get, links)]) + ", fused"
    if isinstance(site, Convolution):
        return "conv" if site.kernel_form(stored) else "conv in plain JAX, dequantized"
    if not piece.exact or (isinstance(site, Lookup) and site.view is not piece):
        return f"{site.kind}, dequantized: which part is used is not known when tracing"
    if site.place(piece, weight) is None:
        return f"{site.kind}, dequantized: stored for other contracted axes"
    if isinstance(site, Lookup):
        return site.kind
    matrices = jax.eval_shape(lambda q: q.matrices(), leaf)
    kernel = kernels.matmul_kernel_name(matrices, weight.activations, site in plan.static.inputs)
    return f"matmul ({kernel})"
