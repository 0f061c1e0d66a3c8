"""GGUF files that the `gguf` package writes and reads."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from tests.helpers import normal

# For the types that the package cannot make, where each block has its float16 numbers.
HALVES = {
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "Q4_K": [0, 1],
    "Q5_K": [0, 1],
    "Q6_K": [-1],
    "Q2_K": [-2, -1],
}


def random_blocks(kind, shape):
    size, length = gguf.GGML_QUANT_SIZES[Kind[kind]]
    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(*shape[:-1], shape[-1] // size, length), dtype="u1")
    for at in HALVES[kind]:
        blocks.view("f2")[..., at] = rng.normal(0, 1e-4, blocks.shape[:-1])
    blocks.view("f2")[..., 0, 0, HALVES[kind][0]] = 0
    return blocks.reshape(*shape[:-1], -1)


def write(path, kinds, shape=(20, 64)):
    """Writes a tensor of each type, and returns them as the package dequantizes them."""
    w = np.array(normal(0, *shape))
    # Blocks that are zero, constant, too flat for a float16 scale, and far from zero.
    w[..., 0, :32], w[..., 0, 32:64] = 0, 0.5
    w[..., 1, :32], w[..., 1, 32:] = 1e-3 + 1e-8 * w[..., 1, :32], 3 + 0.1 * w[..., 1, 32:]
    writer, expected = gguf.GGUFWriter(path, "test"), {}
    writer.add_array("list", [11, 22, 33])
    for kind in kinds:
        data = random_blocks(kind, shape) if kind in HALVES else gguf.quantize(w, Kind[kind])
        writer.add_tensor(kind, data, raw_dtype=Kind[kind])
        expected[kind] = gguf.dequantize(data, Kind[kind])
    finish(writer)
    return expected


def write_floats(path, tensors, architecture="test"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_custom_alignment(64)
    writer.add_token_list([b"a", b"\xff", "é".encode()])
    writer.add_block_count(1)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    for name, x in tensors.items():
        writer.add_tensor(name, np.asarray(x))
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_values(path):
    """Each tensor's type and float32 values."""
    return {
        tensor.name: (tensor.tensor_type.name, gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(path).tensors
    }
