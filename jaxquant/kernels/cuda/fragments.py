"""Decodes packed weights in shared memory into the registers that `wgmma` takes as an operand.

Read as 32-bit words, a line has one word for each of a tile's columns. Each thread fetches the
words that hold its part of the operand, so neither weights nor activations are reordered ahead.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref

from jaxquant.arrays import Spec
from jaxquant.arrays.formats import Float8, Table
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import QUAD, TILE

# An operand has this many columns of weights, and as much depth: 128 bytes of each row.
SIDE = 64

# A Pallas reference, or a view of one.
Ref = Any


@dataclass(frozen=True)
class Decoder:
    spec: Spec
    step: int
    is_interpreted: bool

    @classmethod
    def of(cls, weights, step, is_interpreted):
        return cls(weights.spec, step, is_interpreted)

    def operands(self, weights: Matrices) -> dict[str, Array]:
        """What `decode` reads. To XLA these are the same bytes, so it copies nothing."""
        quads = weights.codes.reshape(*weights.codes.shape[:3], TILE, QUAD)
        parts = {"codes": lax.bitcast_convert_type(quads, jnp.uint32), "scale": weights.scale}
        if weights.scale.dtype == jnp.float8_e8m0fnu:
            parts["scale"] = lax.bitcast_convert_type(weights.scale, jnp.uint8)
        if weights.zero_point is not None:
            parts["zero_point"] = weights.zero_point
        return parts

    def table(self) -> Array | None:
        """A table format's levels, repeated so that each thread of a warpgroup can copy one."""
        levels = self.spec.levels
        return jnp.array(levels.values * 8, jnp.float32) if isinstance(levels, Table) else None

    def span(self, name: str) -> int:
        """The depth that one entry of an operand covers."""
        return 32 // self.spec.bits if name == "codes" else self.spec.group_size or 2**30

    def decode(self, parts: dict[str, Ref], table: Ref, warpgroup: Array, start: int) -> Array:
        """A warpgroup's bfloat16 weights `[column, depth]`, from depth `start` of a step."""
        column, depth = (
            plgpu.broadcasted_iota(jnp.uint32, (SIDE, SIDE), axis, layout=plgpu.Layout.WGMMA)
            for axis in (0, 1)
        )
        tile = warpgroup.astype(jnp.uint32) * (SIDE // TILE) + _quotient(column, TILE)

        def fetch(name: str) -> Array:
            entry = tile * parts[name].shape[1] + _quotient(depth + start, self.span(name))
            return self._gather(parts[name], entry * TILE + (column & TILE - 1))

        levels, bits = self.spec.levels, self.spec.bits
        # A thread's two neighbouring codes lie a byte apart, so they share the first shift.
        quad = _quotient(depth & self.span("codes") - 1, QUAD)
        codes = fetch("codes") >> (depth & 2) * 8 + quad * bits >> (depth & 1) * 8
        scale = fetch("scale")
        if scale.dtype == jnp.uint8:
            # Hopper cannot convert E8M0, which is a bare exponent. The highest one is NaN.
            exponent = scale.astype(jnp.uint32)
            scale = lax.bitcast_convert_type(exponent << 23 | exponent + 1 >> 8, jnp.float32)
        zero_point = fetch("zero_point") if "zero_point" in parts else None
        if isinstance(levels, Table):
            values = self._gather(table, codes & 15)
        elif isinstance(levels, Float8):
            values = lax.bitcast_convert_type(codes.astype(jnp.uint8), levels.dot_dtype)
        else:
            # Two at a time in bfloat16, where that rounds only once.
            is_narrow = bits < 8 and scale.dtype == jnp.bfloat16
            is_whole = zero_point is None or zero_point.dtype != jnp.float32
            dtype = jnp.bfloat16 if is_narrow and is_whole else jnp.float32
            values, offset = _offset_float(codes, bits, dtype)
            if zero_point is None:
                values -= offset + levels.zero
            elif is_whole:
                values -= _offset_float(zero_point, bits, dtype)[0]
            else:
                values = values - offset - zero_point
        if values.dtype != jnp.bfloat16:
            values, scale = values.astype(jnp.float32), scale.astype(jnp.float32)
        return (values * scale).astype(jnp.bfloat16)

    def _gather(self, ref: Ref, positions: Array) -> Array:
        """Reads flat positions of shared memory, for which Pallas has no operation."""
        if self.is_interpreted:
            # The interpreter cannot run inline code.
            return ref[...].ravel().at[positions].get(mode="fill")
        layout, is_signed = plgpu.Layout.WGMMA, False if ref.dtype.kind == "u" else None
        result = plgpu.ShapeDtypeStruct(positions.shape, ref.dtype, layout)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout), return_type=result)
        def gather(_: Any, buffer: ir.Value, positions: mgpu.FragmentedArray) -> Any:
            flat = mgpu.memref_reshape(buffer, (int(np.prod(ref.shape)),))

            def load(position: ir.Value, _: Any) -> ir.Value:
                return memref.load(flat, [arith.index_castui(ir.IndexType.get(), position)])

            return positions.foreach(load, create_array=True, is_signed=is_signed)

        return gather(ref, positions)


def _quotient(x: Array, power_of_two: int) -> Array:
    return x >> power_of_two.bit_length() - 1


def _offset_float(codes: Array, bits: int, dtype: Any) -> tuple[Array, int]:
    """Low bits plus an offset, and that offset: the power of two whose mantissa counts in ones."""
    offset, unsigned = 2 ** jnp.finfo(dtype).nmant, np.dtype(f"u{np.dtype(dtype).itemsize}")
    exponent = np.array(offset, dtype).view(unsigned).item()
    return lax.bitcast_convert_type(codes.astype(unsigned) & 2**bits - 1 | exponent, dtype), offset
