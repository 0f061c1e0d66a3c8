"""Finds the bias, inference batch norm, residual add and relu that follow a site.

Each link must be the only reader of the one before. So batch norm in training, which also reads
its input for the statistics, ends a chain.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxquant._compat import type_of
from jaxquant.kernels.operands import UNBOUNDED, Bounds
from jaxquant.kernels.window import Window
from jaxquant.transform.fuse.capture import RESHAPES, Captured, clamp_bounds, find_after, is_float
from jaxquant.transform.scope import Atom, Scope
from jaxquant.transform.sites import Site
from jaxquant.transform.sites.base import ProductForm

POOLS = {"reduce_window_max": "max", "reduce_window_sum": "sum"}


class Link(NamedTuple):
    """A primitive that scales or shifts each channel, its operand, and that one's side."""

    operation: str
    term: Atom
    is_left: bool


@dataclass
class Chain:
    """A site or a pooling, and the equations after it that its product can run.

    Attributes:
        positions: Those of its equations, in order.
        order: How the first result's axes are moved at once, as `vmap` moves those of `w @ x`.
        after: The program of those that come after the clamp.
    """

    positions: list[int]
    x: Var
    result: Var
    site: Site | None = None
    affine: list[Link] = field(default_factory=list)
    residual: Var | None = None
    bounds: Bounds = UNBOUNDED
    after: Captured | None = None
    order: tuple[int, ...] = ()

    def is_by_channel(self, atom: Atom) -> bool:
        """Whether a value that broadcasts to the result is a scalar, or one for each channel."""
        assert self.site
        product, channels = type_of(self.site.eqn.outvars[0]).shape, self.site.output_axes()
        # A chain's reshapes only add and drop axes of size one.
        axes = (axis for axis in self.order or range(len(product)) if product[axis] != 1)
        sizes = (product[axis] if axis in channels else 1 for axis in axes)
        shape = tuple(1 if n == 1 else next(sizes) for n in type_of(self.result).shape)
        return type_of(atom).size == 1 or type_of(atom).shape == shape


def find_chains(
    scope: Scope, is_layer: Callable[[Site], object], programs_avoid: set[Var] | None = None
) -> list[Chain]:
    """A chain for each site that `is_layer`, and for each pooling.

    Given `programs_avoid`, chains go on with a program, but never through one of those values.
    """
    chains, taken = [], set(scope.sites)
    # Backwards, so that of two branches the later takes their sum, when the other is ready.
    for position, eqn in reversed(list(enumerate(scope.eqns))):
        site = scope.sites.get(position)
        if site and is_layer(site):
            chains.append(follow_site(scope, position, taken))
        elif eqn.primitive.name in POOLS and scope.is_data(eqn.invars[0]):
            chains.append(Chain([position], eqn.invars[0], eqn.outvars[0]))  # type: ignore[arg-type]

    def is_free(position: int) -> bool:
        return position not in taken and position not in reading_avoided

    reading_avoided = {at for var in programs_avoid or () for at in scope.readers[var]}
    for chain in chains if programs_avoid is not None else ():
        if chain.site and (found := find_after(scope, chain.result, chain.is_by_channel, is_free)):
            positions, chain.after = found
            chain.positions += positions
            chain.result = scope.eqns[positions[-1]].outvars[0]
            taken.update(positions)
    return chains


def follow_site(scope: Scope, position: int, taken: set[int]) -> Chain:
    """The site's longest chain with no program. Its positions are added to those `taken`."""
    site = scope.sites[position]
    chain = Chain([position], site.x, site.eqn.outvars[0], site)
    while site.output_axes() and len(readers := scope.readers[chain.result]) == 1:
        (reader,) = readers
        if reader is None or reader in taken or not _absorb(chain, scope.eqns[reader], scope):
            break
        chain.positions.append(reader)
        chain.result = scope.eqns[reader].outvars[0]
        taken.add(reader)
    return chain


def _absorb(chain: Chain, eqn: JaxprEqn, scope: Scope) -> bool:
    """Adds an equation to the chain's links, if it fits there."""
    if len(eqn.outvars) != 1 or not is_float(eqn.outvars[0]):
        return False
    name, shape, made = (
        eqn.primitive.name,
        type_of(chain.result).shape,
        type_of(eqn.outvars[0]).shape,
    )
    if name == "transpose" and len(chain.positions) == 1:
        chain.order = tuple(map(int, eqn.params["permutation"]))
        return True
    if name in RESHAPES:
        keeps_order = name != "reshape" or eqn.params["dimensions"] is None
        return keeps_order and [n for n in shape if n != 1] == [n for n in made if n != 1]
    if made != shape or name == "convert_element_type":
        return made == shape
    if bounds := clamp_bounds(eqn, chain.bounds):
        chain.bounds = bounds
        return True
    if name not in ("add", "sub", "mul", "div") or chain.residual or chain.bounds != UNBOUNDED:
        return False
    is_left = eqn.invars[1] is chain.result
    other = eqn.invars[0 if is_left else 1]
    # A batch of one has the shape of a constant, but the same links must follow at every size.
    if scope.is_activation(other):
        chain.residual = other if name == "add" and type_of(other).shape == shape else None  # type: ignore
        return chain.residual is not None
    if not chain.is_by_channel(other) or (name == "div" and is_left):
        return False
    chain.affine.append(Link(name, other, is_left))
    return True


def pool_form(eqn: JaxprEqn) -> ProductForm | None:
    """How a pooling runs as a product, if it is over one or two axes of images."""
    p, shape = eqn.params, type_of(eqn.invars[0]).shape
    parts = p["window_dimensions"], p["window_strides"], p["window_dilation"], p["padding"]
    still = [i for i, axis in enumerate(zip(*parts)) if axis == (1, 1, 1, (0, 0))]
    is_image = len(shape) in (3, 4) and len(still) >= 2 and still[0] == 0
    if not is_image or set(p["base_dilation"]) != {1}:
        return None
    moving = [i for i in range(1, len(shape)) if i != still[-1]]
    order = (0, *moving, still[-1])
    size, strides, dilation, padding = ([part[i] for i in moving] for part in parts)
    window = Window.over(POOLS[eqn.primitive.name], size, strides, dilation, padding)
    return ProductForm(window, order, order, 1)
