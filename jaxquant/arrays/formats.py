"""Number formats. Each maps values, in units of the scale, to unsigned codes and back."""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxquant.ops.numerics import unfused

ZeroPoint = Array | int


@dataclass(frozen=True, kw_only=True)
class Format:
    """A number format: the levels that its codes stand for, in units of the scale.

    Attributes:
        bits: The width of one code.
        largest: The highest level.
        zero: The code of zero, unless a zero point says otherwise.
        dot_dtype: The dtype in which hardware multiplies its levels, if there is one.
        group_size: The group size that its specification fixes, if any.
        scale_dtype: The dtype of scales that its specification fixes, if any. E8M0 scales are
            powers of two, and E4M3 ones are multiples of one float32 scale for the whole matrix.
        search: The value of `Spec.search` that it fixes, if any.
        portable: Whether it is another runtime's own, and so implies `Spec.portable`.
    """

    bits: int
    largest: float
    zero: int = 0
    dot_dtype: Any = None
    group_size: int | None = None
    scale_dtype: Any = None
    search: bool | None = None
    portable: bool = False

    @property
    def fits_int8(self) -> bool:
        """Whether its levels are integers that the integer kernels take as they are."""
        return self.dot_dtype == jnp.int8

    def encode(
        self, steps: Array, zero_point: ZeroPoint, lowest: int, noise: Array | None
    ) -> Array:
        """Rounds values in units of the scale to codes from `lowest` up, which it gives as floats.

        With `noise`, uniform in [0, 1), the rounding is stochastic.
        """
        raise NotImplementedError

    def as_levels(self, codes: Array, dtype: DTypeLike) -> Array:
        """The levels that codes stand for if the zero point is `zero`."""
        raise NotImplementedError

    def decode(self, codes: Array, zero_point: ZeroPoint) -> Array:
        """The float32 levels that codes stand for. Only integer formats use the zero point."""
        return self.as_levels(codes, jnp.float32)


@dataclass(frozen=True, kw_only=True)
class Integer(Format):
    """Evenly spaced levels: `code - zero_point`."""

    @classmethod
    def of(cls, bits: int, **fixed: Any) -> "Integer":
        zero, dot_dtype = 2 ** (bits - 1), jnp.int8 if bits <= 8 else None
        return cls(bits=bits, largest=zero - 1, zero=zero, dot_dtype=dot_dtype, **fixed)

    def encode(
        self, steps: Array, zero_point: ZeroPoint, lowest: int, noise: Array | None
    ) -> Array:
        whole = jnp.round(steps) if noise is None else jnp.floor(unfused(steps) + noise)
        return jnp.clip(whole + zero_point, lowest, 2**self.bits - 1)

    def as_levels(self, codes: Array, dtype: DTypeLike) -> Array:
        return (codes.astype(jnp.int32) - self.zero).astype(dtype)

    def decode(self, codes: Array, zero_point: ZeroPoint) -> Array:
        return codes.astype(jnp.float32) - zero_point


@dataclass(frozen=True, kw_only=True)
class Blocked(Integer):
    """GGUF's K-quants: `code * scale - minimum`, so that the zero point lies between two codes.

    Attributes:
        groups: How many groups make a block, which has a float16 unit for its scales, and another
            for its minimums.
        largest_multiple: The most units that a scale or a minimum can be.
        otherwise: The format of a weight whose depth is not a whole number of blocks.
    """

    groups: int = 8
    largest_multiple: int = 63
    otherwise: str

    def encode(
        self, steps: Array, zero_point: ZeroPoint, lowest: int, noise: Array | None
    ) -> Array:
        return super().encode(unfused(steps) + unfused(jnp.asarray(zero_point)), 0, lowest, noise)


@dataclass(frozen=True, kw_only=True)
class Float8(Format):
    """An 8-bit float, whose code is its bit pattern. It saturates."""

    def encode(
        self, steps: Array, zero_point: ZeroPoint, lowest: int, noise: Array | None
    ) -> Array:
        # Rounding is spelled out, since on a GPU XLA drops a cast that is later undone.
        info = jnp.finfo(self.dot_dtype)
        exponent = lax.bitcast_convert_type(steps, jnp.int32) >> 23 & 0xFF
        exponent = jnp.clip(exponent, 127 + info.minexp, 127 + info.maxexp) - info.nmant
        spacing, inverse = (
            lax.bitcast_convert_type(e << 23, jnp.float32) for e in (exponent, 254 - exponent)
        )
        steps = steps * inverse
        steps = (jnp.round(steps) if noise is None else jnp.floor(steps + noise)) * spacing
        levels = jnp.clip(steps, -self.largest, self.largest).astype(self.dot_dtype)
        return lax.bitcast_convert_type(levels, jnp.uint8).astype(jnp.float32)

    def as_levels(self, codes: Array, dtype: DTypeLike) -> Array:
        return lax.bitcast_convert_type(codes.astype(jnp.uint8), self.dot_dtype).astype(dtype)


@dataclass(frozen=True, kw_only=True)
class Table(Format):
    """Sixteen listed levels. A tie goes to the even code."""

    values: tuple[float, ...]
    bits: int = 4

    def encode(
        self, steps: Array, zero_point: ZeroPoint, lowest: int, noise: Array | None
    ) -> Array:
        levels, order = np.unique(self.values, return_index=True)
        codes = jnp.full(steps.shape, order[0], jnp.float32)
        for below, level, code in zip(levels.tolist(), levels[1:].tolist(), order[1:].tolist()):
            border = level - (level - below) * (0.5 if noise is None else noise)
            codes = jnp.where(steps > border if code % 2 else steps >= border, code, codes)
        return codes

    def as_levels(self, codes: Array, dtype: DTypeLike) -> Array:
        return jnp.array(self.values, dtype).at[codes.astype(jnp.int32)].get(mode="clip")


def _normal_quantiles() -> tuple[float, ...]:
    """NF4 (Dettmers et al., 2023): seven negative and eight positive quantiles, and zero."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    negative, positive = (
        [NormalDist().inv_cdf(p) for p in np.linspace(0.5, outermost, count + 1)]
        for count in (7, 8)
    )
    return tuple(level / positive[-1] for level in [-q for q in negative[:0:-1]] + positive)


E4M3 = Float8(bits=8, largest=448, dot_dtype=jnp.float8_e4m3fn)
_E2M1 = Table(largest=6, values=tuple(s * m for s in (1, -1) for m in (0, 0.5, 1, 1.5, 2, 3, 4, 6)))
_MICROSCALING: dict[str, Any] = {"group_size": 32, "scale_dtype": jnp.float8_e8m0fnu}
_GGUF: dict[str, Any] = {"group_size": 32, "scale_dtype": jnp.float16, "portable": True}
_K_QUANT = _GGUF | {"scale_dtype": jnp.float32, "search": True}
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

FORMATS: dict[str, Format] = {
    **{f"int{bits}": Integer.of(bits) for bits in (2, 3, 4, 5, 6, 7, 8, 16)},
    "fp8_e4m3": E4M3,
    "fp8_e5m2": Float8(bits=8, largest=57344, dot_dtype=jnp.float8_e5m2),
    "nf4": Table(largest=1, zero=7, values=_normal_quantiles(), scale_dtype=jnp.float32),
    "mxfp8": replace(E4M3, **_MICROSCALING),
    "mxfp4": replace(_E2M1, **_MICROSCALING),
    "nvfp4": replace(_E2M1, group_size=16, scale_dtype=jnp.float8_e4m3fn),
    "q4_0": Integer.of(4, search=True, **_GGUF),
    "q5_0": Integer.of(5, search=True, **_GGUF),
    "q8_0": Integer.of(8, search=False, **_GGUF),
    "q4_k": Blocked.of(4, otherwise="q5_0", **_K_QUANT),
    "q5_k": Blocked.of(5, otherwise="q8_0", **_K_QUANT),
    "iq4_nl": Table(largest=113, zero=8, values=_IQ4, **_GGUF),
}
