"""Products in a program that XLA spreads over devices.

Left alone, XLA cannot use a tuned kernel, and it dequantizes weights before it gathers them. So
with tiled weights each device multiplies by its own codes, however XLA splits the operands. Where
the product is XLA's own, it is only told to move the codes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxquant._compat import backward_sharding_barrier
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import TILED
from jaxquant.arrays.rounding import Grid, fit_grid
from jaxquant.arrays.sharding import can_split_depth, cuts_groups, device_count, read_splits
from jaxquant.arrays.tiles import QUAD, pad_to_multiple
from jaxquant.kernels import plain
from jaxquant.kernels.operands import FLOAT32, Before, Coded, Operands, Settings, as_floats
from jaxquant.kernels.product import PRODUCT, TRANSPOSED_PRODUCT
from jaxquant.kernels.registry import Feature, Implementation
from jaxquant.native.primitive import Operation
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
    def choose(cls, x: Any, y: Any, weights: Matrices, dynamic: Any) -> "_Split":
        """Keeps the codes where they are, unless the rows of `x` and `y` need the same axes.

        `dynamic` is the inputs' format, if each call finds their scales.
        """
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
            if dynamic and not dynamic.is_grouped(weights.depth):
                can_round = dynamic.symmetric and not (dynamic.search or dynamic.levels.group_size)
            else:
                can_round = not dynamic or not cuts_groups(dynamic, weights.depth, shards)
            return can_round and can_split_depth(weights.spec, TILED, weights.depth, shards)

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

    def own(self, x: Array, weights: Matrices) -> tuple[Matrices, Array]:
        """A device's block of the weights as matrices of its own, and each batch's among them."""
        count, tiles, _, line_bytes = weights.codes.shape
        depth = weights.depth // device_count(self.mesh, self.depth)
        matrix = jnp.arange(len(x), dtype=jnp.int32) % count
        return replace(weights, depth=depth, columns=tiles * line_bytes // QUAD), matrix


def _on_shard(
    split: _Split, settings: Settings, x: Array, weights: Matrices, grid: Grid | None
) -> Array:
    spec, scale = settings.activations, None
    if split.depth and spec and grid is None and not spec.is_grouped(weights.depth):
        # A row's scale depends on all of its shards. In units of it, the grid is static.
        x = x.astype(jnp.float32)
        peaks = lax.all_gather(largest_magnitude(x, (2,)), split.depth, axis=2, tiled=True)
        scale, zero = fit_grid(peaks, (2,), spec)
        x, grid = x * (1 / scale), Grid(*(jnp.full(len(x), n, jnp.float32) for n in (1, zero)))
    own = replace(settings, dtype=FLOAT32) if split.depth else settings
    (y,) = PRODUCT(Operands(x, *split.own(x, weights), Before(grid=grid)), settings=own)
    y = lax.psum(y if scale is None else y * scale, split.depth).astype(settings.dtype)
    return y.reshape(*y.shape[:2], weights.codes.shape[1], -1)


def _transposed_on_shard(
    split: _Split, settings: Settings, g: Array, weights: Matrices, _: None
) -> Array:
    (dx,) = TRANSPOSED_PRODUCT(lax.collapse(g, 2), *split.own(g, weights), settings=settings)
    return lax.psum(dx, split.tiles)


def _multiply(operands: Operands, settings: Settings) -> Array:
    x, weights, matrix, before, _ = operands
    assert weights
    x = as_floats(x) if isinstance(x, Coded) else x
    y = _partitioned(_on_shard, settings, x, weights, matrix, before.grid)
    return lax.collapse(y, 2)[..., : weights.columns]


def _transposed(g: Array, weights: Matrices, matrix: Array, settings: Settings) -> list[Array]:
    _, tiles, _, line_bytes = weights.codes.shape
    g = pad_to_multiple(g, 2, line_bytes // QUAD).reshape(*g.shape[:2], tiles, -1)
    return [_partitioned(_transposed_on_shard, settings, g, weights, matrix, None)]


def _partitioned(
    on_shard: Callable[..., Array],
    settings: Settings,
    x: Array,
    weights: Matrices,
    matrix: Array,
    grid: Grid | None,
) -> Array:
    """The columns cross this call as `[tile, column]`, so that they split as the codes do."""
    count, transposed = weights.count, on_shard is _transposed_on_shard
    if count > 1 and not (settings.in_order and len(x) == count):  # Only these may have to travel.
        weights = weights.take(matrix)

    @custom_partitioning
    def product(x: Array, weights: Matrices, grid: Grid | None) -> Array:
        return on_shard(_Split(), settings, x, weights, grid)

    def partition(_: Any, given: Any, result: Any) -> Any:
        x, weights, grid = given
        split = _Split.choose(x, result, weights, None if grid else settings.activations)
        ends = [
            split.sharding(split.batch, split.rows, last) for last in (split.depth, split.tiles)
        ]
        first, last = ends[::-1] if transposed else ends
        by_batch = jax.tree.map(lambda _: split.sharding(split.batch), grid)
        inputs = first, jax.tree.map(split.of_part, weights), by_batch

        def on_device(*operands: Any) -> Array:
            # This is traced while compiling, when the user's mesh may still be set.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return on_shard(split, settings, *operands)

        return split.mesh, on_device, last, inputs

    # Axes that share a name pass their splits on to each other.
    first, last = ("b m t w", "b m k") if transposed else ("b m k", "b m t w")
    others = range(len(jax.tree.leaves(weights)) - 1)
    scales = ", ".join(" ".join(f"{axis}{i}" for axis in "stgw") for i in others)
    rule = f"{first}, {'b' if count > 1 else 's'} t l c, {scales}{', b, b' * bool(grid)} -> {last}"
    product.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    return product(x, weights, grid)


def _can_split(x: Array | Coded, weights: Any, *_: Any, settings: Settings) -> bool:
    return settings.window is None and weights.packing == TILED and 0 not in x.shape


BY_SHARD = Implementation(
    "by shard",
    lambda operands, settings: _can_split(*operands, settings=settings),
    plain.around(_multiply),
    Feature.PARTITIONING,
)
TRANSPOSED_BY_SHARD = Implementation("by shard", _can_split, _transposed, Feature.PARTITIONING)

_AS_NEEDED = Operation("split_as_needed", lambda x: [x])
mlir.register_lowering(_AS_NEEDED.primitive, lambda _, x, tree: [backward_sharding_barrier(x)])


def _with_moved_codes(
    run: Callable[[Operands, Settings], Any], operands: Operands, settings: Settings, flip: bool
) -> list[Array]:
    """The weights' arrays are split anew, as `run` needs them, before it decodes them.

    That alone would lose tensor parallelism. So the result is split as that of a float product
    with the weights as they lie, which is never computed.
    """
    if operands.weights is None:
        return run(operands, settings)
    weights, basis = plain.chosen_weights(operands, settings), operands.before.basis
    held = weights, basis and plain.chosen(basis, operands, settings)
    moved, basis = jax.tree.map(lambda part: _AS_NEEDED(part)[0], held)
    own = operands._replace(weights=moved, before=operands.before._replace(basis=basis))
    y, *others = run(own, replace(settings, in_order=True))
    x, w = as_floats(operands.x).astype(jnp.bfloat16), weights.levels(jnp.bfloat16)
    guide = plain.contract(x, w.mT if flip else w, settings, x.dtype)
    # The compiler sees that this is a constant only once it has split the arrays.
    (is_real,) = _AS_NEEDED(jnp.array(True))
    return [jnp.where(is_real, y, guide.astype(y.dtype)), *others]


def gathering_codes(*products: Implementation) -> list[Implementation]:
    """These products, after a form of each for several devices."""
    runs = (partial(_with_moved_codes, each.run, flip=False) for each in products)
    spread = (each._replace(run=run, needs=Feature.SHARDY) for each, run in zip(products, runs))
    return [*spread, *products]


def transposed_gathering_codes(product: Implementation) -> Implementation:
    def on_operands(operands: Operands, settings: Settings) -> Any:
        return product.run(*operands[:3], settings)

    def run(g: Array, weights: Matrices, matrix: Array, settings: Settings) -> list[Array]:
        return _with_moved_codes(on_operands, Operands(g, weights, matrix), settings, flip=True)

    return product._replace(run=run, needs=Feature.SHARDY)
