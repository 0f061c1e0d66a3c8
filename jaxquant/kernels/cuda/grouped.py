"""A Mosaic GPU matmul for Hopper that decodes packed weights on their way into the matrix units.

`wgmma` takes only its left operand from registers, so the kernel computes the transposed product.
In a block, one warpgroup keeps copies into shared memory in flight. Two others share those rows,
and each decodes 64 columns of weights, a tile for each warp, while its last product runs.
"""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.tiles import TILE, pad_to_multiple
from jaxquant.kernels.cuda.fragments import SIDE, THREADS, FragmentDecoder, Ref

WARPGROUPS = 2
BLOCK_COLUMNS = WARPGROUPS * SIDE
# These are an H100's. The pipeline gets the shared memory that the result's buffers and the
# barriers leave.
MULTIPROCESSORS, PIPELINE_BYTES = 132, 184 * 1024


def takes(weights: Matrices) -> bool:
    """Whether `multiply` accepts these weights, which may be abstract.

    It takes codes of 2, 4 or 8 bits, with a scale for each column or for each group whose size is
    a power of two from 16. A matrix must fill one block: 64 of depth by 128 columns.
    """
    spec, group = weights.spec, weights.spec.group_size or 16
    has_regular_groups = group >= 16 and group.bit_count() == 1 and not spec.per_tensor
    fills_block = weights.depth >= SIDE and weights.columns >= BLOCK_COLUMNS
    return spec.bits in (2, 4, 8) and has_regular_groups and fills_block


@dataclass(frozen=True)
class Blocking:
    """How a product is shared among blocks.

    Attributes:
        rows: The rows of one block.
        step: The depth that a block copies at once.
        splits: The number of blocks that share out the depth. XLA adds their sums.
    """

    rows: int
    step: int
    splits: int

    @classmethod
    def choose(cls, batch: int, rows: int, weights: Matrices) -> "Blocking":
        """The fastest by an estimate from the H100's published rates, which no timing has tuned."""
        depth, columns = weights.depth, weights.columns

        def cycles(blocking: Blocking) -> float:
            blocks = batch * pl.cdiv(rows, blocking.rows) * pl.cdiv(columns, BLOCK_COLUMNS)
            waves = pl.cdiv(blocks * blocking.splits, MULTIPROCESSORS)
            # Decoding takes as long as multiplying 80 rows, and some of it is never hidden.
            step = blocking.step / 16 * (max(blocking.rows, 80) + 16) + 100
            # Partial sums take another launch, and a trip to memory and back at 2 kB a cycle.
            adding = 4000 + blocking.splits * batch * rows * columns * 8 / 2000
            return waves * (2000 + blocking.steps(depth) * step) + (blocking.splits > 1) * adding

        heights = [8 * pl.cdiv(rows, 8 * pl.cdiv(rows, most)) for most in (256, 128, 64)]
        options = [
            cls(height, step, splits)
            for height, step, splits in itertools.product(heights, (64, 128, 256), range(1, 9))
            # Shared memory holds several steps, and partial sums stay smaller than 4-bit codes.
            if step <= min(depth, 2**14 // height, 2**10 // weights.spec.bits)
            and (splits == 1 or 8 * splits * rows < depth)
        ]
        return min(options, key=cycles)

    def steps(self, depth: int) -> int:
        """How many steps of depth each block takes."""
        return pl.cdiv(depth, self.step * self.splits)


def multiply(
    x: Array, weights: Matrices, index: Array, dtype: DTypeLike | None, interpret: Any = None
) -> Array:
    """Computes `x[b] @ weights[index[b]]` from bfloat16 operands, with float32 sums.

    Args:
        x: Activations `[batch, row, depth]`, which are rounded to bfloat16.
        weights: Matrices that `takes` accepts. They are read in place.
        index: A valid position in `weights` for each member of the batch.
        dtype: The result's: bfloat16 or float32.
        interpret: Parameters for Pallas's GPU interpreter, or None to compile for Hopper.

    Returns:
        The products, `[batch, row, column]`.
    """
    if not takes(weights):
        shape = f"{weights.depth} x {weights.columns}"
        raise ValueError(f"The Mosaic GPU kernel does not take {shape} weights of {weights.spec}.")
    (batch, rows, _), columns = x.shape, weights.columns
    if batch * rows == 0:
        return jnp.zeros((batch, rows, columns), dtype)
    blocking = Blocking.choose(batch, rows, weights)
    # Swizzled copies move whole tiles of 8 by 64. Beyond an array, they read zeros and drop writes.
    x = pad_to_multiple(pad_to_multiple(x.astype(jnp.bfloat16), 1, 8), 2, SIDE)
    result = jax.ShapeDtypeStruct(
        (blocking.splits * batch, x.shape[1], pl.cdiv(columns, SIDE) * SIDE),
        dtype if blocking.splits == 1 else jnp.float32,
    )
    grid = batch, blocking.splits, pl.cdiv(rows, blocking.rows), pl.cdiv(columns, BLOCK_COLUMNS)
    decoder = FragmentDecoder(weights.spec, weights.scale.dtype, is_interpreted=bool(interpret))
    unit = None if weights.unit is None else weights.unit.ravel()
    # Each warpgroup has its own buffers, for a piece of its result and for a format's table.
    y = plgpu.kernel(
        partial(_block, decoder, blocking, grid),
        out_type=result,
        scratch_types=[
            plgpu.SMEM((WARPGROUPS, SIDE, SIDE), result.dtype, transforms=swizzled(result.dtype)),
            plgpu.SMEM((WARPGROUPS, THREADS), jnp.uint32),
        ],
        # Only a grid's first axis may be longer than 65,535.
        grid=(math.prod(grid),),
        grid_names=("block",),
        num_threads=WARPGROUPS + 1,
        thread_name="warpgroup",
        kernel_name="grouped_matmul",
        # The default differs among versions of JAX.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
    )(x, index.astype(jnp.int32), decoder.operands(weights), decoder.table(), unit)
    return y.reshape(-1, batch, *y.shape[1:])[:, :, :rows, :columns].sum(0).astype(dtype)


def _block(
    decoder: FragmentDecoder,
    blocking: Blocking,
    grid: tuple[int, ...],
    x: Ref,
    index: Ref,
    weights: dict[str, Ref],
    table: Ref | None,
    unit: Ref | None,
    y: Ref,
    staging: Ref,
    tables: Ref,
) -> None:
    """One block's work. Neighbouring blocks take the same rows, which then stay in the cache."""
    position, place = lax.axis_index("block"), []
    for size in reversed(grid):
        place.append(lax.rem(position, jnp.int32(size)))
        position = lax.div(position, jnp.int32(size))
    column_block, row_block, split, batch = place
    warpgroup, matrix, steps = lax.axis_index("warpgroup"), index[batch], blocking.steps(x.shape[2])

    def step(_: Any, x_step: Ref, *refs: Ref) -> Ref:
        *parts, total = refs
        for start in range(0, blocking.step, SIDE):
            values = decoder.decode(
                dict(zip(weights, parts)), tables.at[warpgroup], warpgroup, start
            )
            plgpu.wgmma(total, values, x_step.at[:, pl.ds(start, SIDE)].transpose((1, 0)))
            # This product runs on during the next decoding.
            plgpu.wgmma_wait(1)
        # The buffers are about to be refilled, so both kinds of read must be over.
        plgpu.commit_smem()
        plgpu.wgmma_wait(0)
        return total

    def compute(run_pipeline: Any) -> None:
        if table is not None:
            tables[warpgroup] = table[...]
        zeros = plgpu.ACC((SIDE, blocking.rows), jnp.float32)
        sums = pl.run_scoped(lambda total: run_pipeline(total)[...], zeros)
        sums = (sums if unit is None else sums * unit[matrix]).astype(y.dtype)
        columns = pl.ds(column_block * BLOCK_COLUMNS + warpgroup * SIDE, SIDE)
        for start in range(0, blocking.rows, SIDE):
            count = min(SIDE, blocking.rows - start)
            buffer = staging.at[warpgroup, pl.ds(0, count)]
            piece = plgpu.layout_cast(sums[:, start : start + count], plgpu.Layout.WGMMA_TRANSPOSED)
            buffer.transpose((1, 0))[...] = piece
            plgpu.commit_smem()
            rows = pl.ds(row_block * blocking.rows + start, count)
            plgpu.copy_smem_to_gmem(buffer, y.at[split * grid[0] + batch, rows, columns])
            plgpu.wait_smem_to_gmem(0, wait_read_only=start + count < blocking.rows)

    def weight_spec(name: str) -> pl.BlockSpec:
        span = decoder.span(name)
        shape = None, BLOCK_COLUMNS // TILE, pl.cdiv(blocking.step, span), TILE
        reuse = jnp.int32(pl.cdiv(span, blocking.step))
        return plgpu.BlockSpec(
            shape, lambda s: (matrix, column_block, lax.div(split * steps + s, reuse), 0)
        )

    x_spec = plgpu.BlockSpec(
        (None, blocking.rows, blocking.step),
        lambda s: (batch, row_block, split * steps + s),
        transforms=swizzled(x.dtype),
    )
    specs, operands = [x_spec, *map(weight_spec, weights)], [x, *weights.values()]
    stage_bytes = sum(
        math.prod(n for n in spec.block_shape or () if isinstance(n, int)) * operand.dtype.itemsize
        for spec, operand in zip(specs, operands)
    )
    plgpu.emit_pipeline_warp_specialized(
        step,
        grid=(steps,),
        in_specs=specs,
        max_concurrent_steps=min(PIPELINE_BYTES // stage_bytes, 6),
        num_compute_wgs=WARPGROUPS,
        wg_axis="warpgroup",
        memory_registers=40,
        compute_context=compute,
    )(*operands)


def swizzled(dtype: jnp.dtype) -> tuple[Any, ...]:
    """How lines of 64 values lie in shared memory, so that no two threads wait for one bank."""
    span = min(SIDE * dtype.itemsize, 128)
    tiling = plgpu.TilingTransform((8, span // dtype.itemsize))  # type: ignore[abstract]
    return tiling, plgpu.SwizzleTransform(span)  # type: ignore[abstract]
