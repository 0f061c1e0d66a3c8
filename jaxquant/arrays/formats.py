"""Number formats. Each maps values, in units of the scale, to unsigned codes and back."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxquant.ops.numerics import rounded


@dataclass(frozen=True)
class Integer:
    """Evenly spaced levels: `code - zero_point`."""

    bits: int

    @property
    def zero(self) -> int:
        """The code of zero, unless a zero point says otherwise."""
        return 2 ** (self.bits - 1)

    @property
    def largest(self) -> float:
        return self.zero - 1

    def encode(self, steps: Array, zero_point: Any, lowest: int, noise: Array | None) -> Array:
        """The nearest codes, as floats. `noise` in [0, 1) makes the rounding stochastic."""
        whole = jnp.round(steps) if noise is None else jnp.floor(rounded(steps) + noise)
        return jnp.clip(whole + zero_point, lowest, 2**self.bits - 1)

    def decode(self, codes: Array, zero_point: Any) -> Array:
        return codes.astype(jnp.float32) - zero_point

    @property
    def dot_dtype(self) -> Any:
        """The dtype in which hardware multiplies its levels, if there is one."""
        return jnp.int8 if self.bits <= 8 else None


@dataclass(frozen=True)
class Float8:
    """An 8-bit float, whose code is its bit pattern. It saturates and has no zero point."""

    dot_dtype: Any
    bits = 8
    zero = 0

    @property
    def largest(self) -> float:
        return float(jnp.finfo(self.dot_dtype).max)

    def encode(self, steps: Array, zero_point: Any, lowest: int, noise: Array | None) -> Array:
        if noise is not None:
            info = jnp.finfo(self.dot_dtype)
            spacing = jnp.ldexp(1.0, jnp.maximum(jnp.frexp(steps)[1] - 1, info.minexp) - info.nmant)
            steps = jnp.floor(steps / spacing + noise) * spacing
        levels = jnp.clip(steps, -self.largest, self.largest).astype(self.dot_dtype)
        return lax.bitcast_convert_type(levels, jnp.uint8).astype(jnp.float32)

    def decode(self, codes: Array, zero_point: Any) -> Array:
        return lax.bitcast_convert_type(codes.astype(jnp.uint8), self.dot_dtype).astype(jnp.float32)


Format = Integer | Float8

FORMATS: dict[str, Format] = {
    **{f"int{bits}": Integer(bits) for bits in (2, 3, 4, 5, 6, 7, 8, 16)},
    "fp8_e4m3": Float8(jnp.float8_e4m3fn),
    "fp8_e5m2": Float8(jnp.float8_e5m2),
}
