"""What is planned for one scope of a static recipe."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from jax.extend.core import Literal

from jaxquant._compat import open_jaxpr
from jaxquant.arrays import Spec
from jaxquant.scale_table import ScaleAlgo
from jaxquant.transform.sites import Site
from jaxquant.transform.sites.base import Form
from jaxquant.transform.walk import Scope

Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Static:
    """A value's kept range: one for each layer, if its site picks from a stack of them.

    Attributes:
        algo: The scale table's entry, if the recipe has a table.
        sources: If any, it has no range of its own, but takes the widest of these.
    """

    name: str
    spec: Spec
    layers: tuple[tuple[Hashable, int], ...]
    algo: ScaleAlgo | None = None
    sources: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.layers)

    @property
    def identity(self) -> Hashable:
        """Equal for those that round to the same codes."""
        return self.sources or (self.name,), self.spec

    def passed_on(self) -> "Static":
        return replace(self, sources=self.sources or (self.name,))


@dataclass
class Chain:
    """A site or a pooling, and the equations after it that fold into its epilogue.

    Attributes:
        affine: Each step's primitive, its per-channel operand, and whether that is on the left.
        form: How it runs as one kernel, if it does.
        is_fusable: Whether it does, or would with its weight stored.
    """

    positions: list[int]
    x: Any
    result: Any
    site: Site | None = None
    affine: list[tuple[str, Any, bool]] = field(default_factory=list)
    residual: Any = None
    bounds: Bounds = UNBOUNDED
    form: Form | None = None
    is_fusable: bool = False


class Flow:
    """The variables of one scope.

    Attributes:
        data: Those that depend on more than the weights.
        chains: By the position of their last equation.
        starts: The same, by that of their first.
        fused: Those that run as one kernel, by each of their positions.
        points: Those that are rounded where they are made.
        on_grid: Those, and the ones that only rearrange them.
        wanted: Those whose codes a fused chain reads, with the range it wants them in.
    """

    def __init__(self, scope: Scope, data_inputs: list[bool]) -> None:
        self.scope, (self.jaxpr, _) = scope, open_jaxpr(scope.jaxpr)
        self.data = {var for var, is_data in zip(self.jaxpr.invars, data_inputs) if is_data}
        self.makers: dict[Any, Any] = {}
        self.readers: dict[Any, list[int | None]] = defaultdict(list)
        for position, eqn in enumerate(self.jaxpr.eqns):
            for var in variables(eqn.invars):
                self.readers[var].append(position)
            self.makers.update(dict.fromkeys(eqn.outvars, eqn))
            if position in scope.sites or self.data.intersection(variables(eqn.invars)):
                self.data.update(eqn.outvars)
        for var in variables(self.jaxpr.outvars):
            self.readers[var].append(None)
        self.chains: dict[int, Chain] = {}
        self.starts: dict[int | None, Chain] = {}
        self.fused: dict[int, Chain] = {}
        self.points: dict[Any, Static] = {}
        self.on_grid: dict[Any, Static] = {}
        self.wanted: dict[Any, Static] = {}

    def only_reader(self, var: Any) -> Any:
        """The equation that reads a variable, if nothing else does."""
        (position, *others) = self.readers[var] or [None]
        return None if others or position is None else self.jaxpr.eqns[position]

    def is_data(self, var: Any) -> bool:
        return not isinstance(var, Literal) and var in self.data


def variables(atoms: Any) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
