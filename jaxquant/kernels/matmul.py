"""The matmul primitive: float activations times stored weights."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import ad, batching
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import QUAD, pad_to_multiple
from jaxquant.arrays.rounding import Grid, fit_grid
from jaxquant.arrays.sharding import can_split_depth, cuts_groups, device_count, read_splits
from jaxquant.kernels import plain
from jaxquant.native import primitive
from jaxquant.ops.numerics import largest_magnitude, vary_together


def matmul(
    x: Array,
    weights: Matrices,
    index: Array | np.ndarray,
    activations: Spec | None,
    precise: bool = False,
    grid: Grid | None = None,
    dtype: Any = jnp.float32,
) -> Array:
    """`y[b] = round(x[b]) @ weights[index[b]]`, summed in float32.

    Gradients pass straight through the rounding to `x`. The weights get none.

    Args:
        x: `[batch, row, depth]`.
        weights: The whole stack, so that picking a layer copies nothing.
        index: `[batch]`, each a valid position in the stack. As a NumPy array, it can show that
            a stack which is split over devices need not move.
        activations: How to round each row of `x`, or None to leave it float.
        precise: With float activations, keeps all of float32's precision. Otherwise a tuned
            kernel may keep 16 bits of each, relative to the largest nearby.
        grid: A static scalar grid for `x`. Otherwise each call finds its own.
        dtype: The result's: float32 or bfloat16.
    """
    x = x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)
    if activations and activations.per_tensor and grid is None:
        grid = fit_grid(x.astype(jnp.float32), (0, 1, 2), activations)
    # One row for each batch: the scale and zero point. Without a grid, nothing reads it.
    table = jnp.array([jnp.squeeze(part) for part in grid or (0, 0)], jnp.float32)
    table = jnp.broadcast_to(lax.stop_gradient(table), (len(x), 2))
    parts, tree = jax.tree.flatten(lax.stop_gradient(weights))
    operands = vary_together(x, jnp.asarray(index, jnp.int32), table, *parts)
    in_order = isinstance(index, np.ndarray) and np.array_equal(index, range(len(weights.codes)))
    how = Settings(tree, activations, precise, grid is not None, jnp.dtype(dtype), in_order)
    return matmul_p.bind(*operands, how=how)[0]


@dataclass(frozen=True)
class Settings:
    """The primitive's one parameter. `tree` makes `Matrices` of its last operands."""

    tree: Any
    activations: Spec | None
    precise: bool
    is_static: bool
    dtype: Any
    # Whether the index counts through the stack. `vmap` may repeat it.
    in_order: bool = False

    def grid(self, table: Array) -> Grid | None:
        return Grid(*table.T) if self.is_static else None


def matmul_kernel_name(weights: Matrices, activations: Spec | None, static: bool) -> str:
    """What `matmul` runs on one device of the default backend."""
    from jaxquant.kernels import cpu, cuda

    static = static or (activations is not None and activations.per_tensor)
    backend = primitive.is_enabled() and jax.default_backend()
    if backend == "cpu" and cpu.choose_matmul(weights, activations, False, static):
        return cpu.isa.current().name
    if backend == "gpu" and cuda.TileReader.choose(weights):
        return "cuda"
    return "plain JAX"


def _plain(x: Array, index: Array, table: Array, *parts: Array, how: Settings) -> list:
    weights = how.tree.unflatten(parts).take(index)
    y = plain.matmul(x, weights, how.activations, how.precise, how.grid(table))
    return [y.astype(how.dtype)]


def _choose_tuned(x: Any, _: Any, __: Any, *parts: Any, how: Settings) -> Any:
    from jaxquant.kernels import cpu  # LLVM loads on first use.

    stack = how.tree.unflatten
    kernel = cpu.choose_matmul(stack(parts), how.activations, how.precise, how.is_static)
    if kernel is None or x.size == 0:
        return None
    return lambda x, index, table, *parts: [
        kernel(x.astype(jnp.float32), stack(parts), index, table).astype(how.dtype)
    ]


def _choose_for_cuda(context: Any, x: Any, _: Any, __: Any, *parts: Any, how: Settings) -> Any:
    if primitive.is_exporting(context) or not primitive.is_enabled() or x.size == 0:
        return None
    from jaxquant.kernels import cuda

    weights = how.tree.unflatten(parts)
    reader = cuda.TileReader.choose(weights) if primitive.can_call_out(context) else None

    def run(x: Array, index: Array, table: Array, *parts: Array) -> list:
        operands = x, how.tree.unflatten(parts), index, how.grid(table)
        y = cuda.matmul(*operands, how.activations, how.precise, how.dtype, reader)
        return [y.astype(how.dtype)]

    return run


def _plain_transposed(g: Array, index: Array, _: Array, *parts: Array, how: Settings) -> list:
    return [plain.transposed(g, how.tree.unflatten(parts).take(index))]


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


def _on_shard(split: _Split, how: Settings, x: Array, table: Array, weights: Matrices) -> Array:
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
    (y,) = matmul_p.bind(x, index, table, *parts, how=own)
    y = lax.psum(y if scale is None else y * scale, split.depth).astype(how.dtype)
    return y.reshape(*y.shape[:2], weights.codes.shape[1], -1)


def _transposed_on_shard(
    split: _Split, _: Settings, g: Array, __: Array, weights: Matrices
) -> Array:
    index, weights = split.own(g, weights)
    return lax.psum(plain.transposed(lax.collapse(g, 2), weights.take(index)), split.tiles)


def _by_shard(
    x: Array, index: Array, table: Array, *parts: Array, how: Settings, transposed: bool = False
) -> list:
    """Has each device multiply by its own codes, however XLA comes to split the operands.

    Left alone, XLA cannot use a tuned kernel, and it dequantizes weights before it gathers them.
    The columns cross the call as `[tile, column]`, so that they split as the codes do.
    """
    if not x.size:
        return (_plain_transposed if transposed else _plain)(x, index, table, *parts, how=how)
    weights = how.tree.unflatten(parts)
    count, tiles, _, line_bytes = weights.codes.shape
    if count > 1 and not (how.in_order and len(x) == count):  # Only these may have to travel.
        weights = weights.take(index)
    on_shard = _transposed_on_shard if transposed else _on_shard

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
    grids = ", ".join(" ".join(f"{axis}{i}" for axis in "stgw") for i in range(len(parts) - 1))
    rule = f"{first}, b z, {'b' if count > 1 else 's'} t l c, {grids} -> {last}"
    product.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    if transposed:
        g = pad_to_multiple(x, 2, line_bytes // QUAD).reshape(*x.shape[:2], tiles, -1)
        return [product(g, table, weights)]
    return [lax.collapse(product(x, table, weights), 2)[..., : weights.columns]]


matmul_p = primitive.define("quantized_matmul", _plain, _choose_tuned, _choose_for_cuda, _by_shard)
_transposed_p = primitive.define(
    "quantized_matmul_transposed",
    _plain_transposed,
    None,
    by_shard=partial(_by_shard, transposed=True),
)


@matmul_p.def_abstract_eval
def _result_type(x: Any, _: Any, __: Any, *parts: Any, how: Settings) -> list:
    shape = (*x.shape[:2], how.tree.unflatten(parts).columns)
    return [x.update(shape=shape, dtype=how.dtype, weak_type=False)]


def _jvp(operands: list[Array], tangents: list[Array], how: Settings) -> tuple[list, list]:
    dx, unrounded = (
        ad.instantiate_zeros(tangents[0]),
        replace(how, activations=None, is_static=False),
    )
    return matmul_p.bind(*operands, how=how), matmul_p.bind(dx, *operands[1:], how=unrounded)


def _transpose(gs: list, x: Any, *operands: Array, how: Settings) -> list:
    g = ad.instantiate_zeros(gs[0]).astype(x.aval.dtype)
    return [*_transposed_p.bind(g, *operands, how=how), *[None] * len(operands)]


def _batch(operands: list[Array], axes: list[int | None], **params: Any) -> tuple[list, list]:
    size = next(a.shape[axis] for a, axis in zip(operands, axes) if axis is not None)
    if axes[0] is not None and all(axis is None for axis in axes[1:]):
        x = jnp.moveaxis(operands[0], axes[0], 1)
        (y,) = matmul_p.bind(lax.collapse(x, 1, 3), *operands[1:], **params)
        return [y.reshape(*x.shape[:3], y.shape[-1])], [1]
    count = 3 if all(axis is None for axis in axes[3:]) else len(operands)
    mapped = [batching.bdim_at_front(a, axis, size) for a, axis in zip(operands[:count], axes)]
    if count > 3:
        mapped[1] += jnp.arange(size, dtype=jnp.int32)[:, None] * mapped[3].shape[1]
    (y,) = matmul_p.bind(*(lax.collapse(a, 0, 2) for a in mapped), *operands[count:], **params)
    return [y.reshape(*mapped[0].shape[:3], y.shape[-1])], [0]


ad.primitive_jvps[matmul_p] = _jvp
ad.primitive_transposes[matmul_p] = _transpose
batching.primitive_batchers[matmul_p] = _batch
