"""How each of GGUF's block types lays out its codes, scales and minimums."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Plane(NamedTuple):
    """Bytes that hold some bits of each code.

    Attributes:
        width: How many bits of a code it holds.
        run: The codes go in runs of this many bytes. The lowest bits of each byte in a run come
            first, then the next bits of each, and so on.
    """

    width: int
    run: int

    def split(self, data: np.ndarray) -> np.ndarray:
        runs = data.reshape(*data.shape[:-1], -1, 1, self.run)
        return (runs >> self._shifts() & 2**self.width - 1).reshape(*data.shape[:-1], -1)

    def join(self, fields: np.ndarray) -> np.ndarray:
        runs = fields.reshape(*fields.shape[:-1], -1, 8 // self.width, self.run)
        shifted = (runs & 2**self.width - 1) << self._shifts()
        return np.bitwise_or.reduce(shifted, -2).reshape(*fields.shape[:-1], -1)

    def _shifts(self) -> np.ndarray:
        return np.arange(0, 8, self.width, dtype=np.uint8)[:, None]


class Scales(NamedTuple):
    """A scale and minimum for each `[row, block, group]`. A value is `level * scale - minimum`."""

    scale: np.ndarray
    minimum: np.ndarray | None = None


@dataclass(frozen=True)
class BlockType:
    """The layout of one GGUF type.

    Here a block is one group, with a float16 scale and perhaps a float16 offset. The subclasses
    have several groups in a block, whose scales are multiples of one `unit`.

    Attributes:
        format: The format that it loads as.
        record: The fields of a block.
        low: How the field `low` holds the codes, or their low four bits.
        high: How the field `high` holds their other bits, if they have more.
        size: How many values a block holds.
        group_size: How many values share a scale.
    """

    format: str
    record: np.dtype
    low: Plane
    high: Plane | None = None
    size: int = 32
    group_size: int = 32

    @property
    def has_minimum(self) -> bool:
        return "offset" in (self.record.names or ())

    def read_codes(self, blocks: np.ndarray) -> np.ndarray:
        """The unsigned codes, `[row, block, value]`."""
        codes = self.low.split(blocks["low"]) ^ self._sign_bit()
        return codes | self.high.split(blocks["high"]) << 4 if self.high else codes

    def write_codes(self, blocks: np.ndarray, codes: np.ndarray) -> None:
        blocks["low"] = self.low.join(codes ^ self._sign_bit())
        if self.high:
            blocks["high"] = self.high.join(codes >> 4)

    def read_scales(self, blocks: np.ndarray) -> Scales:
        return Scales(blocks["unit"], -blocks["offset"] if self.has_minimum else None)

    def write_scales(self, blocks: np.ndarray, scales: Scales) -> None:
        """Stores scales with no check. The caller reads them back to see if the type held them."""
        blocks["unit"] = scales.scale
        if scales.minimum is not None:
            blocks["offset"] = -scales.minimum

    def _sign_bit(self) -> int:
        """Only codes of a whole byte are signed."""
        return 128 if self.low.width == 8 else 0


class _WithMinimums(BlockType):
    """Eight scales and eight minimums of six bits. The last four of each are split in two."""

    def read_scales(self, blocks: np.ndarray) -> Scales:
        first, nibbles = blocks["multiples"][..., :8], blocks["multiples"][..., 8:]
        last = Plane(4, 4).split(nibbles) | first >> 6 << 4
        multiples = np.concatenate([x.reshape(*x.shape[:-1], 2, 4) for x in (first & 63, last)], -1)
        return Scales(
            blocks["unit"].astype(np.float32) * multiples[..., 0, :],
            blocks["offset"].astype(np.float32) * multiples[..., 1, :],
        )

    def write_scales(self, blocks: np.ndarray, scales: Scales) -> None:
        assert scales.minimum is not None
        blocks["unit"], scale = _factor(scales.scale, 0, 63)
        blocks["offset"], minimum = _factor(scales.minimum, 0, 63)
        first, last = np.split(np.stack([scale, minimum], -2).astype(np.uint8), 2, -1)
        first, last = (x.reshape(*blocks.shape, 8) for x in (first, last))
        blocks["multiples"] = np.concatenate([first | last >> 4 << 6, Plane(4, 4).join(last)], -1)


class _WithByteScales(BlockType):
    """Sixteen scales, each a signed byte."""

    def read_scales(self, blocks: np.ndarray) -> Scales:
        return Scales(blocks["unit"].astype(np.float32) * blocks["multiples"].view(np.int8))

    def write_scales(self, blocks: np.ndarray, scales: Scales) -> None:
        blocks["unit"], multiples = _factor(scales.scale, -128, 127)
        blocks["multiples"] = multiples.view(np.uint8)


class _WithSixBitScales(BlockType):
    """Eight scales from -32 to 31: the high two bits of all, and then their low four."""

    def read_scales(self, blocks: np.ndarray) -> Scales:
        high, low = np.split(blocks["multiples"], [2], -1)
        multiples = (Plane(2, 1).split(high) << 4 | Plane(4, 1).split(low)).view(np.int8) - 32
        return Scales(blocks["unit"].astype(np.float32) * multiples)

    def write_scales(self, blocks: np.ndarray, scales: Scales) -> None:
        blocks["unit"], multiples = _factor(scales.scale, -32, 31)
        fields = (multiples + 32).view(np.uint8)
        planes = Plane(2, 1).join(fields >> 4), Plane(4, 1).join(fields)
        blocks["multiples"] = np.concatenate(planes, -1)


def _factor(values: np.ndarray, least: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Splits each block's `values` into a float16 unit and whole multiples of it.

    The multiples lie from `least` to `most`. A block that has no such split gets zeros.
    """
    rows = values.reshape(-1, values.shape[-1])
    extremes = np.take_along_axis(rows, abs(rows).argmax(1)[:, None], 1)
    units, multiples = np.zeros(extremes.shape, np.float16), np.zeros(rows.shape, np.int8)
    left = np.flatnonzero(extremes)
    for count in sorted(set(range(least, most + 1)) - {0}, key=abs, reverse=True):
        unit = (extremes[left] / count).astype(np.float16).astype(np.float32)
        whole = np.round(rows[left] / unit).clip(least, most)
        fits = (whole * unit == rows[left]).all(1)
        units[left[fits]], multiples[left[fits]] = unit[fits], whole[fits]
        left = left[~fits]
    return units.reshape(*values.shape[:-1], 1), multiples.reshape(values.shape)


def _record(**fields: int) -> np.dtype:
    """A block's dtype, from each field's size in bytes. `unit` and `offset` are float16."""
    entries: list[Any] = [
        (name, "<f2", (1,)) if name in ("unit", "offset") else (name, "u1", (size,))
        for name, size in fields.items()
    ]
    return np.dtype(entries)


_HALVES, _K_HALVES = Plane(4, 16), Plane(4, 32)
_K_SCALES = {"unit": 2, "offset": 2, "multiples": 12}

TYPES = {
    "Q4_0": BlockType("int4", _record(unit=2, low=16), _HALVES),
    "Q4_1": BlockType("int4", _record(unit=2, offset=2, low=16), _HALVES),
    "Q5_0": BlockType("int5", _record(unit=2, high=4, low=16), _HALVES, Plane(1, 1)),
    "Q5_1": BlockType("int5", _record(unit=2, offset=2, high=4, low=16), _HALVES, Plane(1, 1)),
    "Q8_0": BlockType("int8", _record(unit=2, low=32), Plane(8, 1)),
    "IQ4_NL": BlockType("iq4_nl", _record(unit=2, low=16), _HALVES),
    "Q4_K": _WithMinimums("q4_k", _record(**_K_SCALES, low=128), _K_HALVES, size=256),
    "Q5_K": _WithMinimums(
        "q5_k", _record(**_K_SCALES, high=32, low=128), _K_HALVES, Plane(1, 32), size=256
    ),
    "Q6_K": _WithByteScales(
        "int6",
        _record(low=128, high=64, multiples=16, unit=2),
        Plane(4, 64),
        Plane(2, 32),
        size=256,
        group_size=16,
    ),
    "IQ4_XS": _WithSixBitScales("iq4_nl", _record(unit=2, multiples=6, low=128), _HALVES, size=256),
}
