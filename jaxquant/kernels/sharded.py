"""The matmul in a program that XLA spreads over devices."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import QUAD, pad_to_multiple
from jaxquant.arrays.rounding import fit_grid
from jaxquant.arrays.sharding import can_split_depth, cuts_groups, device_count, read_splits
from jaxquant.kernels import plain
from jaxquant.kernels.settings import Settings
from jaxquant.ops.numerics import largest_magnitude


@dataclass(frozen=True)
class _Split:
    """The mesh axes that split each axis of a product. Over the others, codes are gathered."""

    mesh: Any = None
    batch: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()
    tiles: tuple[str, ...] = ()
    depth: tuple[str, ...] = ()

    @classmethod
    def choose(cls, x: Any, y: Any, weights: Matrices, how: Settings) -> "_Split":
        """Keeps the codes where they are, unless the rows of `x` and `y` need the same axes."""
        mesh, (x_split, y_split, codes) = read_splits([x, y, weights.codes])
        free = set(mesh.axis_names)

        def claim(names: Any, size: int, suits: Any = lambda shards: True) -> tuple[str, ...]:
            kept: tuple[str, ...] = ()
            for name in names:
                shards = device_count(mesh, (*kept, name))
                if name in free and size % shards == 0 and suits(shards):
                    kept += (name,)
                    free.remove(name)
            return kept

        def suits_depth(shards: int) -> bool:
            spec = None if how.is_static else how.activations
            if spec and spec.group_length(weights.depth) == weights.depth:
                can_round = spec.symmetric and not spec.search and not spec.levels.group_size
            else:
                can_round = not spec or not cuts_groups(spec, weights.depth, shards)
            return can_round and can_split_depth(weights.spec, weights.depth, shards)

        batch = claim(codes[0] or x_split[0], x.shape[0])
        rows = claim([name for name in x_split[1] if name not in y_split[2]], x.shape[1])
        tiles = claim(codes[1], weights.codes.shape[1])
        return cls(mesh, batch, rows, tiles, claim(codes[2], weights.depth, suits_depth))

    def sharding(self, *axes: tuple[str, ...]) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def of_part(self, part: Any) -> NamedSharding:
        """Scales that a whole column or matrix shares are not split."""
        wanted = self.batch, self.tiles, self.depth
        return self.sharding(*(names if n > 1 else () for names, n in zip(wanted, part.shape)))

    def own(self, x: Array, weights: Matrices) -> tuple[Array, Matrices]:
        """The index for a device's block of the weights, and that block as matrices of its own."""
        count, tiles, _, line_bytes = weights.codes.shape
        depth = weights.depth // device_count(self.mesh, self.depth)
        index = jnp.arange(len(x), dtype=jnp.int32) % count
        return index, replace(weights, depth=depth, columns=tiles * line_bytes // QUAD)


def _on_shard(
    bind: Any, split: _Split, how: Settings, x: Array, table: Array, weights: Matrices
) -> Array:
    spec, scale = None if how.is_static else how.activations, None
    if split.depth and spec and spec.group_length(weights.depth) == weights.depth:
        # A row's scale depends on all of its shards. In units of it, the grid is static.
        x = x.astype(jnp.float32)
        peaks = lax.all_gather(largest_magnitude(x, (2,)), split.depth, axis=2, tiled=True)
        scale, zero = fit_grid(peaks, (2,), spec)
        x, how = x * (1 / scale), replace(how, is_static=True)
        table = jnp.broadcast_to(jnp.array([1, zero], jnp.float32), table.shape)
    index, weights = split.own(x, weights)
    parts, tree = jax.tree.flatten(weights)
    own = replace(how, tree=tree, dtype=jnp.dtype(jnp.float32) if split.depth else how.dtype)
    (y,) = bind(x, index, table, *parts, how=own)
    y = lax.psum(y if scale is None else y * scale, split.depth).astype(how.dtype)
    return y.reshape(*y.shape[:2], weights.codes.shape[1], -1)


def _transposed_on_shard(
    split: _Split, _: Settings, g: Array, __: Array, weights: Matrices
) -> Array:
    index, weights = split.own(g, weights)
    return lax.psum(plain.transposed(lax.collapse(g, 2), weights.take(index)), split.tiles)


def by_shard(bind: Any, x: Array, index: Array, table: Array, *parts: Array, how: Settings) -> list:
    """Has each device multiply by its own codes with `bind`, however XLA splits the operands.

    Left alone, XLA cannot use a tuned kernel, and it dequantizes weights before it gathers them.
    """
    weights = how.tree.unflatten(parts)
    if not x.size:
        return [jnp.zeros((*x.shape[:2], weights.columns), how.dtype)]
    y = _partitioned(partial(_on_shard, bind), x, index, table, weights, how)
    return [lax.collapse(y, 2)[..., : weights.columns]]


def transposed_by_shard(g: Array, index: Array, table: Array, *parts: Array, how: Settings) -> list:
    weights = how.tree.unflatten(parts)
    if not g.size:
        return [jnp.zeros((*g.shape[:2], weights.depth), g.dtype)]
    _, tiles, _, line_bytes = weights.codes.shape
    g = pad_to_multiple(g, 2, line_bytes // QUAD).reshape(*g.shape[:2], tiles, -1)
    return [_partitioned(_transposed_on_shard, g, index, table, weights, how)]


def _partitioned(
    on_shard: Any, x: Array, index: Array, table: Array, weights: Matrices, how: Settings
) -> Array:
    """The columns cross this call as `[tile, column]`, so that they split as the codes do."""
    count, transposed = len(weights.codes), on_shard is _transposed_on_shard
    if count > 1 and not (how.in_order and len(x) == count):  # Only these may have to travel.
        weights = weights.take(index)

    @custom_partitioning
    def product(x: Array, table: Array, weights: Matrices) -> Array:
        return on_shard(_Split(), how, x, table, weights)

    def partition(_: Any, given: Any, result: Any) -> Any:
        x, _, weights = given
        split = _Split.choose(x, result, weights, how)
        ends = [
            split.sharding(split.batch, split.rows, last) for last in (split.depth, split.tiles)
        ]
        first, last = ends[::-1] if transposed else ends
        inputs = first, split.sharding(split.batch), jax.tree.map(split.of_part, weights)

        def on_device(*operands: Any) -> Array:
            # This is traced while compiling, when the user's mesh may still be set.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return on_shard(split, how, *operands)

        return split.mesh, on_device, last, inputs

    # Axes that share a name pass their splits on to each other.
    first, last = ("b m t w", "b m k") if transposed else ("b m k", "b m t w")
    others = range(len(jax.tree.leaves(weights)) - 1)
    grids = ", ".join(" ".join(f"{axis}{i}" for axis in "stgw") for i in others)
    rule = f"{first}, b z, {'b' if count > 1 else 's'} t l c, {grids} -> {last}"
    product.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    return product(x, table, weights)
