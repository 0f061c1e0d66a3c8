"""What every layer kernel shares: its operands, and the end of each output pixel's way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxquant.arrays import Spec
from jaxquant.arrays.rounding import SMALLEST_SCALE
from jaxquant.kernels.cpu.activations import ROUNDER
from jaxquant.native.codegen import Value, f32, i8, i32, i64, vector
from jaxquant.native.ffi import Call, Operand
from jaxquant.native.kernel import Kernel

LANES = 16
FLOATS, BYTES = vector(f32, LANES), vector(i8, LANES)
GEOMETRY = ("taps_y", "taps_x", "stride_y", "stride_x", "step_y", "step_x", "top", "left", "parts")


@dataclass(frozen=True)
class Ends:
    """The forms of a layer's input, residual and results."""

    is_coded: bool
    # None if there is no residual, else whether it is coded.
    residual_is_coded: bool | None
    as_float: bool
    # The lowest and highest output code.
    codes: tuple[int, int] | None

    @classmethod
    def of(cls, operands: Any, spec: Spec | None, as_float: bool) -> "Ends":
        residual = None if operands.residual is None else isinstance(operands.residual, tuple)
        codes = (spec.lowest_code, 2**spec.bits - 1) if spec else None
        return cls(isinstance(operands.x, tuple), residual, as_float, codes)


@dataclass(frozen=True)
class LayerKernel(Kernel):
    ends: Ends

    def launch(self, o: Any, window: Any, results: Sequence[Any], *weights: Array) -> Any:
        """Passes every common operand, with a stand-in for each that is absent."""
        pairs = [
            v if isinstance(v, tuple) else (o.bounds if v is None else v, o.bounds) for v in o[:2]
        ]
        (top, _), (left, _) = window.padding
        geometry = (*window.size, *window.strides, *window.dilation, top, left, window.groups)
        grids = o.bounds if o.output_grids is None else o.output_grids
        common = *pairs[0], *pairs[1], grids, o.affine, o.bounds, jnp.array(geometry, jnp.int32)
        return self.call(results, *common, *weights)

    def read_operands(self, call: Call, weight_count: int) -> tuple[Any, Sequence[Operand]]:
        names = ("x", "x_grids", "residual", "residual_grids", "given_grids", "affine", "bounds")
        operands, results = (
            call.arguments(8 + weight_count),
            call.results(self.ends.as_float + 2 * bool(self.ends.codes)),
        )
        p = SimpleNamespace(**{name: operand.data for name, operand in zip(names, operands)})
        for i, name in enumerate(GEOMETRY):
            setattr(p, name, (operands[7].data + 4 * i).load(i32).to(i64))
        p.examples, p.height, p.width, p.channels = operands[0].shape(4)
        _, p.out_height, p.out_width, p.columns = results[0].shape(4)
        p.y = results[0].data
        if self.ends.codes:
            p.y_codes, p.y_grids = results[-2].data, results[-1].data
            call.f.copy(p.y_grids, p.given_grids, p.examples * 8)
        return p, operands[8:]

    @property
    def item_bytes(self) -> int:
        return 1 if self.ends.is_coded else 4

    def example_terms(self, p: Any, example: Value) -> dict[str, Value]:
        """The scales and zero points of one example."""
        ends, terms = self.ends, {"example": example}
        used = {"x": ends.is_coded, "residual": ends.residual_is_coded, "given": ends.codes}
        for name in filter(used.get, used):
            grid = getattr(p, f"{name}_grids") + example * 8
            terms[f"{name}_scale"], terms[f"{name}_zero"] = grid.load(f32), (grid + 4).load(f32)
        if ends.codes:
            # In an empty range any code means zero, and its true inverse would overflow.
            scale = terms["given_scale"]
            terms["inverse"] = 1 / p.f.select(scale <= SMALLEST_SCALE, 1, scale)
        return terms

    def finisher(
        self, p: Any, terms: dict[str, Value], column: Value, mask: Value | None
    ) -> Callable[[Value, Value], None]:
        """For one example's channels from `column`, a function that stores outputs.

        It takes them in units of the input's scale, and their flat position.
        """
        f, ends = p.f, self.ends
        # With no floats to store, all arithmetic is in steps of the output's grid.
        unit = 1 if ends.as_float else terms["inverse"]
        scale, shift = (
            (p.affine + (row * p.columns + column) * 4).load(FLOATS, mask) * unit for row in (0, 1)
        )
        lower, upper = ((p.bounds + 4 * i).load(f32) * unit for i in (0, 1))
        scale = scale * terms["x_scale"] if ends.is_coded else scale
        residual_scale = terms["residual_scale"] * unit if ends.residual_is_coded else unit
        # No code is NaN, so with only codes for inputs these terms alone can bring one.
        has_float_input = not ends.is_coded or ends.residual_is_coded is False

        def note_nan(y: Value) -> None:
            is_nan = f.emit("fcmp_unordered", "uno", y, y)
            with f.when((is_nan if mask is None else is_nan & mask).reduce("or")):
                (p.y_grids + terms["example"] * 8).store(f.value(float("nan"), f32))

        if ends.codes:
            low, high = (code - terms["given_zero"] for code in ends.codes)
            zero = f.emit("fptosi", terms["given_zero"], i32)
            if not ends.as_float:
                lower, upper = (f.minimum(f.maximum(b, low), high) for b in (lower, upper))
            if not has_float_input:
                note_nan((scale + residual_scale) * 0 + shift)

        def finish(y: Value, at: Value) -> None:
            y = f.multiply_add(y, scale, shift)
            if ends.residual_is_coded:
                codes = (p.residual + at).load(BYTES, mask).to(i32, signed=False).to(f32)
                y = f.multiply_add(codes - terms["residual_zero"], residual_scale, y)
            elif ends.residual_is_coded is not None:
                y = f.multiply_add((p.residual + at * 4).load(FLOATS, mask), residual_scale, y)
            if ends.codes and has_float_input:
                note_nan(y)
            y = f.minimum(upper, f.maximum(lower, y))
            if ends.as_float:
                (p.y + at * 4).store(y, mask)
            if ends.codes:
                if ends.as_float:
                    y = f.minimum(f.maximum(y * terms["inverse"], low), high)
                # The low byte of this float is the code.
                (p.y_codes + at).store(((y + ROUNDER).view(i32) + zero).to(i8), mask)

        return finish
