"""Finds a decoding step's attention products, and the caches behind their operands."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from jaxquant._compat import type_of
from jaxquant.kernels.attention import Heads, in_place
from jaxquant.transform.follow import follow
from jaxquant.transform.sites.matmul import dims_by_role
from jaxquant.transform.views import Piece, Unfollowable

# With more rows or wider heads, or a smaller cache, XLA's own product is as fast.
MOST_ROWS, WIDEST_HEAD, SMALLEST_CACHE = 8, 256, 2**12

_DTYPES = (jnp.float32, jnp.bfloat16)
_MOVES = ("broadcast_in_dim", "reshape", "slice", "squeeze", "transpose")

Makers = Mapping[Any, JaxprEqn]


@dataclass(frozen=True)
class CachedProduct:
    """The variables that the kernel reads in place of the equation's operands."""

    x: Any
    cache: Any
    scale: Any
    heads: Heads

    def run(self, product: Array, read: Callable[[Any], Array]) -> Array:
        scale = self.scale and read(self.scale)
        return in_place(product, read(self.x), read(self.cache), scale, self.heads)


def find_attention(eqn: JaxprEqn, makers: Makers) -> CachedProduct | None:
    """For a `dot_general` without weights. `makers` has the equation that made each variable."""
    types = [type_of(var) for var in (*eqn.invars, *eqn.outvars)]
    if not all(map(_suits, types)) or eqn.params["preferred_element_type"] not in (None, *_DTYPES):
        return None
    side = int(types[1].size >= types[0].size)
    stack, contract, output = dims_by_role(eqn, side)
    x_stack, x_contract, rows = dims_by_role(eqn, 1 - side)
    is_few = math.prod(types[1 - side].shape[dim] for dim in rows) <= MOST_ROWS
    if not (stack and is_few and types[side].size >= SMALLEST_CACHE):
        return None

    cache, scale, piece = _origin(eqn.invars[side], makers)
    if isinstance(cache, Literal):
        return None
    summed, kept = _positions(piece, contract), _positions(piece, output)
    sums_width = _stride(summed) == 1
    across, along = (kept, summed) if sums_width else (summed, kept)
    first = sum(axis.stride * axis.positions[0] for axis in piece.fixed) + across[0] + along[0]
    starts, stride = _positions(piece, stack) + first, _stride(across)
    if _stride(along) != 1 or len(along) > WIDEST_HEAD or stride is None:
        return None
    scaled = type_of(cache).shape[-1]
    if scale is not None and (stride % scaled or (starts % scaled + len(along) > scaled).any()):
        return None
    place = tuple(starts.tolist()), len(across), stride, len(along), sums_width
    heads = Heads(*place, (*x_stack, *rows, *x_contract), rows_last=side == 0)
    return CachedProduct(eqn.invars[1 - side], cache, scale, heads)


def _suits(aval: Any) -> bool:
    is_known = all(isinstance(size, int) for size in aval.shape)
    is_whole = not aval.sharding.mesh.explicit_axes
    return is_known and is_whole and aval.dtype in _DTYPES and 0 < aval.size < 2**31


def _origin(var: Any, makers: Makers) -> tuple[Any, Any, Piece]:
    """The array that a value only rearranges, its scales if it holds codes, and where each is."""
    eqn = _maker(var, makers)
    if eqn and _keeps_values(eqn) and _suits(type_of(eqn.invars[0])):
        cache, scale, piece = _origin(eqn.invars[0], makers)
        try:
            (moved,) = follow(eqn, [piece], None)
            assert isinstance(moved, Piece)
            return cache, scale, moved
        except Unfollowable:
            pass
    cache, scale = _codes_and_scale(var, makers) or (var, None)
    return cache, scale, Piece.whole(0, type_of(var).shape)


def _keeps_values(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "convert_element_type":
        return type_of(eqn.outvars[0]).dtype == jnp.float32
    return eqn.primitive.name in _MOVES


def _codes_and_scale(var: Any, makers: Makers) -> tuple[Any, Any] | None:
    """Matches `KVCache.read`: int8 codes as float32, times a scale for each vector, then a cast."""
    product = _maker(var, makers)
    if product and product.primitive.name == "convert_element_type":
        product = _maker(product.invars[0], makers)
    if not product or product.primitive.name != "mul":
        return None
    cast, scale = _maker(product.invars[0], makers), product.invars[1]
    if not cast or cast.primitive.name != "convert_element_type":
        return None
    codes, shape = type_of(cast.invars[0]), type_of(var).shape
    found = codes.dtype, codes.shape, type_of(scale).dtype, type_of(scale).shape
    is_cache = found == (jnp.int8, shape, jnp.float32, (*shape[:-1], 1))
    return (cast.invars[0], scale) if is_cache else None


def _maker(var: Any, makers: Makers) -> JaxprEqn | None:
    return None if isinstance(var, Literal) else makers.get(var)


def _positions(piece: Piece, dims: list[int]) -> np.ndarray:
    """The flat positions that some dimensions run over, in order."""
    positions = np.zeros(1, int)
    for axis in (axis for dim in dims for axis in piece.dims[dim]):
        positions = np.add.outer(positions, axis.stride * np.array(axis.positions)).ravel()
    return positions


def _stride(positions: np.ndarray) -> int | None:
    """The step between two or more positions, if it is always the same."""
    steps = np.unique(np.diff(positions))
    return int(steps[0]) if len(steps) == 1 else None
