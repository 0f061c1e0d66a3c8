"""One call of one jaxpr: who makes and reads each variable, and what was found in it."""

import enum
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxquant._compat import type_of
from jaxquant.transform.control import Construct
from jaxquant.transform.sites import Site
from jaxquant.transform.sites.base import gather_ones
from jaxquant.transform.views import Views

Atom = Var | Literal


class Source(enum.Flag):
    """What a value depends on."""

    CONSTANTS = 0
    WEIGHTS = enum.auto()
    # Scalars and vectors in the other arguments, which may be a model's statistics.
    VECTORS = enum.auto()
    DATA = enum.auto()
    SITES = enum.auto()


class Entered(NamedTuple):
    """A construct that is rebuilt, its bodies, and the views that go into them."""

    construct: Construct
    scopes: list["Scope"]
    views: Views


class Scope:
    """Identical calls share a jaxpr but not their weights, so each has a scope of its own.

    The tables that go by position hold only the equations that are not simply evaluated.

    Attributes:
        makers: The equation that makes each variable.
        made_at: That equation's position.
        readers: The positions of those that read it, with None for the scope's result.
        picks: Dynamic slices and gathers of weights, whose indices a site may need.
        of_weights: Equations that move weights, or compute with nothing else.
        results: The views of its results that are still views outside it.
    """

    def __init__(self, jaxpr: Jaxpr, path: tuple[int, ...], sources: Sequence[Source]) -> None:
        self.jaxpr, self.consts, self.path = jaxpr, jaxpr.consts, path
        self.eqns: list[JaxprEqn] = self.jaxpr.eqns
        self.sources: dict[Var, Source] = dict(zip(self.jaxpr.invars, sources))
        self.makers = {var: eqn for eqn in self.eqns for var in eqn.outvars}
        self.made_at = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self.readers: dict[Var, list[int | None]] = defaultdict(list)
        inputs = ((position, eqn.invars) for position, eqn in enumerate(self.eqns))
        for position, atoms in (*inputs, (None, self.jaxpr.outvars)):
            for var in variables(atoms):
                self.readers[var].append(position)
        self.sites: dict[int, Site] = {}
        self.constructs: dict[int, Entered] = {}
        self.picks: set[int] = set()
        self.of_weights: set[int] = set()
        self.results: Views = []

    def source(self, atom: Atom) -> Source:
        return Source.CONSTANTS if isinstance(atom, Literal) else self.sources.get(atom, Source(0))

    def is_data(self, atom: Atom) -> bool:
        """Whether it depends on more than weights and constants."""
        return bool(self.source(atom) & ~Source.WEIGHTS)

    def is_activation(self, atom: Atom) -> bool:
        """Whether it depends on more than those, scalars and vectors."""
        return bool(self.source(atom) & (Source.DATA | Source.SITES))

    def only_reader(self, var: Var) -> JaxprEqn | None:
        """The equation that reads a variable, if nothing else does."""
        (position, *others) = self.readers[var] or [None]
        return None if others or position is None else self.eqns[position]

    def live_positions(self) -> set[int]:
        """The positions of the equations that its results or its effects need."""
        live: set[int] = set()
        for position, eqn in reversed(list(enumerate(self.eqns))):
            readers = (reader for var in eqn.outvars for reader in self.readers.get(var, ()))
            if eqn.effects or any(reader is None or reader in live for reader in readers):
                live.add(position)
        return live

    def picked(self, position: int, starts: Sequence[Array]) -> dict[Hashable, Array]:
        """The indices of one of `picks`, by key, clamped as the equation clamps them."""
        eqn = self.eqns[position]
        shape = type_of(eqn.invars[0]).shape
        if eqn.primitive.name == "gather":
            sizes = [n if size == 1 else 1 for n, size in zip(shape, eqn.params["slice_sizes"])]
            numbers = jnp.arange(math.prod(sizes), dtype=jnp.int32).reshape(sizes)
            return {(*self.path, position): gather_ones(eqn, numbers, starts[0]).ravel()}
        clamped = map(_clamp, starts, shape)
        return {((*self.path, position), dim): index for dim, index in enumerate(clamped)}

    def is_inside(self, key: Any) -> bool:
        """Whether an index's key is that of a scan around this scope."""
        return key == self.path[: len(key)]

    def __bool__(self) -> bool:
        return bool(self.sites or self.constructs or self.picks or any(self.results))


def is_simple_array(atom: Atom) -> bool:
    """Whether it has a known shape with some elements, which no explicit mesh axes can split."""
    like = type_of(atom)
    is_known = all(isinstance(size, int) and size for size in getattr(like, "shape", [None]))
    return is_known and not like.sharding.mesh.explicit_axes


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _clamp(start: Array, size: int) -> Array:
    """As int32, since an index's own dtype may not hold the size."""
    start = jnp.asarray(start)
    return jnp.clip(start, 0, min(size - 1, jnp.iinfo(start.dtype).max)).astype(jnp.int32)
