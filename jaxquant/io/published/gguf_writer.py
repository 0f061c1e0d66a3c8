"""Writes GGUF files: another file's metadata, with new tensors."""

import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import gguf
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Kind
from tqdm import tqdm

from jaxquant.arrays import Spec
from jaxquant.arrays.formats import FORMATS, Integer
from jaxquant.io.atomic import replacing
from jaxquant.io.file_weight import recut_rows
from jaxquant.io.published.gguf import open_file, shape_of
from jaxquant.io.published.gguf_names import to_gguf
from jaxquant.io.published.gguf_types import TYPES, BlockType, Scales
from jaxquant.io.published.outgoing import CannotHold, Outgoing, StoredRows, check_shapes
from jaxquant.io.tensors import blaming

ADVICE = "For GGUF, quantize the float weights with the preset 'q4_0', 'q4_k' or 'q8_0'."
FLOATS: dict[str, np.dtype] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(jnp.bfloat16),
}
# A minimum is a float16 times a six-bit integer, so it has at most this many binary digits. The
# product of a float32 zero point and a scale gives it back to within this relative error.
MINIMUM_DIGITS, MINIMUM_TOLERANCE = 17, 2.0**-21


class _Entry(NamedTuple):
    """A tensor's line in the header."""

    name: str
    shape: tuple[int, ...]
    kind: Kind = Kind.F32
    offset: int = 0


def write(path: Path, weights: Mapping[str, Outgoing], like: Path) -> None:
    with blaming(f"like={like}"):
        reader = open_file(like)
    weights = to_gguf(weights, reader)
    shapes = {tensor.name: shape_of(tensor) for tensor in reader.tensors}
    check_shapes(weights, shapes)
    with replacing(path) as draft, draft.open("wb") as file:
        # The header's length does not depend on the types, so it can be written last.
        start = file.seek(len(_header(reader, [_Entry(*item) for item in shapes.items()])))
        entries = []
        for tensor in tqdm(reader.tensors, "Writing", unit=" tensors", delay=2, leave=False):
            kind, data = tensor.tensor_type, np.asarray(tensor.data)
            if w := weights.get(tensor.name):
                with blaming(f"at {w.name!r}"):
                    kind, data = _blocks(w) if w.is_stored else _floats(w, tensor)
            entries.append(_Entry(tensor.name, shapes[tensor.name], kind, file.tell() - start))
            file.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
            file.write(bytes(-data.nbytes % int(reader.alignment)))
        file.seek(0)
        file.write(_header(reader, entries))


def _floats(w: Outgoing, old: gguf.ReaderTensor) -> tuple[Kind, np.ndarray]:
    kinds = {dtype: Kind[name] for name, dtype in FLOATS.items()}
    values = w.values(FLOATS.get(old.tensor_type.name, w.source.dtype))
    if values.dtype not in kinds and values.dtype != old.data.dtype:
        raise ValueError(f"it is {values.dtype}, but like= has {old.tensor_type.name}.")
    return kinds.get(values.dtype, old.tensor_type), values


def _blocks(w: Outgoing) -> tuple[Kind, np.ndarray]:
    """Encodes a weight in the first GGUF type that holds its codes and scales exactly."""
    try:
        rows, depth = w.rows(), w.shape[-1]
        if depth % (least := min(kind.size for kind in TYPES.values())):
            raise ValueError(
                f"it has {depth} inputs, and GGUF needs a multiple of {least}. Leave it float, "
                "with a rule whose format is None."
            )
        names = [name for name, kind in TYPES.items() if _suits(kind, rows.spec, depth)]
        if not names:
            raise CannotHold(f"GGUF has no type for {rows.spec}")
        for name in sorted(names, key=lambda name: name.lower() != rows.spec.format):
            if (blocks := _fill(TYPES[name], rows, depth)) is not None:
                return Kind[name], blocks
        raise CannotHold(f"it is {rows.spec} with scales that {' or '.join(names)} would round")
    except CannotHold as error:
        raise ValueError(f"{error}. {ADVICE}") from None


def _suits(kind: BlockType, spec: Spec, depth: int) -> bool:
    levels = FORMATS[kind.format]
    are_integers = isinstance(levels, Integer) and isinstance(spec.levels, Integer)
    return (
        (levels.bits == spec.bits if are_integers else levels == spec.levels)
        and kind.has_minimum != spec.symmetric
        and depth % kind.size == spec.group_length(depth) % kind.group_size == 0
    )


@np.errstate(all="ignore")
def _fill(kind: BlockType, rows: StoredRows, depth: int) -> np.ndarray | None:
    """The blocks `[row, block]`, or None if their scales do not read back as they were."""
    blocks = np.zeros((len(rows.codes), depth // kind.size), kind.record)
    codes = recut_rows(rows.codes, 8, rows.spec.bits).reshape(*blocks.shape, kind.size)
    owners = np.arange(0, depth, kind.group_size) // rows.spec.group_length(depth)

    def by_group(part: np.ndarray) -> np.ndarray:
        return part.astype(np.float32)[:, owners].reshape(*blocks.shape, -1)

    scale, minimum, rounded = by_group(rows.scale), None, None
    if rows.zero_point is not None:
        minimum = by_group(rows.zero_point) * scale
        fraction, exponent = np.frexp(minimum)
        rounded = np.ldexp(np.round(fraction * 2**MINIMUM_DIGITS), exponent - MINIMUM_DIGITS)
        # Where all codes are zero the scale has no effect, and may be the reader's stand-in for 0.
        scale = np.where(codes.reshape(*scale.shape, -1).any(-1), scale, 0)
    kind.write_scales(blocks, Scales(scale, rounded))
    held = kind.read_scales(blocks)
    if not (held.scale == scale).all():
        return None
    if minimum is not None:
        assert held.minimum is not None
        if not np.allclose(held.minimum, minimum, rtol=MINIMUM_TOLERANCE, atol=0):
            return None
    kind.write_codes(blocks, codes)
    return blocks


def _header(reader: gguf.GGUFReader, entries: Sequence[_Entry]) -> bytes:
    """The file's header, with the metadata of `reader` and a line for each tensor.

    The metadata is copied as bytes, since the package's writer refuses some that its reader takes.
    """
    numbers = {
        gguf.Keys.General.QUANTIZATION_VERSION: gguf.GGML_QUANT_VERSION,
        gguf.Keys.General.FILE_TYPE: _file_type(entries),
    }
    fields = [
        b"".join(part.tobytes() for part in field.parts)
        for key, field in reader.fields.items()
        if key not in numbers and not key.startswith("GGUF.")  # The reader makes those up.
    ]
    fields += [
        _string(key) + struct.pack("<II", gguf.GGUFValueType.UINT32, number)
        for key, number in numbers.items()
    ]
    lines = [
        _string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)
        for name, shape, kind, offset in entries
    ]
    start = struct.pack("<IIQQ", gguf.GGUF_MAGIC, gguf.GGUF_VERSION, len(lines), len(fields))
    header = b"".join([start, *fields, *lines])
    return header + bytes(-len(header) % int(reader.alignment))


def _file_type(entries: Sequence[_Entry]) -> int:
    """The label of the type that holds the most values. llama.cpp only shows it."""
    counts = Counter[str]()
    for entry in entries:
        counts[entry.kind.name] += math.prod(entry.shape)
    name, labels = max(counts, key=counts.__getitem__, default=""), gguf.LlamaFileType.__members__
    known = (labels.get(label) for label in (f"MOSTLY_{name}", f"MOSTLY_{name}_S"))
    return next(filter(None, known), gguf.LlamaFileType.ALL_F32)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
