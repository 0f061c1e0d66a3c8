"""GPTQ and AWQ layers, which name their tensors alike but pack them along different axes."""

import math
from typing import Any

import numpy as np

from jaxquant.io.plain import Plain, refield
from jaxquant.io.published.weights import as_bytes, check, weight
from jaxquant.io.tensors import Tensor

PARTS = ("qweight", "qzeros", "scales", "g_idx")

# AWQ packs a word's even columns first. This is where each of the eight went.
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def check_gptq(config: dict[str, Any]) -> None:
    layout = "marlin" if config.get("is_marlin_format") else _layout(config, "gptq")
    if layout not in ("gptq", "gptq_v2"):
        raise ValueError(f"GPTQ's {layout!r} format is not supported, only 'gptq' and 'gptq_v2'.")


def read_gptq(layer: dict[str, Tensor], config: dict[str, Any]) -> Plain:
    """`qweight` is int32 `[input * bits / 32, output]`, and `qzeros` is packed along outputs."""
    qweight, qzeros, scales = layer["qweight"], layer["qzeros"], np.array(layer["scales"].read())
    (count, columns), row_bits = scales.shape, qweight.shape[0] * qweight.dtype.itemsize * 8
    if "g_idx" in layer:  # Then the tensors tell, which matters where layers differ.
        groups = np.array(layer["g_idx"].read())
        bits, group_size = row_bits // len(groups), int((groups == 0).sum())
    else:
        groups, bits, group_size = None, config["bits"], config["group_size"]
    if bits not in (2, 3, 4, 8):
        raise ValueError(f"GPTQ with {bits} bits is not supported, only with 2, 3, 4 or 8.")
    depth = row_bits // bits if groups is None else len(groups)
    check("qweight", qweight, np.int32, (math.ceil(depth * bits / 32), columns))
    check("qzeros", qzeros, np.int32, (count, math.ceil(columns * bits / 32)))

    # The first format holds each zero point less one. GPTQModel subtracts from whole words, so a
    # zero borrows from its neighbour.
    words, offset = qzeros.read().view(np.uint32), int(_layout(config, "gptq") == "gptq")
    if offset and 32 % bits == 0 and "gptqmodel" in str(config.get("meta")):
        words, offset = words + np.uint32((2**32 - 1) // (2**bits - 1)), 0
    zeros = (refield(as_bytes(words), 8, bits)[:, :columns] + offset) & (2**bits - 1)
    return weight(
        f"int{bits}",
        (columns, depth),
        scales.dtype,
        lambda: as_bytes(qweight.read().T),
        scales.T,
        group_size=group_size if count > 1 else None,
        zero_point=zeros.T,
        groups=groups,
    )


def check_awq(config: dict[str, Any]) -> None:
    layout = str(config.get("version") or _layout(config, "gemm")).lower()
    bits = config.get("bits", config.get("w_bit"))
    if (layout, bits) != ("gemm", 4):
        raise ValueError(
            f"AWQ's {layout!r} with {bits!r} bits is not supported, only 'gemm' with 4."
        )


def read_awq(layer: dict[str, Tensor], config: dict[str, Any]) -> Plain:
    """`qweight` is int32 `[input, output / 8]`, and `qzeros` is packed alike."""
    qweight, qzeros, scales = layer["qweight"], layer["qzeros"], np.array(layer["scales"].read())
    (count, columns), depth = scales.shape, qweight.shape[0]
    check("qweight", qweight, np.int32, (depth, columns // 8))
    check("qzeros", qzeros, np.int32, (count, columns // 8))

    def by_output(tensor: Tensor) -> np.ndarray:
        fields = refield(as_bytes(tensor.read()), 8, 4)
        return fields.reshape(len(fields), -1, 8).take(AWQ_PLACES, -1).reshape(fields.shape).T

    return weight(
        "int4",
        (columns, depth),
        scales.dtype,
        lambda: refield(by_output(qweight), 4, 8),
        scales.T,
        group_size=config.get("group_size", config.get("q_group_size")) if count > 1 else None,
        zero_point=by_output(qzeros),
    )


def _layout(config: dict[str, Any], default: str) -> str:
    return config.get("checkpoint_format") or config.get("format") or default
