"""Gives each static site a range, and finds the chains that run as one kernel."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jaxquant._compat import type_of
from jaxquant.arrays import Spec
from jaxquant.ranges.range import as_range
from jaxquant.recipe import Recipe
from jaxquant.scale_table import ScaleAlgo
from jaxquant.transform.control import Cond, Loop
from jaxquant.transform.sites import Lookup, Site, Weight
from jaxquant.transform.sites.base import Form
from jaxquant.transform.static.chains import POOLS, extend, pool_form
from jaxquant.transform.static.flow import Chain, Flow, Static
from jaxquant.transform.static.table import TablePlanner
from jaxquant.transform.tracking import Controls
from jaxquant.transform.walk import Scope


class Planner:
    """Plans every scope under a root.

    Attributes:
        inputs: The range of each site's activations.
        kept: The ranges that are kept, by name.
        open: Those that this call cannot use, and why. See `Range.weight`.
        notes: What a scale table leaves float, and why.
        partners: The pairs of a recurrent cell's weights that share their scales.
    """

    def __init__(self, recipe: Recipe, weights: Mapping[int, Weight]) -> None:
        self.recipe, self.weights = recipe, weights
        self.flows: dict[tuple[int, ...], Flow] = {}
        self.inputs: dict[Site, Static] = {}
        self.kept: dict[str, Static] = {}
        self.open: dict[str, str] = {}
        self.notes: list[str] = []
        self.partners: list[tuple[int, int]] = []
        self._inputs_by_value: dict[Any, Static] = {}
        self._uses = Counter[str]()
        # The ranges of sites in branches, which observers may never have seen run.
        self._conditional: set[str] = set()

    def plan(self, root: Scope, data: list[bool], controls: Controls) -> None:
        """`data` says which of the inputs depend on data."""
        self._name_ranges(root, data, [False] * len(data))
        self._find_open(controls)
        for flow in self.flows.values():
            for chain in flow.chains.values():
                self._fuse(flow, chain)

    def in_use(self) -> list[Static]:
        return [static for name, static in self.kept.items() if name not in self.open]

    def is_open(self, static: Static) -> bool:
        return any(name in self.open for name in static.passed_on().sources)

    def is_conditional(self, static: Static) -> bool:
        return not self._conditional.isdisjoint(static.passed_on().sources)

    def is_codable(self, static: Static) -> bool:
        """Whether the layer kernel reads and writes its codes, for which it must be known ahead."""
        is_known = not (self.is_open(static) or self.is_conditional(static))
        return is_known and static.spec.levels.fits_int8

    def between_layers(self) -> set[str]:
        """The ranges that no product's input takes."""
        taken = (name for static in self.inputs.values() for name in static.passed_on().sources)
        return set(self.kept).difference(taken)

    def _find_open(self, controls: Controls) -> None:
        given = controls.ranges or {}
        turns = Counter(map(_without_turn, given))
        for name in self.kept:
            held, needed = turns[_without_turn(name)], self._uses[_without_turn(name)]
            # Turns are only counted, so with another count there is no telling which is which.
            if held > needed or (0 < held < needed and not controls.starts_ranges):
                self.open[name] = f"ranges are for {held} uses of it, but this call has {needed}"
            elif name in given and as_range(given[name]).weight is None:
                self.open[name] = "calibration found no range that holds its values"

    def _name_ranges(self, scope: Scope, data: list[bool], carried: list[bool]) -> None:
        """`carried` says which of the inputs are a loop's state."""
        flow = self.flows[scope.path] = Flow(scope, data)
        self._find_chains(flow)
        state = {var for var, is_carried in zip(flow.jaxpr.invars, carried) if is_carried}
        if self.recipe.scale_table:
            TablePlanner(self, flow, state).plan()
        else:
            for site in scope.sites.values():
                self.range_input(flow, site, self.activations(site))

        for construct, scopes, _ in scope.constructs.values():
            operands, before = construct.eqn.invars, len(self.kept)
            carry = [
                isinstance(construct, Loop) and construct.is_carried(i)
                for i in range(len(operands))
            ]
            is_data = [is_carry or flow.is_data(var) for var, is_carry in zip(operands, carry)]
            is_state = [
                c or (flow.is_data(var) and var in state) for var, c in zip(operands, carry)
            ]
            for inner, (_, used) in zip(scopes, construct.bodies()):
                self._name_ranges(inner, [is_data[i] for i in used], [is_state[i] for i in used])
            if isinstance(construct, Cond):
                self._conditional.update(list(self.kept)[before:])

    def activations(self, site: Site) -> Spec | None:
        specs = (self.weights[piece.leaf].activations for piece in site.view.pieces())
        return None if isinstance(site, Lookup) else next(filter(None, specs), None)

    def path(self, site: Site) -> str:
        return self._weight(site).path

    def input_range(self, flow: Flow, chain: Chain) -> Static | None:
        return self.inputs.get(chain.site) if chain.site else flow.on_grid.get(chain.x)

    def keep(self, name: str, spec: Spec, layers: Any, algo: ScaleAlgo | None = None) -> Static:
        """A new range, named by a weight, an operation and a turn, which no shape changes."""
        self._uses[name] += 1
        name += f"#{self._uses[name]}" if self._uses[name] > 1 else ""
        self.kept[name] = Static(name, spec, tuple(layers), algo)
        return self.kept[name]

    def range_input(
        self, flow: Flow, site: Site, spec: Spec | None, algo: ScaleAlgo | None = None
    ) -> None:
        """Sites that read one value share its range, so that it is rounded once."""
        if spec is None:
            return
        layers = tuple(dict(site.view.indexed()).items())
        key = flow.scope.path, id(site.x), spec, layers
        if key in self._inputs_by_value:
            self.inputs[site] = self._inputs_by_value[key].passed_on()
            return
        static = self.keep(f"{self.path(site)}:{site.kind}", spec, layers, algo)
        self.inputs[site] = self._inputs_by_value[key] = static

    def _find_chains(self, flow: Flow) -> None:
        claimed: set[int] = set()
        # Backwards, so that of two branches the later takes their sum, when the other is ready.
        for position, eqn in reversed(list(enumerate(flow.jaxpr.eqns))):
            site = flow.scope.sites.get(position)
            if site and self.activations(site):
                chain = Chain([position], site.x, eqn.outvars[0], site)
                extend(chain, site.channel_axis(), flow, claimed)
            elif eqn.primitive.name in POOLS and flow.is_data(eqn.invars[0]):
                chain = Chain([position], eqn.invars[0], eqn.outvars[0])
            else:
                continue
            flow.chains[chain.positions[-1]] = flow.starts[position] = chain

    def _fuse(self, flow: Flow, chain: Chain) -> None:
        static = self.input_range(flow, chain)
        form = self._form(flow, chain, static)
        chain.is_fusable = form is not None
        if form and (chain.site is None or self._weight(chain.site).is_stored):
            chain.form = form
            flow.fused.update(dict.fromkeys(chain.positions, chain))
            if static and self.is_codable(static):
                flow.wanted.setdefault(chain.x, static)

    def _form(self, flow: Flow, chain: Chain, static: Static | None) -> Form | None:
        x, result = type_of(chain.x), type_of(chain.result)
        mesh = result.sharding.mesh
        is_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4
        if not (is_float and x.size and result.size) or mesh.explicit_axes:
            return None
        if chain.site is None:
            return pool_form(flow.jaxpr.eqns[chain.positions[0]])
        form = (
            chain.site.form(self._weight(chain.site))
            if static and self.is_codable(static)
            else None
        )
        # Where XLA partitions the program, the matmul runs by shard but the layer kernel cannot.
        is_partitioned = any(mesh.shape[name] > 1 for name in mesh.auto_axes)
        return None if form and form.is_dense and is_partitioned else form

    def _weight(self, site: Site) -> Weight:
        return self.weights[next(site.view.pieces()).leaf]


def _without_turn(name: str) -> str:
    return re.sub(r"#\d+$", "", name)
