"""Joins each quantized layer's tensors into one weight, as the checkpoint's config says."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxquant.io.file_weight import FileWeight
from jaxquant.io.published import compressed, fp8, gptq, mxfp4
from jaxquant.io.published.raw_codes import find_raw_codes
from jaxquant.io.tensors import Tensor, blaming, read_json

Config = dict[str, Any]
Joined = dict[str, Tensor | FileWeight]


class Method(NamedTuple):
    """How to read a `quant_method` whose layers have `parts`. Any of its `marks` shows one."""

    marks: tuple[str, ...]
    parts: tuple[str, ...]
    check: Callable[[Config], None]
    read: Callable[[dict[str, Tensor], Config], FileWeight | Tensor]

    def join(self, tensors: Mapping[str, Tensor], config: Config) -> Joined:
        self.check(config)
        joined, leaves = Joined(tensors), {name: name.rpartition(".")[2] for name in tensors}
        prefixes = {name.removesuffix(part) for name, part in leaves.items() if part in self.marks}
        for name, part in leaves.items():
            is_known = part in self.parts or LEAVES_WEIGHT_ALONE.fullmatch(part)
            if name.removesuffix(part) in prefixes and not is_known:
                raise ValueError(f"{name!r} is an unknown part of a quantized layer.")
        for prefix in sorted(prefixes):
            layer = {p: tensors[prefix + p] for p in self.parts if prefix + p in tensors}
            for part in layer:
                del joined[prefix + part]
            with blaming(f"at {prefix + 'weight'!r}"):
                joined[prefix + "weight"] = self.read(layer, config)
        return joined


METHODS: dict[str, Callable[[Mapping[str, Tensor], Config], Joined]] = {
    "gptq": Method(("qweight",), gptq.PARTS, gptq.check_gptq, gptq.read_gptq).join,
    "awq": Method(("qweight",), gptq.PARTS, gptq.check_awq, gptq.read_awq).join,
    "compressed-tensors": Method(
        ("weight_scale",), compressed.PARTS, compressed.check_config, compressed.read
    ).join,
    "fp8": Method(fp8.SCALES, fp8.PARTS, fp8.check_config, fp8.read).join,
    "mxfp4": mxfp4.join,
}
SUPPORTED = ", ".join(METHODS)
# The quantizers' own files, and the method of one that names none.
OWN_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# What else a quantized layer may hold: its bias, and the grids of activations and caches.
LEAVES_WEIGHT_ALONE = re.compile(r"bias|(input|output|act\w*|[qkv]+)_\w*(scale|zero_point)")


def join_layers(tensors: Mapping[str, Tensor], folder: Path) -> Joined:
    """The tensors, with each quantized layer's as `NAME.weight`. No codes are left as numbers."""
    config = _read_config(folder)
    joined = Joined(tensors) if config is None else _join(tensors, config)
    if evidence := find_raw_codes({n: x for n, x in joined.items() if isinstance(x, Tensor)}):
        if config is None:
            cause = f"no config.json beside it says how. The supported methods are {SUPPORTED}"
        else:
            cause = f"not as {config['quant_method']} stores a whole layer"
        raise ValueError(f"{evidence}, so it is quantized, but {cause}.")
    return joined


def _join(tensors: Mapping[str, Tensor], config: Config) -> Joined:
    if (name := _method_name(config)) not in METHODS:
        raise ValueError(f"the quant_method {name!r} is not supported, only {SUPPORTED}.")
    return dict(sorted(METHODS[name](tensors, config).items()))


def _read_config(folder: Path) -> Config | None:
    config = _model_config(folder / "config.json")
    for name, method in OWN_CONFIGS.items():
        if not (folder / name).is_file():
            continue
        own = {"quant_method": method} | read_json(folder / name)
        if config is None:
            config = own
        elif _method_name(own) == _method_name(config):
            layouts = {gptq.layout_name(each, "") for each in (config, own)} - {""}
            if len(layouts) > 1:
                raise ValueError(
                    f"config.json and {name} disagree on the format: {sorted(layouts)}."
                )
            # transformers drops the keys that it does not know when it writes config.json.
            config = own | {key: value for key, value in config.items() if value is not None}
    return config


def _model_config(path: Path) -> Config | None:
    model = read_json(path) if path.is_file() else {}
    for holder in (model, model.get("text_config") or {}):
        if isinstance(mlx := holder.get("quantization"), dict) and "group_size" in mlx:
            return {"quant_method": "mlx"}
        if config := holder.get("quantization_config") or holder.get("compression_config"):
            return config
    return None


def _method_name(config: Config) -> str:
    return str(config.get("quant_method", "")).lower()
