"""Writes a Hugging Face folder in the compressed-tensors format, for transformers and vLLM."""

import itertools
import json
import math
import re
import shutil
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxquant.arrays import Spec
from jaxquant.arrays.formats import Integer
from jaxquant.io.atomic import replacing
from jaxquant.io.file_weight import FileLeaf, recut_rows
from jaxquant.io.published.compressed_config import Scheme
from jaxquant.io.published.layers import OWN_CONFIGS
from jaxquant.io.published.outgoing import CannotHold, Outgoing, StoredRows, check_shapes
from jaxquant.io.tensors import Config, blaming, read_json, write_tensors

ADVICE = (
    "For compressed-tensors, quantize the float weights with the preset 'hf-w4', 'hf-w8', "
    "'hf-w8a8' or 'hf-fp8'."
)
TENSORS, CONFIG, HEAD = "model.safetensors", "config.json", "lm_head.weight"
# The files of a folder that hold its weights or list them, and so are not copied.
WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot"}
WEIGHT_SUFFIXES |= {".gguf", ".onnx", ".onnx_data", ".tflite"}
EMBEDDING = re.compile(r"(^|\.)(embed_(?!out)\w+|\w*embeddings?|wte|wpe|shared)\.weight$")
# What a layer of a quantized source may hold of its activations. The new config has no use for it.
STATIC_GRIDS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")
ACTIVATIONS = {Spec("int8"): "int", Spec("fp8_e4m3"): "float"}


def write(
    path: Path,
    weights: Mapping[str, Outgoing],
    like: Path,
    originals: Mapping[str, FileLeaf],
    activations: Spec | None,
) -> None:
    """Writes the folder `path`. `originals` are the tensors of the folder `like`."""
    if activations is not None and activations not in ACTIVATIONS:
        raise ValueError(f"activations may be int8 or fp8_e4m3, but not {activations}. {ADVICE}")
    _check_target(path)
    config = json.loads((like / CONFIG).read_bytes())  # `read_json` would turn 1.0 into 1.
    if "token_embd.weight" in weights.keys() - originals.keys():
        from jaxquant.io.published.gguf_names import from_gguf  # Its package loads on first use.

        weights = from_gguf(weights, originals, config)
    check_shapes(weights, {name: x.shape for name, x in originals.items()})
    tensors = {name: weights.get(name) or Outgoing(name, x) for name, x in originals.items()}
    tables = sorted(name for name in float_tables(tensors, like) if tensors[name].is_stored)
    tensors |= {name: tensors[name].dequantized() for name in tables}

    arrays, targets = dict[str, np.ndarray](), defaultdict[Scheme, list[str]](list)
    for name, w in tqdm(tensors.items(), "Writing", unit=" tensors", delay=2, leave=False):
        with blaming(f"at {w.name!r}"):
            if not w.is_stored:
                arrays[name] = w.values(originals[name].dtype)
                continue
            scheme, parts = _layer(name, w, activations)
        targets[scheme].append(layer := name.removesuffix(".weight"))
        arrays |= {f"{layer}.{part}": array for part, array in parts.items()}
    if not targets:
        raise ValueError(f"none of the weights is quantized. {ADVICE}")
    for layers in targets.values():
        for layer, part in itertools.product(layers, STATIC_GRIDS):
            arrays.pop(f"{layer}.{part}", None)
    floats = {name for name, w in tensors.items() if len(w.shape) == 2 and not w.is_stored}
    floats |= {HEAD} - tensors.keys()  # A tied head has no tensor, but is a layer of the model.
    for holder in (config, config.get("text_config") or {}):
        for key in ("quantization_config", "compression_config"):
            holder.pop(key, None)
    config["quantization_config"] = _config(targets, floats, activations)
    _write_folder(path, like, arrays, config)
    if tables:
        warnings.warn(
            f"The rounded values of {', '.join(tables)} were written as floats, since transformers "
            "cannot load a packed embedding. A rule that leaves it float is more accurate.",
            stacklevel=3,
        )


def _check_target(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise ValueError("it is a file, but compressed-tensors needs a folder.")
    for file in sorted(path.glob("[!.]*")):
        if file.name in OWN_CONFIGS or (".safetensors" in file.suffixes and file.name != TENSORS):
            raise ValueError(f"it holds {file.name} of another checkpoint. Name a new folder.")


def float_tables(names: Collection[str], like: Path) -> set[str]:
    """The embeddings, and a head that is tied to one. transformers cannot load them packed."""
    # transformers 4 ties them by default, and leaves its defaults out of config.json.
    is_tied = read_json(like / CONFIG).get("tie_word_embeddings", True)
    return {name for name in names if EMBEDDING.search(name) or (is_tied and name == HEAD)}


def _layer(
    name: str, w: Outgoing, activations: Spec | None
) -> tuple[Scheme, dict[str, np.ndarray]]:
    """The scheme of one stored weight, and its tensors by their last names."""
    if len(w.shape) != 2 or not name.endswith(".weight"):
        raise ValueError(
            "compressed-tensors holds only the matrices of linear layers. Leave it "
            "float, with a rule whose format is None."
        )
    try:
        rows = w.rows()
        scheme = _scheme(rows, w.shape[1])
    except CannotHold as error:
        raise ValueError(f"{error}. {ADVICE}") from None
    if activations and ACTIVATIONS[activations] != scheme.type:
        raise ValueError(f"it is {rows.spec}, which does not go with {activations} activations.")
    is_shared = scheme.strategy == "tensor"
    parts = {"weight_scale": rows.scale[0] if is_shared else rows.scale}
    if scheme.type == "float":
        return scheme, parts | {"weight": rows.codes.view(jnp.float8_e4m3fn)}
    if _format(scheme, activations) == "int-quantized":
        return scheme, parts | {"weight": (rows.codes ^ 128).view(np.int8)}
    if rows.zero_point is not None:  # Packed along the outputs.
        by_group = recut_rows(rows.zero_point.T, scheme.num_bits, 8)
        parts["weight_zero_point"] = _words(by_group, w.shape[0] * scheme.num_bits).T
    packed = _words(rows.codes, w.shape[1] * scheme.num_bits)
    return scheme, parts | {"weight_packed": packed, "weight_shape": np.array(w.shape, np.int64)}


def _scheme(rows: StoredRows, depth: int) -> Scheme:
    spec = rows.spec
    is_integer = isinstance(spec.levels, Integer) and spec.bits <= 8
    if not (is_integer or spec.format == "fp8_e4m3"):
        raise CannotHold(f"it is {spec}, but only int2 to int8 and fp8_e4m3 are written")
    if rows.zero_point is not None and (rows.zero_point.dtype != np.uint8 or spec.per_tensor):
        raise CannotHold(f"it is {spec}, but a zero point must be whole, and a row's or a group's")
    if depth % (length := spec.group_length(depth)):
        raise ValueError(
            f"its groups of {length} do not divide its {depth} inputs. Give it a rule with another "
            "group size, or with None."
        )
    strategy = "tensor" if spec.per_tensor else "group" if length < depth else "channel"
    group_size = length if strategy == "group" else None
    return Scheme("int" if is_integer else "float", spec.bits, strategy, group_size, spec.symmetric)


def _format(scheme: Scheme, activations: Spec | None) -> str:
    if scheme.type == "float":
        return "float-quantized"
    is_bytes = activations and scheme.num_bits == 8 and scheme.symmetric
    return "int-quantized" if is_bytes else "pack-quantized"


def _words(packed: np.ndarray, bits: int) -> np.ndarray:
    """The first `bits` of each row of bytes, as int32 words."""
    words = np.zeros((len(packed), math.ceil(bits / 32) * 4), np.uint8)
    words[:, : packed.shape[1]] = packed[:, : words.shape[1]]
    return words.view(np.int32)


def _config(
    targets: Mapping[Scheme, list[str]], floats: Collection[str], activations: Spec | None
) -> Config:
    inputs = activations and Scheme(ACTIVATIONS[activations], 8, "token").entry(is_dynamic=True)
    groups: dict[str, Any] = {
        f"group_{number}": {
            "targets": layers,
            "format": _format(scheme, activations),
            "weights": scheme.entry(is_dynamic=False),
            "input_activations": inputs,
        }
        for number, (scheme, layers) in enumerate(targets.items())
    }
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": sorted(name.removesuffix(".weight") for name in floats),
    }


def _write_folder(path: Path, like: Path, arrays: Mapping[str, np.ndarray], config: Config) -> None:
    is_new = not path.exists()
    path.mkdir(exist_ok=True)
    try:
        with replacing(path / TENSORS) as draft:
            whole = {name: np.asarray(array, order="C") for name, array in arrays.items()}
            write_tensors(draft, whole, {"format": "pt"})
            for file in like.glob("[!.]*"):
                is_weights = file.name in OWN_CONFIGS or WEIGHT_SUFFIXES & set(file.suffixes)
                if file.is_file() and not is_weights:
                    shutil.copyfile(file, draft.with_name(file.name))
            draft.with_name(CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    except BaseException:
        if is_new:
            shutil.rmtree(path)
        raise
