"""Gives each static site a range."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from jaxquant.arrays import Spec
from jaxquant.ranges.range import as_range
from jaxquant.recipe import Recipe
from jaxquant.scale_table import ScaleAlgo
from jaxquant.transform.control import Cond, Loop
from jaxquant.transform.scope import Scope
from jaxquant.transform.sites import LookupSite, Site, Weight
from jaxquant.transform.static.points import Points, StaticRange
from jaxquant.transform.static.table import TablePlanner
from jaxquant.transform.tracking import Controls


class Planner:
    """Decides which values in a jaxpr keep a range, and names those ranges.

    Attributes:
        by_scope: For the path of each scope, the values between layers that are rounded.
        inputs: The range of each site's activations.
        kept: The ranges that are kept, by name.
        open: The names of those that this call cannot use, with the reason. See `Range.weight`.
        notes: What a scale table leaves float, and why.
        partners: The pairs of a recurrent cell's weights that share their scales.
    """

    def __init__(self, recipe: Recipe, weights: Mapping[int, Weight]) -> None:
        self.recipe, self.weights = recipe, weights
        self.by_scope: dict[tuple[int, ...], Points] = {}
        self.inputs: dict[Site, StaticRange] = {}
        self.kept: dict[str, StaticRange] = {}
        self.open: dict[str, str] = {}
        self.notes: list[str] = []
        self.partners: list[tuple[int, int]] = []
        self._inputs_by_value: dict[Hashable, StaticRange] = {}
        self._uses = Counter[str]()
        # The ranges of sites in branches, which observers may never have seen run.
        self._conditional: set[str] = set()

    def plan(self, root: Scope, controls: Controls) -> None:
        self._name_ranges(root, [])
        self._find_open(controls)

    def points(self, scope: Scope) -> Points:
        return self.by_scope.setdefault(scope.path, Points())

    def in_use(self) -> list[StaticRange]:
        return [static for name, static in self.kept.items() if name not in self.open]

    def is_open(self, static: StaticRange) -> bool:
        return any(name in self.open for name in static.passed_on().sources)

    def is_conditional(self, static: StaticRange) -> bool:
        return not self._conditional.isdisjoint(static.passed_on().sources)

    def is_known_ahead(self, static: StaticRange) -> bool:
        """Whether it never takes the extremes of the values that it rounds."""
        return not (self.is_open(static) or self.is_conditional(static))

    def between_layers(self) -> set[str]:
        """The ranges that no product's input takes."""
        taken = (name for static in self.inputs.values() for name in static.passed_on().sources)
        return set(self.kept).difference(taken)

    def _find_open(self, controls: Controls) -> None:
        given = controls.ranges or {}
        turns = Counter(map(_without_turn, given))
        for name in self.kept:
            held, needed = turns[_without_turn(name)], self._uses[_without_turn(name)]
            # Uses are told apart only by number, so with another count none can be matched.
            if held > needed or (0 < held < needed and not controls.starts_ranges):
                self.open[name] = f"ranges are for {held} uses of it, but this call has {needed}"
            elif name in given and as_range(given[name]).weight is None:
                self.open[name] = "calibration found no range that holds its values"

    def _name_ranges(self, scope: Scope, carried: list[bool]) -> None:
        """Plans a scope and those inside it. `carried` says which inputs are a loop's state."""
        state = {var for var, is_carried in zip(scope.jaxpr.invars, carried) if is_carried}
        if self.recipe.scale_table:
            TablePlanner(self, scope, state).plan()
        else:
            for site in scope.sites.values():
                self.range_input(scope, site, self.activations(site))

        for construct, scopes, _ in scope.constructs.values():
            loop, before = construct if isinstance(construct, Loop) else None, len(self.kept)
            is_state = [
                bool(loop and loop.is_carried(i)) or (scope.is_data(var) and var in state)
                for i, var in enumerate(construct.eqn.invars)
            ]
            for inner, (_, used) in zip(scopes, construct.bodies()):
                self._name_ranges(inner, [is_state[i] for i in used])
            if isinstance(construct, Cond):
                self._conditional.update(list(self.kept)[before:])

    def activations(self, site: Site) -> Spec | None:
        specs = (self.weights[piece.leaf].activations for piece in site.view.pieces())
        return None if isinstance(site, LookupSite) else next(filter(None, specs), None)

    def is_layer(self, site: Site) -> bool:
        """Whether a chain may follow it. A scale table has only layers with rounded inputs."""
        if isinstance(site, LookupSite) or self.weights[site.leaf].spec is None:
            return bool(self.activations(site))
        return not self.recipe.scale_table or bool(self.activations(site))

    def path(self, site: Site) -> str:
        return self.weights[site.leaf].path

    def keep(
        self,
        name: str,
        spec: Spec,
        layers: Iterable[tuple[Hashable, int]],
        algo: ScaleAlgo | None = None,
    ) -> StaticRange:
        """Adds a range. A repeated name gets the number of its turn, which no shape changes."""
        self._uses[name] += 1
        name += f"#{self._uses[name]}" if self._uses[name] > 1 else ""
        self.kept[name] = StaticRange(name, spec, tuple(layers), algo)
        return self.kept[name]

    def range_input(
        self, scope: Scope, site: Site, spec: Spec | None, algo: ScaleAlgo | None = None
    ) -> None:
        """Gives a site's input a range. Sites that read one value share one, and round it once."""
        if spec is None:
            return
        layers = tuple(dict(site.view.indexed()).items())
        key = scope.path, id(site.x), spec, layers
        if key in self._inputs_by_value:
            self.inputs[site] = self._inputs_by_value[key].passed_on()
            return
        static = self.keep(f"{self.path(site)}:{site.kind}", spec, layers, algo)
        self.inputs[site] = self._inputs_by_value[key] = static


def _without_turn(name: str) -> str:
    return re.sub(r"#\d+$", "", name)
