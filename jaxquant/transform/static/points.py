"""The ranges of a static recipe, and the values that are rounded to them."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from jax.extend.core import Var

from jaxquant.arrays import Spec
from jaxquant.scale_table import ScaleAlgo


@dataclass(frozen=True)
class StaticRange:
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

    def passed_on(self) -> "StaticRange":
        return replace(self, sources=self.sources or (self.name,))


@dataclass
class Points:
    """The values of one scope that a scale table rounds.

    Attributes:
        rounded: Those that are rounded where they are made.
        on_grid: Those, and the ones that only rearrange them.
    """

    rounded: dict[Var, StaticRange] = field(default_factory=dict)
    on_grid: dict[Var, StaticRange] = field(default_factory=dict)
