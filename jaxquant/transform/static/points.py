"""The ranges of a static recipe, and the values that are rounded to them."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from jax.extend.core import Var

from jaxquant.arrays import Spec
from jaxquant.scale_table import ScaleAlgo


@dataclass(frozen=True)
class StaticRange:
    """The range that a value is rounded to.

    Attributes:
        name: Its key in `ranges`.
        spec: The value's format.
        layers: The key and size of each stack of layers that its site picks from. Each layer has
            its own bounds.
        algo: The scale table's entry, if the recipe has a table.
        sources: If there are any, it has no bounds of its own, but takes the widest of theirs.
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
        """A key that is equal for ranges that round to the same codes."""
        return self.sources or (self.name,), self.spec

    def passed_on(self) -> "StaticRange":
        """The same range for another value, which uses its bounds and does not update them."""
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
