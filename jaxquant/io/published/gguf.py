"""GGUF files. A block is 32 inputs of one output: float16 parameters, and then its codes."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import jax.numpy as jnp
import numpy as np

from jaxquant._compat import open_gguf
from jaxquant.io.file_weight import FileWeight, refield
from jaxquant.io.published.weights import unsigned, weight
from jaxquant.io.tensors import Tensor, blaming

BLOCK = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class _Dequantized(Tensor):
    """Reads as float32, but tells its type and size in the file."""

    stored: gguf.ReaderTensor

    @property
    def format(self) -> str:
        return self.stored.tensor_type.name

    @property
    def nbytes(self) -> int:
        return self.stored.n_bytes


def read(path: Path, others_as_float: bool) -> dict[str, Tensor | FileWeight]:
    reader = open_gguf(path)
    if reader.byte_order != "I":
        raise ValueError("GGUF files of the other byte order are not supported.")
    if (split := reader.get_field("split.count")) and split.contents() > 1:
        raise ValueError("it is one part of a split GGUF file. Merge them with llama-gguf-split.")
    tensors = {}
    for tensor in reader.tensors:
        with blaming(f"at {tensor.name!r}"):
            tensors[tensor.name] = _tensor(tensor, others_as_float)
    return tensors


def _tensor(tensor: gguf.ReaderTensor, others_as_float: bool) -> Tensor | FileWeight:
    kind, data = tensor.tensor_type, np.asarray(tensor.data)
    shape = tuple(tensor.shape.tolist()[::-1])
    if data.dtype != np.uint8 or kind.name == "BF16":
        return Tensor.of(data.view(jnp.bfloat16) if kind.name == "BF16" else data)
    if kind.name in ("Q4_0", "Q4_1", "Q8_0"):
        blocks = data.reshape(*shape[:-1], -1, gguf.GGML_QUANT_SIZES[kind][1])
        return _weight(kind.name, shape, blocks)
    if not others_as_float:
        raise ValueError(
            f"GGUF's {kind.name} is not supported, only Q4_0, Q4_1 and Q8_0. "
            "others_as_float=True dequantizes such tensors."
        )
    values = partial(gguf.dequantize, data, kind)
    return _Dequantized(shape, np.dtype(np.float32), values, stored=tensor)


def _weight(kind: str, shape: tuple[int, ...], blocks: np.ndarray) -> FileWeight:
    bits, header = (8 if kind == "Q8_0" else 4), (4 if kind == "Q4_1" else 2)
    parameters, codes = blocks[..., :header].view(np.float16), blocks[..., header:]
    scale, zero_point = parameters[..., 0], None
    if kind == "Q4_1":
        # Values are `code * scale + minimum`. With no scale, they become `(0 + minimum) * 1`.
        scale = np.where(scale == 0, np.float16(1), scale)
        zero_point = -parameters[..., 1].astype(np.float32) / scale

    def strings() -> np.ndarray:
        if bits == 8:
            return unsigned(codes).reshape(*shape[:-1], -1)
        pairs = codes if zero_point is None else codes * (parameters[..., :1] != 0)
        # Low nibbles hold the first half of a block, and high ones the second.
        return refield(np.concatenate([pairs & 15, pairs >> 4], -1).reshape(shape), 4, 8)

    return weight(
        f"int{bits}", shape, np.float32, strings, scale, group_size=BLOCK, zero_point=zero_point
    )
