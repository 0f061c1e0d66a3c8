"""Decodes packed weights in shared memory into the registers that `wgmma` takes as an operand.

Read as 32-bit words, a line has one word for each of a tile's columns. Each thread fetches the
words that hold its part of the operand, so neither weights nor activations are reordered ahead.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector

from jaxquant.arrays import Spec
from jaxquant.arrays.formats import Float8, Table
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.tiles import QUAD, TILE

# An operand has this many columns of weights, and as much depth: 128 bytes of each row.
SIDE = 64
# In each run of this much depth, a thread holds two neighbouring values of two columns.
RUN = 8
LAYOUT = plgpu.Layout.WGMMA
# The number of threads in a warpgroup.
THREADS = 128

# A Pallas reference, or a view of one.
Ref = Any


@dataclass(frozen=True)
class FragmentDecoder:
    """Gives what `Matrices.dequantize` does, without `unit` and rounded once to bfloat16."""

    spec: Spec
    scale_dtype: Any
    is_interpreted: bool

    def operands(self, weights: Matrices) -> dict[str, Array]:
        """What `decode` reads, as unsigned integers of the same bytes, so XLA copies none."""
        quads = weights.codes.reshape(*weights.codes.shape[:3], TILE, QUAD)
        parts = {
            "codes": lax.bitcast_convert_type(quads, jnp.uint32),
            "scale": _bits(weights.scale),
        }
        if weights.zero_point is not None:
            parts["zero_point"] = _bits(weights.zero_point)
        return parts

    def table(self) -> Array | None:
        """A table format's levels, repeated so that each thread of a warpgroup can copy one."""
        levels = self.spec.levels
        if not isinstance(levels, Table):
            return None
        return jnp.asarray(np.resize(np.array(levels.values, "f4").view("u4"), THREADS))

    def span(self, name: str) -> int:
        """The depth that one entry of an operand covers."""
        return 32 // self.spec.bits if name == "codes" else self.spec.group_size or 2**30

    def decode(self, parts: dict[str, Ref], table: Ref, warpgroup: Array, start: int) -> Array:
        """A warpgroup's bfloat16 weights `[column, depth]`, from depth `start` of a step."""
        levels, bits = self.spec.levels, self.spec.bits
        column, depth = _iota(RUN, 0), _iota(RUN, 1)
        tile = warpgroup.astype(jnp.uint32) * (SIDE // TILE) + _quotient(column, TILE)

        def fetch(name: str) -> Array:
            span, entries = self.span(name), parts[name].shape[1]
            first = (tile * entries + _quotient(depth, span)) * TILE + (column & (TILE - 1))
            offsets = [run // span * TILE for run in range(start, start + SIDE, RUN)]
            return self._gather(parts[name], first, offsets, in_pairs=True)

        # A thread's two neighbouring codes lie a byte apart, so they share the first shift.
        member = _iota(SIDE, 1) & (self.span("codes") - 1)
        pair = fetch("codes") >> ((member & 2) * 8 + _quotient(member, QUAD) * bits)
        codes = pair >> ((member & 1) * 8)
        scale = self._scale(fetch("scale"))
        if isinstance(levels, Table):
            entries = self._gather(table, codes & 15, [0], in_pairs=False)
            values = lax.bitcast_convert_type(entries, jnp.float32)
        elif isinstance(levels, Float8):
            values = lax.bitcast_convert_type(codes.astype(jnp.uint8), levels.dot_dtype)
        else:
            values = self._integers(codes, fetch("zero_point") if "zero_point" in parts else None)
        if values.dtype != jnp.bfloat16:
            values, scale = values.astype(jnp.float32), scale.astype(jnp.float32)
        return (values * scale).astype(jnp.bfloat16)

    def _scale(self, bits: Array) -> Array:
        if self.scale_dtype != jnp.float8_e8m0fnu:
            return lax.bitcast_convert_type(bits, self.scale_dtype)
        # Hopper cannot convert E8M0, which is a bare exponent. The highest one is NaN.
        exponent = bits.astype(jnp.uint32)
        return lax.bitcast_convert_type((exponent << 23) | ((exponent + 1) >> 8), jnp.float32)

    def _integers(self, codes: Array, zero_point: Array | None) -> Array:
        """Subtracts the zero points, in bfloat16 if that is exact, which takes two at a time."""
        is_whole = zero_point is None or zero_point.dtype == jnp.uint8
        is_narrow = is_whole and self.spec.bits < 8 and self.scale_dtype == jnp.bfloat16
        dtype = np.dtype(jnp.bfloat16 if is_narrow else jnp.float32)
        # The mantissa of this power of two counts in ones, so setting its bits converts an
        # integer. The conversion instruction is slower.
        offset, unsigned = 2 ** jnp.finfo(dtype).nmant, f"u{dtype.itemsize}"
        exponent, mask = np.array(offset, dtype).view(unsigned).item(), 2**self.spec.bits - 1

        def plus_offset(bits: Array) -> Array:
            return lax.bitcast_convert_type((bits.astype(unsigned) & mask) | exponent, dtype)

        if zero_point is None:
            return plus_offset(codes) - (offset + self.spec.levels.zero)
        if is_whole:
            return plus_offset(codes) - plus_offset(zero_point)
        return plus_offset(codes) - offset - lax.bitcast_convert_type(zero_point, jnp.float32)

    def _gather(self, ref: Ref, positions: Array, offsets: Sequence[int], in_pairs: bool) -> Array:
        """Reads unsigned integers from shared memory, which Pallas cannot index by an array.

        Args:
            ref: The buffer, taken as flat.
            positions: `[column, depth]`.
            offsets: Each is added to `positions` for one piece of the result, side by side.
                As constants, they spare a register for each address.
            in_pairs: Whether each even position serves its odd neighbour too, with one load.
        """
        if self.is_interpreted:
            # The interpreter cannot run inline code.
            flat, at = ref[...].ravel(), positions[:, ::2].repeat(2, 1) if in_pairs else positions
            return jnp.hstack([flat.at[at + offset].get(mode="fill") for offset in offsets])
        size, width = math.prod(ref.shape), positions.shape[1]
        result_type = plgpu.ShapeDtypeStruct((SIDE, width * len(offsets)), ref.dtype, LAYOUT)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), LAYOUT), return_type=result_type)
        def gather(_: Any, buffer: ir.Value, positions: mgpu.FragmentedArray) -> Any:
            flat = mgpu.memref_reshape(buffer, (size,))

            @cache
            def load(pair: ir.Value, member: int, offset: int) -> ir.Value:
                at = arith.index_castui(ir.IndexType.get(), vector.extract(pair, [], [member]))
                return memref.load(mgpu.memref_slice(flat, slice(offset, size)), [at])

            element = ir.MemRefType(buffer.type).element_type
            zeros = partial(mgpu.FragmentedArray.splat, mgpu.c(0, element), is_signed=False)
            result = zeros(result_type.shape, positions.layout)
            for n, offset in enumerate(offsets):
                piece = zeros(positions.shape, positions.layout)
                for i, pair in np.ndenumerate(positions.registers):
                    values = [load(pair, 0 if in_pairs else member, offset) for member in (0, 1)]
                    piece.registers[i] = vector.from_elements(
                        ir.VectorType.get([2], element), values
                    )
                result[:, n * width : (n + 1) * width] = piece
            return result

        return gather(ref, positions)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")


def _iota(width: int, axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.uint32, (SIDE, width), axis, layout=LAYOUT)


def _quotient(x: Array, power_of_two: int) -> Array:
    return x >> (power_of_two.bit_length() - 1)
