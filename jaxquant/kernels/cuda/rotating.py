"""A Mosaic GPU kernel for Hopper that scales, rotates and rounds each row in one pass.

A block takes one row, as squares of 64 by 64 values. A Hadamard matrix is a Kronecker product, so
a square is rotated by one small product on each side. The row stays in registers for its scale.
"""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxquant.arrays import Spec
from jaxquant.arrays.basis import hadamard_signs
from jaxquant.arrays.rounding import grid_for_range
from jaxquant.kernels.cuda.fragments import SIDE, Ref
from jaxquant.kernels.cuda.grouped import swizzled
from jaxquant.kernels.xla import bfloat16_terms

INT8 = Spec("int8")
# Copies move eight lines of a square at a time, and registers hold four squares.
DEPTH_STEP, MOST_DEPTH = 8 * SIDE, 4 * SIDE**2


def takes(shape: tuple[int, ...], spec: Spec | None) -> bool:
    """Whether `rotate_and_round` can round inputs of this shape to this format."""
    return spec == INT8 and 0 not in shape and shape[2] % DEPTH_STEP == 0 and shape[2] <= MOST_DEPTH


def rotate_and_round(x: Array, scale: Array, block: int, interpret: Any = None) -> list[Array]:
    """Rounds `Basis(scale, block=block).inputs(x)` to int8, with a scale for each row.

    Args:
        x: bfloat16 `[batch, row, depth]`, of a shape that `takes` accepts.
        scale: bfloat16 `[batch, depth]`.
        block: How many neighbours each rotation mixes.
        interpret: Parameters for Pallas's GPU interpreter, or None to compile for Hopper.

    Returns:
        The levels, in the shape of `x`, and their scales `[batch, row]`.
    """
    batch, rows, depth = x.shape
    lines, squares = (batch * rows, depth // SIDE, SIDE), pl.cdiv(depth, SIDE**2)
    sizes = max(block // SIDE, 1), min(block, SIDE)
    factors = np.stack([np.kron(np.eye(SIDE // n), hadamard_signs(n)) for n in sizes])

    def buffers(count: int, dtype: DTypeLike) -> Any:
        return plgpu.SMEM((count, SIDE, SIDE), dtype, transforms=swizzled(np.dtype(dtype)))

    levels, steps = plgpu.kernel(
        partial(_row, rows, block),
        out_type=[jax.ShapeDtypeStruct(lines, jnp.int8), jax.ShapeDtypeStruct(lines[:1], "f4")],
        scratch_types=[
            buffers(2 * squares + 2, jnp.bfloat16),
            buffers(squares, jnp.int8),
            plgpu.Barrier(num_arrivals=2 * squares + 2),
        ],
        grid=lines[:1],
        grid_names=("row",),
        kernel_name="rotate_and_round",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
    )(x.reshape(lines), scale.reshape(batch, -1, SIDE), jnp.asarray(factors, jnp.bfloat16))
    return [levels.reshape(x.shape), steps.reshape(batch, rows)]


def _row(rows: int, block: int, x: Ref, scale: Ref, factors: Ref, *refs: Ref) -> None:
    levels, steps, inputs, outputs, arrival = refs
    row, count = lax.axis_index("row"), outputs.shape[0]
    left, right, *pairs = (inputs.at[i] for i in range(inputs.shape[0]))
    # Beyond the row, copies read zeros and drop writes. Pallas allows that if the start is traced.
    spans = [pl.ds(row * 0 + i * SIDE, SIDE) for i in range(count)]
    batch = lax.div(row, jnp.int32(rows))
    sources = [part for span in spans for part in (x.at[row, span], scale.at[batch, span])]
    for source, buffer in zip([factors.at[0], factors.at[1], *sources], [left, right, *pairs]):
        plgpu.copy_gmem_to_smem(source, buffer, arrival)
    plgpu.barrier_wait(arrival)

    def rotated(pair: list[Ref]) -> Array:
        values, scales = (plgpu.layout_cast(ref[...], plgpu.Layout.WGMMA) for ref in pair)
        for ref, term in zip(pair, bfloat16_terms(values.astype("f4") * scales.astype("f4"), 2)):
            ref[...] = term
        plgpu.commit_smem()
        half = _sum_of_products([(left, ref) for ref in pair])
        return _sum_of_products([(term, right) for term in bfloat16_terms(half, 3)]) * block**-0.5

    squares = [rotated(pairs[2 * i : 2 * i + 2]) for i in range(count)]
    # The magnitudes are compared as integers, so that a NaN is the largest.
    bits = reduce(jnp.maximum, (lax.bitcast_convert_type(abs(y), jnp.int32) for y in squares))
    peak = lax.bitcast_convert_type(bits.max(1).max(0), jnp.float32)
    grid = grid_for_range(-peak, peak, INT8)
    steps[row] = grid.scale
    for i, y in enumerate(squares):
        outputs[i] = INT8.levels.as_levels(grid.encode(y, INT8), jnp.int8)
    plgpu.commit_smem()
    for i, span in enumerate(spans):
        plgpu.copy_smem_to_gmem(outputs.at[i], levels.at[row, span])
    plgpu.wait_smem_to_gmem(0)


def _sum_of_products(pairs: list[tuple[Any, Ref]]) -> Array:
    def add_up(total: Ref) -> Array:
        for a, b in pairs:
            plgpu.wgmma(total, a, b)
        return total[...]

    return pl.run_scoped(add_up, plgpu.ACC((SIDE, SIDE), jnp.float32))
