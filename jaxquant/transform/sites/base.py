"""What all kinds of site share."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxquant._compat import bind_params, scope_names, under_trace_settings
from jaxquant.arrays import Layout, QArray, Role, Spec
from jaxquant.arrays.rounding import Grid
from jaxquant.kernels.window import Window
from jaxquant.ranges import Range
from jaxquant.transform.placement import Placement, layout_for
from jaxquant.transform.views import Piece, View

MISSING = -1
UNROTATED_GROUP = 32


@dataclass(frozen=True)
class Weight:
    """What the plan decided for a leaf that reaches a site. A `spec` of None leaves it float."""

    path: str
    spec: Spec | None
    activations: Spec | None
    layout: Layout
    # Whether the caller passed it as a QArray. If not, it is being trained.
    is_stored: bool
    has_adapter: bool = False
    has_basis: bool = False
    # Whether the recipe counts on a rotation for inputs that find their scales in each call.
    rotates_inputs: bool = False
    # The leaf with which it shares each column's scale.
    partner: int | None = None
    # The leaves that hold its learned range, if it is a weight of a quantized call inside this one.
    bounds: tuple[int, int] | None = None

    def without_basis(self) -> "Weight":
        """For inputs that the recipe meant to rotate, but that are rounded as they are.

        With one scale a row their outliers would drown the rest, so they get groups.
        """
        spec = self.activations
        if not (self.rotates_inputs and spec) or spec.group_size or spec.per_tensor:
            return self
        return replace(self, activations=replace(spec, group_size=UNROTATED_GROUP))

    def renumbered(self, places: Mapping[int, int]) -> "Weight":
        """With the leaves that it names at other positions, and without those that have none."""
        lower, upper = (places.get(i) for i in self.bounds or (MISSING, MISSING))
        bounds = None if lower is None or upper is None else (lower, upper)
        partner = None if self.partner is None else places.get(self.partner)
        return replace(self, partner=partner, bounds=bounds)


@dataclass
class Context:
    """What a site reads while a plan runs. Weights and their codes go by leaf position."""

    weights: Mapping[int, Weight]
    codes: Mapping[int, QArray]
    indices: Mapping[Hashable, Array]
    # The site's range, if it is static.
    range: Range | None
    # The format of the backward pass, which is quantized if there is a seed for its rounding.
    gradients: Spec | None
    seed: Array | None

    def grid(self, spec: Spec | None) -> Grid | None:
        return self.range.grid(spec) if self.range and spec else None


@dataclass(frozen=True)
class ProductForm:
    """How an equation is one whole product.

    Attributes:
        x_order: The axes of its input, as the product orders them. Rows come first.
        y_order: Likewise for its result.
        row_axes: How many of those are rows.
    """

    window: Window | None
    x_order: tuple[int, ...]
    y_order: tuple[int, ...]
    row_axes: int
    placement: Placement | None = None

    @property
    def has_leading_rows(self) -> bool:
        """Whether the rows are the first axes of both the input and the result."""
        rows = tuple(range(self.row_axes))
        return self.x_order[: self.row_axes] == self.y_order[: self.row_axes] == rows

    def to_kernel(self, x: Array, order: tuple[int, ...]) -> Array:
        """As `[batch, row, channel]`, or as images under a window."""
        x = jnp.transpose(x, order)
        if self.window:
            return x.reshape(1, x.shape[0], *[1] * (4 - x.ndim), *x.shape[1:])
        return x.reshape(
            1, math.prod(x.shape[: self.row_axes]), math.prod(x.shape[self.row_axes :])
        )

    def from_kernel(self, y: Array, shape: tuple[int, ...]) -> Array:
        return y.reshape([shape[i] for i in self.y_order]).transpose(np.argsort(self.y_order))


@dataclass(frozen=True, eq=False)
class Site:
    """An equation with a weight for an operand.

    Attributes:
        operand: Which one that is.
        roles: What each of its dimensions is to the operation.
    """

    eqn: JaxprEqn
    operand: int
    view: View
    roles: tuple[Role, ...]

    kind: ClassVar[str]

    @classmethod
    def candidates(cls, eqn: JaxprEqn) -> Mapping[int, tuple[Role, ...]]:
        """The operands that could be the weight, the likeliest first, with their roles."""
        raise NotImplementedError

    def run(self, context: Context, operands: Sequence[Any]) -> Array:
        """The equation's result. Weights among `operands` have their dequantized values."""
        raise NotImplementedError

    @property
    def x(self) -> Any:
        """The variable of a product's other operand."""
        return self.eqn.invars[1 - self.operand]

    @property
    def leaf(self) -> int:
        """The position of its weight, or of the first if it has several."""
        return next(self.view.pieces()).leaf

    @property
    def is_precise(self) -> bool:
        """Whether a product asks for all of float32's precision."""
        asked = set(np.ravel(self.eqn.params["precision"]))
        return bool(asked & {lax.Precision.HIGHEST, lax.DotAlgorithmPreset.F32_F32_F32})

    def layout(self, piece: Piece, shape: tuple[int, ...]) -> Layout:
        """How to store a weight of this shape for this use."""
        return layout_for(piece, self.roles, shape)

    def output_axes(self) -> Sequence[int]:
        """The axes of the result that run over the weight's outputs."""
        return ()

    def channel_axis(self) -> int | None:
        """The one such axis, if there is just one."""
        return axes[0] if len(axes := self.output_axes()) == 1 else None

    def form(self, weight: Weight) -> ProductForm | None:
        """How it multiplies by the whole of one stored matrix, if it does."""
        return None

    def place(self, piece: Piece, weight: Weight) -> Placement | None:
        """Where the piece's codes are, or None if the site must use its dequantized values."""
        return Placement.find(piece, self.roles, weight.layout) if weight.spec else None


def labelled(*leaves: int, is_fused: bool = False) -> AbstractContextManager[None]:
    """Names the products of a weight or of siblings, for profilers and for `report`."""
    return jax.named_scope(f"weight[{','.join(map(str, leaves))}]{' fused' * is_fused}")


def label_of(eqn: JaxprEqn) -> tuple[list[int], bool] | None:
    """The arguments of the `labelled` that an equation was traced in."""
    found = re.search(r"weight\[([\d,]+)]( fused)?\)*$", scope_names(eqn))
    return found and ([*map(int, found[1].split(","))], bool(found[2]))


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    """Evaluates an equation unchanged."""
    return eqn.primitive.bind(*operands, **bind_params(eqn))


def gather_ones(eqn: JaxprEqn, table: Array, indices: Array) -> Array:
    """A gather's choices from integers, of one element each, or `MISSING` where it would fill."""
    numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    return lax.gather(table, indices, numbers, (1,) * table.ndim, mode=mode, fill_value=MISSING)


def evaluate(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """`bind` in the equation's own context, with a list even for one result."""
    with under_trace_settings(eqn):
        results = bind(eqn, operands)
    return results if eqn.primitive.multiple_results else [results]
