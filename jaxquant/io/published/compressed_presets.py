"""The schemes that a compressed-tensors config can name, in the place of spelling them out."""

import re
from typing import Any


def _scheme(kind: str, bits: int, strategy: str, **others: Any) -> dict[str, Any]:
    return {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True} | others


# By a pattern for their names. Only the weights matter here.
PRESETS = {
    "UNQUANTIZED": None,
    "W8A8|INT8": _scheme("int", 8, "channel"),
    "W4A16_ASYM": _scheme("int", 4, "group", group_size=128, symmetric=False),
    **{
        f"W{bits}A(4|8|16|FP8)": _scheme("int", bits, "group", group_size=128)
        for bits in range(2, 9)
    },
    "FP8": _scheme("float", 8, "tensor"),
    "FP8_DYNAMIC": _scheme("float", 8, "channel"),
    "FP8_BLOCK": _scheme("float", 8, "block", block_structure=(128, 128)),
    "NVFP4(A16)?": _scheme("float", 4, "tensor_group", group_size=16),
    "MXFP4(A16|XFP8)?": _scheme("float", 4, "group", group_size=32),
    "MXFP8(A16)?": _scheme("float", 8, "group", group_size=32),
}


def expand(name: str) -> list[dict[str, Any]]:
    """The groups that a preset may stand for."""
    for pattern, scheme in PRESETS.items():
        if re.fullmatch(pattern, name.upper()):
            # Earlier releases gave W8A16 a scale for each channel. The tensors tell which it is.
            earlier = [_scheme("int", 8, "channel")] * (name.upper() == "W8A16")
            return [{"weights": each} for each in (scheme, *earlier)]
    raise ValueError(f"compressed-tensors' preset {name!r} is not supported.")
