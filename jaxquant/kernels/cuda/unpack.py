"""Writes packed weights out column by column, which is the order that XLA's products want."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.tiles import TILE
from jaxquant.kernels.cuda.reader import STEP, TileReader, lane
from jaxquant.kernels.decoding import Tiles, whole_tiles
from jaxquant.native import cuda
from jaxquant.native.codegen import Value, ceil_div, f32, i32, i64
from jaxquant.native.ffi import Call

WARPS, STEPS_PER_WARP = 8, 4


class Job(NamedTuple):
    """The arrays, the steps of depth in a tile, and the blocks of threads that share them."""

    weights: Tiles
    matrix: Value
    y: Value
    steps: Value
    runs: Value


@dataclass(frozen=True)
class Unpack(cuda.CudaKernel[Job]):
    """The kernel for one format, which writes values of the `dtype` float32 or bfloat16."""

    reader: TileReader
    dtype: str

    def __call__(self, weights: Matrices, index: Array) -> Array:
        """`[batch, column, depth]`, with finite padding to whole tiles and steps."""
        shape = len(index), weights.codes.shape[1] * TILE, ceil_div(weights.depth, STEP) * STEP
        result = jax.ShapeDtypeStruct(shape, self.dtype)
        return self.call([result], index, *whole_tiles(weights))[0]

    def describe_launch(self, call: Call) -> cuda.Launch[Job]:
        (index,), weights, (y,) = call.arguments(1), self.reader.arguments(call), call.results(1)
        batch, _, depth = (size.to(i32) for size in y.shape(3))
        steps, runs = depth // STEP, ceil_div(depth, STEP * STEPS_PER_WARP * WARPS)
        job = Job(weights, index.data, y.data, steps, runs)
        return cuda.Launch(batch * weights.tiles * runs, WARPS, job)

    def write_thread(self, job: Job, thread: cuda.Thread) -> None:
        f, item, (i, j) = job.y.f, np.dtype(self.dtype).itemsize, lane(thread)
        tile = thread.block // job.runs
        first = (thread.block % job.runs * WARPS + thread.warp) * STEPS_PER_WARP
        matrix = cuda.load(job.matrix + tile // job.weights.tiles * 4, i32).to(i64)
        source = matrix * job.weights.tiles.to(i64) + (tile % job.weights.tiles).to(i64)
        # Past the last step, a thread writes that one again.
        steps = [f.minimum(first + n, job.steps - 1) for n in range(STEPS_PER_WARP)]
        loaded = [self.reader.fetch(job.weights, thread, source, step) for step in steps]
        with f.when(first < job.steps):
            for step, fetched in zip(steps, loaded):
                for c, words in enumerate(self._words(thread, fetched)):
                    column = tile.to(i64) * TILE + (2 * i + c).to(i64)
                    at = (column * job.steps.to(i64) + step.to(i64)) * STEP + (8 * j).to(i64)
                    cuda.store(job.y + at * item, f.join(words))

    def _words(self, thread: cuda.Thread, fetched: list[Value]) -> list[list[Value]]:
        """For each of the lane's columns, its eight values in order."""
        columns = []
        for pairs, scale in zip(self.reader.levels(thread, fetched), self.reader.scales(fetched)):
            halves = [pair << 16 for pair in pairs], [pair >> 16 << 16 for pair in pairs]
            x = [half[k + n].view(f32) * scale for k in (0, 2) for half in halves for n in (0, 1)]
            if self.dtype == "bfloat16":
                code = "cvt.rn.bf16x2.f32 $0, $2, $1;"
                x = [scale.f.assembly(code, "=r,f,f", i32, *two) for two in zip(x[::2], x[1::2])]
            columns.append(x)
        return columns
