"""Joins each quantized layer's tensors into one weight, as the checkpoint's config says."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from jaxquant.io.file_weight import FileLeaf
from jaxquant.io.published import compressed, compressed_config, fp8, gptq, mxfp4
from jaxquant.io.published.raw_codes import find_raw_codes
from jaxquant.io.tensors import Config, LazyTensor, blaming, read_json

Joined = dict[str, FileLeaf]


class Method(NamedTuple):
    """How to read the layers of one `quant_method`.

    Attributes:
        marks: The last names of tensors that show that their layer is quantized.
        parts: The last names of all the tensors that make up such a layer's weight.
        check: Raises if the config asks for something that is not supported.
        read: Makes a weight from the parts of one layer.
    """

    marks: tuple[str, ...]
    parts: tuple[str, ...]
    check: Callable[[Config], None]
    read: Callable[[dict[str, LazyTensor], Config], FileLeaf]

    def join(self, tensors: Mapping[str, LazyTensor], config: Config) -> Joined:
        self.check(config)
        joined, last_names = Joined(tensors), {name: name.rpartition(".")[2] for name in tensors}
        prefixes = {
            name.removesuffix(part) for name, part in last_names.items() if part in self.marks
        }
        for name, part in last_names.items():
            is_known = part in self.parts or OTHER_PARTS.fullmatch(part)
            if name.removesuffix(part) in prefixes and not is_known:
                raise ValueError(f"{name!r} is an unknown part of a quantized layer.")
        for prefix in sorted(prefixes):
            layer = {p: tensors[prefix + p] for p in self.parts if prefix + p in tensors}
            for part in layer:
                del joined[prefix + part]
            with blaming(f"at {prefix + 'weight'!r}"):
                joined[prefix + "weight"] = self.read(layer, config)
        return joined


METHODS: dict[str, Callable[[Mapping[str, LazyTensor], Config], Joined]] = {
    "gptq": Method(("qweight",), gptq.PARTS, gptq.check_gptq, gptq.read_gptq).join,
    "awq": Method(("qweight",), gptq.PARTS, gptq.check_awq, gptq.read_awq).join,
    "compressed-tensors": Method(
        ("weight_scale",), compressed.PARTS, compressed_config.check_config, compressed.read
    ).join,
    "fp8": Method(fp8.SCALES, fp8.PARTS, fp8.check_config, fp8.read).join,
    "mxfp4": mxfp4.join,
}
SUPPORTED = ", ".join(METHODS)
# The quantizers' own config files, each with the method to assume if it names none.
OWN_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# What else a quantized layer may hold: its bias, and the grids of activations and caches.
OTHER_PARTS = re.compile(r"bias|(input|output|act\w*|[qkv]+)_\w*(scale|zero_point)")


def join_layers(tensors: Mapping[str, LazyTensor], folder: Path) -> Joined:
    """Replaces the tensors of each quantized layer by one weight, called `NAME.weight`.

    It raises if any tensor that is left holds codes, which would otherwise pass for numbers.
    """
    config = _read_config(folder)
    joined = Joined(tensors) if config is None else _join(tensors, config)
    if evidence := find_raw_codes({n: x for n, x in joined.items() if isinstance(x, LazyTensor)}):
        if config is None:
            cause = f"no config.json beside it says how. The supported methods are {SUPPORTED}"
        else:
            cause = f"not as {config['quant_method']} stores a whole layer"
        raise ValueError(f"{evidence}, so it is quantized, but {cause}.")
    return joined


def _join(tensors: Mapping[str, LazyTensor], config: Config) -> Joined:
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
