"""The schemes in a compressed-tensors config, whether it spells them out or names presets."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxquant.io.tensors import Config, blaming

FORMATS = (
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "mxfp8")),
    *(f"{kind}-pack-quantized" for kind in ("nvfp4", "mxfp4")),
    "mixed-precision",
    "dense",
)


class Scheme(NamedTuple):
    """How a group of layers is quantized. The names and defaults are the format's own."""

    type: str = "int"
    num_bits: int = 8
    strategy: str = "tensor"
    group_size: int | None = None
    symmetric: bool = True
    block_structure: tuple[int, int] | None = None
    actorder: str | bool | None = None

    @classmethod
    def parse(cls, entry: Config) -> "Scheme":
        """Reads the `weights` entry of a group, which may leave out any key."""
        scheme = cls(**{key: entry[key] for key in cls._fields if entry.get(key) is not None})
        if scheme.type not in ("int", "float"):
            raise ValueError(f"compressed-tensors' {scheme.type!r} weights are not supported.")
        for key in ("num_bits", "group_size"):
            if not isinstance(value := getattr(scheme, key), int | None):
                raise ValueError(f"the config's {key} must be a whole number, got {value!r}.")
        if scheme.group_size and not entry.get("strategy"):
            return scheme._replace(strategy="group" if scheme.group_size > 0 else "channel")
        return scheme

    def entry(self, is_dynamic: bool) -> Config:
        """The inverse of `parse`, for a scheme with no blocks and no reordering."""
        keys = ("type", "num_bits", "strategy", "group_size", "symmetric")
        return {key: getattr(self, key) for key in keys} | {"dynamic": is_dynamic}

    def block(self) -> tuple[int | None, int | None]:
        """How many outputs and how many inputs share a scale. None means all of them."""
        if self.strategy == "block":
            if not self.block_structure:
                raise ValueError("the config's strategy is 'block', but it has no block_structure.")
            return self.block_structure
        if self.strategy == "tensor":
            return None, None
        return 1, self.group_size if "group" in self.strategy else None


# The weights' schemes that each preset may stand for, by a pattern for its name.
PRESETS = {
    "UNQUANTIZED": [],
    "W8A8|INT8": [Scheme("int", 8, "channel")],
    "W4A16_ASYM": [Scheme("int", 4, "group", 128, symmetric=False)],
    # Its meaning changed between releases of the format, and the tensors tell which one applies.
    "W8A16": [Scheme("int", 8, "group", 128), Scheme("int", 8, "channel")],
    **{f"W{bits}A(4|8|16|FP8)": [Scheme("int", bits, "group", 128)] for bits in range(2, 9)},
    "FP8": [Scheme("float", 8, "tensor")],
    "FP8_DYNAMIC": [Scheme("float", 8, "channel")],
    "FP8_BLOCK": [Scheme("float", 8, "block", block_structure=(128, 128))],
    "NVFP4(A16)?": [Scheme("float", 4, "tensor_group", 16)],
    "MXFP4(A16|XFP8)?": [Scheme("float", 4, "group", 32)],
    "MXFP8(A16)?": [Scheme("float", 8, "group", 32)],
}


def check_config(config: Config) -> None:
    if config.get("transform_config"):
        raise ValueError("compressed-tensors' transforms (transform_config) are not supported.")
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"compressed-tensors' {sparse!r} sparsity is not supported.")
    _check_format(config)
    list(weight_schemes(config))


def weight_schemes(config: Config) -> Iterator[Scheme]:
    """Yields the scheme of each group. A group that only lists targets is named after a preset."""
    for name, group in (config.get("config_groups") or {}).items():
        with blaming(f"in the config's group {name!r}"):
            if isinstance(group, list):
                yield from _preset(name)
                continue
            _check_format(group)
            if entry := group.get("weights"):
                yield Scheme.parse(entry)


def _check_format(holder: Config) -> None:
    if (name := holder.get("format")) and name not in FORMATS:
        raise ValueError(f"compressed-tensors' {name!r} format is not supported.")


def _preset(name: str) -> list[Scheme]:
    for pattern, schemes in PRESETS.items():
        if re.fullmatch(pattern, name.upper()):
            return schemes
    raise ValueError(f"compressed-tensors' preset {name!r} is not supported.")
