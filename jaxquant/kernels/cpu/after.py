"""Runs all that follows a product on vectors of its sums, and stores the results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jaxquant.arrays.rounding import SMALLEST_SCALE
from jaxquant.kernels.cpu.activations import FLOATS, LANES, ROUNDER
from jaxquant.kernels.cpu.functions import evaluate
from jaxquant.kernels.operands import After, Coded, Operands, Settings, result_shape
from jaxquant.kernels.program import Program
from jaxquant.native.codegen import Value, f32, i8, i32, vector
from jaxquant.native.ffi import Call

BYTES = vector(i8, LANES)


class Outputs(NamedTuple):
    """What an epilogue reads and writes in a kernel.

    Attributes:
        after: An `After`, with an address in the place of each array.
        rows: How many each batch has.
        coded: The addresses of the codes, and of each row's scale and zero point.
    """

    after: Any
    bounds: Value
    rows: Value
    columns: Value
    floats: Value
    coded: tuple[Value, ...]


class RowTerms(NamedTuple):
    """The scalars that all of one row's outputs share. Rows are numbered through all batches."""

    number: Value
    batch: Value
    residual_grid: tuple[Value, ...]
    # The inverse of the output's scale, and its zero point.
    output_grid: tuple[Value, ...]


@dataclass(frozen=True)
class Epilogue:
    """All that a kernel's code depends on of what follows its product.

    Attributes:
        tree: The structure of the product's `After`.
        codes: The lowest and the highest output code, if codes are wanted.
    """

    tree: PyTreeDef
    program: Program | None
    as_float: bool
    codes: tuple[int, int] | None

    @classmethod
    def of(cls, after: After, settings: Settings) -> "Epilogue":
        spec = settings.output
        codes = (spec.lowest_code, 2**spec.bits - 1) if spec else None
        return cls(jax.tree.structure(after), settings.program, settings.dtype is not None, codes)

    @staticmethod
    def arrays(after: After, settings: Settings) -> list[Any]:
        leaves = jax.tree.leaves(after)
        parts = [x if x.dtype == jnp.uint8 else x.astype(jnp.float32) for x in leaves]
        return [*parts, np.array(settings.bounds, np.float32)]

    def results(self, operands: Operands, settings: Settings) -> list[jax.ShapeDtypeStruct]:
        shape, of = result_shape(operands, settings), jax.ShapeDtypeStruct
        coded = [of(shape, jnp.uint8), *[of(shape[:2], jnp.float32)] * 2] if self.codes else []
        return [of(shape, jnp.float32)] * self.as_float + coded

    def read(self, call: Call, rank: int) -> tuple[Outputs, list[Value]]:
        """Takes the next arguments and results, and gives the results' shape too."""
        after, (bounds,) = call.addresses(self.tree), call.arguments(1)
        results = call.results(self.as_float + 3 * bool(self.codes))
        coded, shape = tuple(y.data for y in results[self.as_float :]), results[0].shape(rank)
        if self.codes:
            with call.f.loop(0, shape[0]) as batch, call.f.loop(0, shape[1]) as row:
                for out, part in zip(coded[1:], after.grid):
                    (out + (batch * shape[1] + row) * 4).store((part + batch * 4).load(f32))
        return Outputs(after, bounds.data, shape[1], shape[-1], results[0].data, coded), shape

    def row(self, out: Outputs, number: Value) -> RowTerms:
        batch, residual, output_grid = number // out.rows, out.after.residual, ()
        parts = residual.grid if isinstance(residual, Coded) else ()
        if self.codes:
            scale, zero_point = ((part + batch * 4).load(f32) for part in out.after.grid)
            # In an empty range any code means zero, and its true inverse would overflow.
            output_grid = 1 / number.f.select(scale <= SMALLEST_SCALE, 1, scale), zero_point  # type: ignore
        return RowTerms(
            number, batch, tuple((part + number * 4).load(f32) for part in parts), output_grid
        )

    def finisher(
        self,
        out: Outputs,
        row: RowTerms,
        column: Value,
        mask: Value | None,
        step: Value | None = None,
        offset: Value | None = None,
    ) -> Callable[[Value, Value], None]:
        """For one row's channels from `column`, a function that stores sums at a flat position.

        If the sums are those of codes, and so are never NaN, `step` is the scale of those. An
        `offset` is added to each sum.
        """
        f, after, residual = column.f, out.after, out.after.residual
        inverse, zero_point = row.output_grid or (None, None)
        # With only codes to store, all arithmetic is in steps of the output's grid.
        in_steps = not (self.as_float or self.program)
        unit: Any = inverse if in_steps else 1

        def by_channel(term: Value) -> Value:
            return (term + (row.batch * out.columns + column) * 4).load(FLOATS, mask)

        scale = (f.value(1, FLOATS) if after.scale is None else by_channel(after.scale)) * unit
        shift = (f.value(-0.0, FLOATS) if after.shift is None else by_channel(after.shift)) * unit
        scale, terms = scale if step is None else scale * step, [*map(by_channel, after.by_channel)]
        shift = shift if offset is None else f.multiply_add(offset, scale, shift)
        lower, upper = ((out.bounds + 4 * i).load(f32) * unit for i in (0, 1))
        residual_scale = row.residual_grid[0] * unit if row.residual_grid else unit
        has_floats = step is None or self.program or isinstance(residual, Value)

        def note_nan(y: Value) -> None:
            is_nan = f.emit("fcmp_unordered", "uno", y, y)
            with f.when((is_nan if mask is None else is_nan & mask).reduce("or")):
                (out.coded[1] + row.number * 4).store(f.value(float("nan"), f32))

        if self.codes:
            low, high = (code - zero_point for code in self.codes)  # type: ignore[operator]
            if in_steps:
                lower, upper = (f.minimum(f.maximum(b, low), high) for b in (lower, upper))
            if not has_floats:
                note_nan((scale + residual_scale) * 0 + shift)

        def finish(y: Value, at: Value) -> None:
            y = f.multiply_add(y, scale, shift)
            if row.residual_grid:
                codes = (residual.codes + at).load(BYTES, mask).to(i32, signed=False).to(f32)
                y = f.multiply_add(codes - row.residual_grid[1], residual_scale, y)
            elif residual is not None:
                y = f.multiply_add((residual + at * 4).load(FLOATS, mask), residual_scale, y)
            y = f.minimum(upper, f.maximum(lower, y))
            if self.program:
                whole = [(term + at * 4).load(FLOATS, mask) for term in after.whole]
                y = evaluate(self.program, [y, *whole, *terms])
            if self.as_float:
                (out.floats + at * 4).store(y, mask)
            if self.codes:
                if has_floats:
                    note_nan(y)
                y = y if in_steps else f.minimum(f.maximum(y * inverse, low), high)
                # The low byte of this float is the code.
                zero = f.emit("fptosi", zero_point, i32)
                (out.coded[0] + at).store(((y + ROUNDER).view(i32) + zero).to(i8), mask)

        return finish


def with_unit(operands: Operands) -> After:
    """`operands.after`, with the factor of each matrix that kernels leave out."""
    after, weights = operands.after, operands.weights
    if weights is None or weights.unit is None:
        return after
    unit = jnp.tile(weights.unit.reshape(-1, 1)[operands.matrix], weights.columns)
    return after._replace(scale=unit if after.scale is None else unit * after.scale)


def cast(results: list[Array], settings: Settings) -> list[Array]:
    """Kernels write floats as float32."""
    return results if settings.dtype is None else [results[0].astype(settings.dtype), *results[1:]]
