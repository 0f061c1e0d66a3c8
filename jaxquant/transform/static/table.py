"""Applies the scale table, which rounds the values between layers too.

A value lies between layers if it has an origin: one layer's output, from which it follows element
by element. An add or multiply of two different origins joins layers. One inside an activation
function has a single origin, and a norm, a mask or a cell's state has none.

A stream that passes by norms stays float. No layer reads it as it is, so training lets a few of its
values grow to hundreds of times the rest, and no one scale can hold both.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxquant._compat import type_of
from jaxquant.arrays import Spec
from jaxquant.arrays.formats import Integer
from jaxquant.kernels.operands import UNBOUNDED
from jaxquant.scale_table import ScaleAlgo, scale_algo
from jaxquant.transform.control import inner_equations
from jaxquant.transform.fuse.capture import RESHAPES, clamp_bounds
from jaxquant.transform.fuse.chains import POOLS, Chain, find_chains
from jaxquant.transform.scope import Atom, Scope, variables
from jaxquant.transform.sites import ConvolutionSite, Site
from jaxquant.transform.static.points import StaticRange

if TYPE_CHECKING:
    from jaxquant.transform.static.planner import Planner

# The operations that pass their input's scale on, with their name and input in the table.
REARRANGE = {
    "transpose": ("transpose2", "X"),
    **dict.fromkeys(("slice", "split", "dynamic_slice"), ("slice", "Input")),
    **dict.fromkeys(RESHAPES, ("reshape2", "X")),
}
JOINS = {"add": "elementwise_add", "mul": "elementwise_mul", "dot_general": "matmul"}
GATES = {"logistic", "tanh"}
BEFORE_STATISTICS = ("convert_element_type", "square", "integer_pow", "abs")
MIXING = ("reduce", "cum", "dot", "conv_", "sort", "gather", "scatter", "scan", "while")


class TablePlanner:
    """Fills in one scope's points, and its sites' ranges."""

    def __init__(self, planner: "Planner", scope: Scope, state: set[Var]) -> None:
        self.planner, self.scope, self.state = planner, scope, state
        self.points = planner.points(scope)
        self.sites = [site for site in scope.sites.values() if planner.activations(site)]
        self.origins: dict[Atom, Atom] = {}
        self.gates: set[Atom] = set()
        self.streams = _streams(scope)
        self.latest = planner.path(self.sites[0]) if self.sites else "input"
        # In a scan over stacked weights, each layer has its own ranges.
        indexed = (item for site in self.sites for item in site.view.indexed())
        self.layers = {key: n for key, n in indexed if scope.is_inside(key)}.items()

    def plan(self) -> None:
        unstacked = (site for site in self.sites if not any(site.view.indexed()))
        if hidden := [site for site in unstacked if self._source(site.x) in self.state]:
            self._cell(hidden)
            return
        chains = [c for c in find_chains(self.scope, self.planner.is_layer) if c.site]
        starts, ends = ({chain.positions[i]: chain for chain in chains} for i in (0, -1))
        in_layers = set(self.scope.sites).union(*(chain.positions for chain in starts.values()))
        for position, eqn in enumerate(self.scope.eqns):
            if position in starts:
                self._layer_input(starts[position])
            if position in ends:
                self._layer_output(ends[position])
            elif position not in in_layers and set(map(_is_float, eqn.outvars)) == {True}:
                self._equation(eqn)

    def _cell(self, hidden: list[Site]) -> None:
        """A GRU or LSTM rounds only its input and hidden state."""
        columns = sum(type_of(site.eqn.outvars[0]).size for site in hidden)
        op = "fusion_lstm" if columns == 4 * type_of(hidden[0].x).size else "fusion_gru"
        leaves: dict[str, list[int]] = {"X": [], "Hidden": []}
        for site in self.sites:
            operand = "Hidden" if site in hidden else "X"
            leaves[operand] += [piece.leaf for piece in site.view.pieces()]
            if algo := self._algo(op, operand):
                self.planner.range_input(self.scope, site, self._spec(site.x, site), algo)
        if len(leaves["X"]) == len(leaves["Hidden"]):
            self.planner.partners += zip(leaves["X"], leaves["Hidden"])

    def _layer_input(self, chain: Chain) -> None:
        assert chain.site
        site, op = chain.site, _operation(chain.site)
        self.latest = self.planner.path(site)
        if algo := self._algo(op, "Input"):
            known, spec = self.points.on_grid.get(chain.x), self._spec(chain.x, site)
            if known and spec and known.spec.format == spec.format:
                self.planner.inputs[site] = known
            else:
                self.planner.range_input(self.scope, site, spec, algo)

    def _layer_output(self, chain: Chain) -> None:
        assert chain.site
        op, self.latest = _operation(chain.site), self.planner.path(chain.site)
        if chain.residual:
            entry = (op, "ResidualData") if op == "conv2d" else (JOINS["add"], "Y")
            self._round(chain.residual, *entry)
        self._round(chain.result, op, "Output" if op == "conv2d" else "Out")
        self.origins[chain.result] = chain.result

    def _equation(self, eqn: JaxprEqn) -> None:
        name, result = eqn.primitive.name, eqn.outvars[0]
        data = [var for var in variables(eqn.invars) if self.scope.is_data(var) and _is_float(var)]
        origins = [self.origins.get(var) for var in data]
        if not data:
            return
        if name in REARRANGE:
            for var in eqn.outvars:
                self._follow(var, data[0])
                if data[0] in self.points.on_grid and self._algo(*REARRANGE[name]):
                    self.points.on_grid[var] = self.points.on_grid[data[0]]
        elif name in POOLS:
            self._pool(eqn, data[0])
        elif name == "concatenate" and len(data) == len(eqn.invars) and any(origins):
            self._concatenate(data, result)
        elif name in JOINS and len(data) == 2 and self._joins_layers(name, data):
            self._round(data[0], JOINS[name], "X")
            self._round(data[1], JOINS[name], "Y")
            self._round(result, JOINS[name], "Out")
            self.origins[result] = result
        elif len(set(origins)) == 1 and not any(n.startswith(MIXING) for n in _primitives(eqn)):
            self._follow(result, data[0])
            if len(data) == 1 and _primitives(eqn) - {"jit", "custom_jvp_call"} <= GATES:
                self.gates.add(result)

    def _joins_layers(self, name: str, operands: list[Var]) -> bool:
        first, second = (self.origins.get(var) for var in operands)
        are_distinct = first is not None and second is not None and first is not second
        return name == "dot_general" or (are_distinct and not self.gates.issuperset(operands))

    def _pool(self, eqn: JaxprEqn, x: Var) -> None:
        result = eqn.outvars[0]
        if POOLS[eqn.primitive.name] == "sum":
            # The average, and not the sum, is in the input's range.
            division = self.scope.only_reader(result)
            if division is None or not self._is_average(eqn, division):
                self.planner.notes.append(f"A pooled sum after {self.latest} is left float.")
                return
            result = division.outvars[0]
        if (static := self._round(x, "pool2d", "X")) and self._algo("pool2d", "Out"):
            self.points.rounded[result] = self.points.on_grid[result] = static
        self.origins[eqn.outvars[0]] = result

    def _is_average(self, total: JaxprEqn, division: JaxprEqn) -> bool:
        """Whether a window's sum is divided by its size, or by the same sum over ones."""
        if division.primitive.name != "div" or division.invars[0] is not total.outvars[0]:
            return False
        divisor = self._constant_source(division.invars[1])
        if isinstance(divisor, Literal):
            return bool(np.all(divisor.val == math.prod(total.params["window_dimensions"])))
        count = self.scope.makers.get(divisor)
        if count is None or count.primitive is not total.primitive:
            return False
        ones = self._constant_source(count.invars[0])
        sizes = {math.prod(eqn.params["window_dimensions"]) for eqn in (total, count)}
        return len(sizes) == 1 and isinstance(ones, Literal) and bool(np.all(ones.val == 1))

    def _constant_source(self, var: Atom) -> Atom:
        """What a value only casts or broadcasts."""
        while not isinstance(var, Literal) and (eqn := self.scope.makers.get(var)):
            if eqn.primitive.name not in (*RESHAPES, "convert_element_type"):
                break
            var = eqn.invars[0]
        return var

    def _concatenate(self, parts: list[Var], result: Var) -> None:
        statics = [static for part in parts if (static := self._round(part, "concat", "X"))]
        if len(statics) == len(parts) and self._algo("concat", "Out"):
            spec = replace(statics[0].spec, symmetric=any(each.spec.symmetric for each in statics))
            sources = tuple(dict.fromkeys(name for each in statics for name in each.sources))
            widest = replace(statics[0], spec=spec, sources=sources)
            self.points.rounded[result] = self.points.on_grid[result] = widest
        self.origins[result] = result

    def _round(self, var: Var, op: str, operand: str) -> StaticRange | None:
        """Makes sure that a value is on a grid, if the table wants it to be."""
        algo, spec = self._algo(op, operand), self._spec(var)
        if algo is None or spec is None or var in self.streams:
            return None
        if var not in self.points.on_grid:
            static = self.planner.keep(f"{self.latest}:{op}.{operand}", spec, self.layers, algo)
            self.points.rounded[var], self.points.on_grid[var] = static, static.passed_on()
        return self.points.on_grid[var]

    def _follow(self, var: Var, source: Var) -> None:
        if source in self.origins:
            self.origins[var] = self.origins[source]

    def _algo(self, op: str, operand: str) -> ScaleAlgo | None:
        algo = scale_algo(op, operand, self.planner.recipe.scale_table)
        return None if algo is ScaleAlgo.NONE else algo

    def _spec(self, var: Atom, site: Site | None = None) -> Spec | None:
        """The recipe's format, but unsigned after a relu."""
        spec = self.planner.activations(site) if site else self.planner.recipe.activations
        eqn = (source := self._source(var, *POOLS)) and self.scope.makers.get(source)
        bounds = eqn and clamp_bounds(eqn, UNBOUNDED)
        is_unsigned = spec and bounds and bounds[0] >= 0 and isinstance(spec.levels, Integer)
        return replace(spec, symmetric=False) if spec and is_unsigned else spec

    def _source(self, var: Atom, *also: str) -> Var | None:
        """The data that `var` only rearranges or casts, or None if it holds no data."""
        passes = (*REARRANGE, "convert_element_type", *also)
        while isinstance(var, Var) and self.scope.is_data(var):
            eqn = self.scope.makers.get(var)
            if eqn is None or eqn.primitive.name not in passes:
                return var
            var = eqn.invars[0]
        return None


def _streams(scope: Scope) -> set[Var]:
    """The values that are both normalized and added to, and the sums that they go into."""

    def is_normalized(var: Var, steps: int) -> bool:
        readers = [scope.eqns[i] for i in scope.readers[var] if i is not None]
        return any(
            steps and is_normalized(eqn.outvars[0], steps - 1)
            if eqn.primitive.name in BEFORE_STATISTICS or eqn.invars == [var, var]
            else eqn.primitive.name == "reduce_sum" and type_of(var).ndim - 1 in eqn.params["axes"]
            for eqn in readers
        )

    streams: set[Var] = set()
    for eqn in scope.eqns:
        terms = variables(eqn.invars)
        is_join = eqn.primitive.name == "add" and all(map(scope.is_data, eqn.invars))
        if is_join and (found := [v for v in terms if v in streams or is_normalized(v, 2)]):
            streams.update(found, eqn.outvars)
    return streams


def _operation(site: Site) -> str:
    return "conv2d" if isinstance(site, ConvolutionSite) else "fc"


def _is_float(var: Atom) -> bool:
    return jnp.issubdtype(getattr(type_of(var), "dtype", int), jnp.floating)


def _primitives(eqn: JaxprEqn) -> set[str]:
    return {each.primitive.name for each in (eqn, *inner_equations(eqn))}
