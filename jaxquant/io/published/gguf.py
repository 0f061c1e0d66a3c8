"""Reads GGUF files. A block holds consecutive inputs of one output, with their scales."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import jax.numpy as jnp
import numpy as np

from jaxquant._compat import open_gguf
from jaxquant.arrays.formats import FORMATS
from jaxquant.io.file_weight import FileLeaf, FileWeight, recut_rows
from jaxquant.io.published.gguf_types import TYPES, BlockType
from jaxquant.io.published.weights import build_weight
from jaxquant.io.tensors import LazyTensor, blaming


@dataclass(frozen=True, eq=False, kw_only=True)
class _Dequantized(LazyTensor):
    """A tensor that reads as float32, but reports the type and size that it has in the file."""

    stored: gguf.ReaderTensor

    @property
    def format(self) -> str:
        return self.stored.tensor_type.name

    @property
    def nbytes(self) -> int:
        return self.stored.n_bytes


def read(path: Path, others_as_float: bool) -> dict[str, FileLeaf]:
    tensors = {}
    for tensor in open_file(path).tensors:
        with blaming(f"at {tensor.name!r}"):
            tensors[tensor.name] = _tensor(tensor, others_as_float)
    return tensors


def open_file(path: Path) -> gguf.GGUFReader:
    reader = open_gguf(path)
    if reader.byte_order != "I":
        raise ValueError("GGUF files of the other byte order are not supported.")
    if (split := reader.get_field("split.count")) and split.contents() > 1:
        raise ValueError("it is one part of a split GGUF file. Merge them with llama-gguf-split.")
    return reader


def shape_of(tensor: gguf.ReaderTensor) -> tuple[int, ...]:
    """A tensor's shape in NumPy's order. The file lists the fastest axis first."""
    return tuple(tensor.shape.tolist()[::-1])


def _tensor(tensor: gguf.ReaderTensor, others_as_float: bool) -> FileLeaf:
    kind, data, shape = tensor.tensor_type, np.asarray(tensor.data), shape_of(tensor)
    if data.dtype != np.uint8 or kind.name == "BF16":
        return LazyTensor.of(data.view(jnp.bfloat16) if kind.name == "BF16" else data)
    if block_type := TYPES.get(kind.name):
        return _weight(block_type, shape, data.view(block_type.record))
    if not others_as_float:
        raise ValueError(
            f"GGUF's {kind.name} is not supported, only {', '.join(TYPES)}. "
            "others_as_float=True dequantizes such tensors."
        )
    values = partial(gguf.dequantize, data, kind)
    return _Dequantized(shape, np.dtype(np.float32), values, stored=tensor)


def _weight(kind: BlockType, shape: tuple[int, ...], blocks: np.ndarray) -> FileWeight:
    scale, minimum = kind.read_scales(blocks)
    zero_point = is_flat = None
    if minimum is not None:
        # A group whose scale is zero holds only its minimum, which no zero point can express.
        # Codes of zero give the same values with any other scale.
        is_flat = scale == 0
        scale = np.where(is_flat, np.finfo(np.float16).smallest_subnormal, scale)
        zero_point = minimum.astype(np.float32) / scale

    def read_codes() -> np.ndarray:
        codes = kind.read_codes(blocks)
        if is_flat is not None:
            codes.reshape(*is_flat.shape, -1)[is_flat] = 0
        return recut_rows(codes.reshape(shape), FORMATS[kind.format].bits, 8)

    size = kind.group_size
    return build_weight(
        kind.format, shape, np.float32, read_codes, scale, group_size=size, zero_point=zero_point
    )
