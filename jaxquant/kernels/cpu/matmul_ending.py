"""What the integer and the float matmul share: their arrays, and the epilogue on their sums."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxquant.kernels.cpu.activations import FLOATS, LANES
from jaxquant.kernels.cpu.after import Epilogue, Outputs, cast, with_unit
from jaxquant.kernels.decoding import Tiles, whole_tiles
from jaxquant.kernels.operands import Operands, Settings, has_after
from jaxquant.native.codegen import Value, i32, i64
from jaxquant.native.ffi import Call, Operand


class Job(NamedTuple):
    """Each batch's rows are cut into `panels`, and its columns into `runs`."""

    x: Value
    matrix: Value
    weights: Tiles
    out: Outputs
    depth: Value
    panels: Value
    runs: Value

    def matrix_of(self, batch: Value) -> Value:
        return (self.matrix + batch * 4).load(i32).to(i64)

    def part(self, task: Value) -> tuple[Value, Value, Value]:
        """A task's batch, panel and run."""
        return task // self.runs // self.panels, task // self.runs % self.panels, task % self.runs


@dataclass(frozen=True)
class Ending:
    """Sums go to the floats of the result, where the epilogue then finds them in the cache."""

    epilogue: Epilogue
    has_after: bool

    @classmethod
    def of(cls, operands: Operands, settings: Settings) -> "Ending":
        after = with_unit(operands)
        epilogue = replace(Epilogue.of(after, settings), as_float=True)
        return cls(epilogue, has_after(operands._replace(after=after), settings))

    def arrays(self, operands: Operands, settings: Settings) -> list[Any]:
        """The arguments that `read` takes."""
        assert operands.weights
        after = Epilogue.arrays(with_unit(operands), settings)
        return [operands.matrix, whole_tiles(operands.weights), after]

    def types(self, operands: Operands, settings: Settings) -> list[jax.ShapeDtypeStruct]:
        return self.epilogue.results(operands, settings)

    def wanted(self, results: list[Array], settings: Settings) -> list[Array]:
        """The product's results, given those of the `types`."""
        return cast(results[settings.dtype is None :], settings)

    def read(self, call: Call, x: Operand, has_zero_points: bool) -> Job:
        """A job that is not yet cut up."""
        (matrix,), weights = call.arguments(1), Tiles.read(call, has_zero_points)
        (out, _), one = self.epilogue.read(call, 3), call.f.value(1)
        return Job(x.data, matrix.data, weights, out, x.shape(3)[2], one, one)

    def finish(self, out: Outputs, first: Value, end: Value, left: Value, right: Value) -> None:
        """Runs the epilogue on a block of the sums. Rows are numbered through all batches."""
        if not self.has_after:
            return
        with first.f.loop(first, end) as number:
            row = self.epilogue.row(out, number)

            def some(column: Value, mask: Value | None) -> None:
                at = number * out.columns + column
                sums = (out.floats + at * 4).load(FLOATS, mask)
                self.epilogue.finisher(out, row, column, mask)(sums, at)

            first.f.over_lanes(left, first.f.minimum(right, out.columns), LANES, some)
