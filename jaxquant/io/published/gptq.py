"""GPTQ and AWQ layers, which name their tensors alike but pack them along different axes."""

import math
import re

import numpy as np

from jaxquant.io.file_weight import FileWeight, recut_rows
from jaxquant.io.published.weights import as_bytes, build_weight, check_type
from jaxquant.io.tensors import Config, LazyTensor

PARTS = ("qweight", "qzeros", "scales", "g_idx")

# AWQ packs a word's even columns first. This is where each of the eight went.
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]

# Keys of GPTQModel's config that change what a layer computes.
UNSUPPORTED_KEYS = {
    "rotation": "some layers need a Hadamard transform of their inputs",
    "adapter": "a low-rank correction in another file belongs to the weights",
}
# For each width, what GPTQModel subtracts from consecutive words of zero points. The 3-bit offsets
# do not take one from each field, and version 7 stopped using them.
WORD_OFFSETS = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}
# Earlier versions chose the offsets by the model's bits, even for a layer with others.
OFFSETS_FOLLOW_LAYER_SINCE = (7, 3, 2)


def check_gptq(config: Config) -> None:
    _check_keys(config)
    layout = "marlin" if config.get("is_marlin_format") else layout_name(config, "gptq")
    if layout not in ("gptq", "gptq_v2"):
        raise ValueError(f"GPTQ's {layout!r} format is not supported, only 'gptq' and 'gptq_v2'.")


def read_gptq(layer: dict[str, LazyTensor], config: Config) -> FileWeight:
    """`qweight` is int32 `[input * bits / 32, output]`, and `qzeros` is packed along outputs."""
    qweight, qzeros, scales = layer["qweight"], layer["qzeros"], np.array(layer["scales"].read())
    (count, columns), row_bits = scales.shape, qweight.shape[0] * qweight.dtype.itemsize * 8
    if "g_idx" in layer:  # It shows this layer's bits and groups, which may not be the config's.
        groups = np.array(layer["g_idx"].read())
        bits, group_size = row_bits // len(groups), int((groups == 0).sum())
    elif config.get("desc_act") and not config.get("static_groups") and count > 1:
        raise ValueError("desc_act reorders its inputs, but it has no g_idx to say how.")
    else:
        groups, bits, group_size = None, config["bits"], config["group_size"]
    if bits not in (2, 3, 4, 8):
        raise ValueError(f"GPTQ with {bits} bits is not supported, only with 2, 3, 4 or 8.")
    depth = row_bits // bits if groups is None else len(groups)
    check_type("qweight", qweight, np.int32, (math.ceil(depth * bits / 32), columns))
    check_type("qzeros", qzeros, np.int32, (count, math.ceil(columns * bits / 32)))
    zeros = _zero_points(qzeros.read().view(np.uint32), bits, columns, config)
    return build_weight(
        f"int{bits}",
        (columns, depth),
        scales.dtype,
        lambda: as_bytes(qweight.read().T),
        scales.T,
        group_size=group_size if count > 1 else None,
        zero_point=zeros.T,
        groups=groups,
    )


def _zero_points(words: np.ndarray, bits: int, columns: int, config: Config) -> np.ndarray:
    """Reads the zero points as `[group, output]`.

    The format `gptq` stores each of them less one, and its writers differ in how they subtract.
    """

    def fields(words: np.ndarray) -> np.ndarray:
        return recut_rows(as_bytes(words), 8, bits)[:, :columns]

    if layout_name(config, "gptq") == "gptq_v2":
        return fields(words)
    version = _gptqmodel_version(config)

    def restore(width: int) -> np.ndarray:
        if version is None or (width == 3 and version >= (7,)):
            return (fields(words) + 1) & (2**bits - 1)
        # It subtracts from whole words, so a zero borrows from its neighbour.
        return fields(words + np.resize(np.array(WORD_OFFSETS[width], np.uint32), words.shape[1]))

    model_bits = config.get("bits", bits)
    if version is None or version >= OFFSETS_FOLLOW_LAYER_SINCE or model_bits == bits:
        return restore(bits)
    # Only a symmetric layer shows which offsets it got, since its zero points are known.
    for zeros in map(restore, (model_bits, bits)):
        if (zeros == 2 ** (bits - 1)).all():
            return zeros
    raise ValueError(
        f"it has {bits} bits in a model of {model_bits}, and this version of GPTQModel may have "
        "offset its zero points for either."
    )


def _gptqmodel_version(config: Config) -> tuple[int, ...] | None:
    """The version of GPTQModel that wrote the checkpoint, or None if another tool did."""
    match = re.search(r"gptqmodel:v?(\d+(\.\d+)*)", str(config.get("meta")).lower())
    return tuple(map(int, match[1].split("."))) if match else None


def check_awq(config: Config) -> None:
    _check_keys(config)
    layout = "llm-awq" if config.get("backend") == "llm-awq" else layout_name(config, "gemm")
    bits = config.get("bits", config.get("w_bit"))
    if (layout, bits) != ("gemm", 4):
        raise ValueError(
            f"AWQ's {layout!r} with {bits!r} bits is not supported, only 'gemm' with 4."
        )


def read_awq(layer: dict[str, LazyTensor], config: Config) -> FileWeight:
    """`qweight` is int32 `[input, output / 8]`, and `qzeros` is packed alike."""
    qweight, qzeros, scales = layer["qweight"], layer["qzeros"], np.array(layer["scales"].read())
    (count, columns), depth = scales.shape, qweight.shape[0]
    check_type("qweight", qweight, np.int32, (depth, columns // 8))
    check_type("qzeros", qzeros, np.int32, (count, columns // 8))

    def by_output(tensor: LazyTensor) -> np.ndarray:
        fields = recut_rows(as_bytes(tensor.read()), 8, 4)
        return fields.reshape(len(fields), -1, 8).take(AWQ_PLACES, -1).reshape(fields.shape).T

    return build_weight(
        "int4",
        (columns, depth),
        scales.dtype,
        lambda: recut_rows(by_output(qweight), 4, 8),
        scales.T,
        group_size=config.get("group_size", config.get("q_group_size")) if count > 1 else None,
        zero_point=by_output(qzeros),
    )


def layout_name(config: Config, default: str) -> str:
    """The name of the way that the codes are packed. Each tool has its own key for it."""
    is_awq = str(config.get("quant_method")).lower() == "awq"
    keys = ["version"] * is_awq + ["checkpoint_format", "format"]
    return str(next(filter(None, map(config.get, keys)), default)).lower()


def _check_keys(config: Config) -> None:
    for key, meaning in UNSUPPORTED_KEYS.items():
        if config.get(key):
            raise ValueError(f"the config's {key!r} is not supported: {meaning}.")
