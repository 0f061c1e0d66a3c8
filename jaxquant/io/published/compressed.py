"""Layers of compressed-tensors, which llm-compressor writes."""

import math
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant.arrays.formats import FORMATS as NUMBER_FORMATS
from jaxquant.io.file_weight import FileWeight, refield
from jaxquant.io.published.compressed_presets import expand
from jaxquant.io.published.weights import as_bytes, unsigned, weight
from jaxquant.io.tensors import Tensor

PARTS = (
    "weight_scale",
    "weight",
    "weight_packed",
    "weight_shape",
    "weight_zero_point",
    "weight_g_idx",
    "weight_global_scale",
)
FORMATS = (
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "mxfp8")),
    *(f"{kind}-pack-quantized" for kind in ("nvfp4", "mxfp4")),
    "mixed-precision",
    "dense",
)
# From this status on, a weight is used as it is. Before, each call rounds it to its grid.
SETTLED = ("compressed", "decompressed")


def check_config(config: dict[str, Any]) -> None:
    if config.get("transform_config"):
        raise ValueError("compressed-tensors' transforms (transform_config) are not supported.")
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"compressed-tensors' {sparse!r} sparsity is not supported.")
    for group in (config, *_groups(config)):
        if (name := group.get("format")) and name not in FORMATS:
            raise ValueError(f"compressed-tensors' {name!r} format is not supported.")
    for scheme in _schemes(config):
        if (kind := scheme.get("type", "int")) not in ("int", "float"):
            raise ValueError(f"compressed-tensors' {kind!r} weights are not supported.")
        for key in ("num_bits", "group_size"):
            if not isinstance(value := scheme.get(key), int | None):
                raise ValueError(f"the config's {key} must be a whole number, got {value!r}.")


def read(layer: dict[str, Tensor], config: dict[str, Any]) -> FileWeight | Tensor:
    codes = layer.get("weight_packed") or layer["weight"]
    if _is_dense(codes) and config.get("quantization_status") in SETTLED:
        return codes
    small = {n: np.array(t.read()) for n, t in layer.items() if t is not codes}
    scale = small["weight_scale"]
    if len(codes.shape) != 2:
        raise ValueError(f"only matrices are supported, got the shape {codes.shape}.")
    columns, depth = codes.shape
    if codes.dtype == np.int32:
        depth = int(small["weight_shape"][-1])
    elif "weight_packed" in layer:
        depth *= 2
    scheme = _scheme(config, codes, (columns, depth), scale, layer.keys())
    bits, (rows, group_size) = scheme["num_bits"], _block(scheme)
    if rows:
        scale = scale[np.arange(columns) // rows]
    groups = small.get("weight_g_idx")
    options: dict[str, Any] = {
        "group_size": group_size,
        "groups": None if groups is None or (groups < 0).all() else groups,
    }

    if scheme["type"] == "int":
        name = f"int{bits}"
        if "weight_zero_point" in small:
            options["zero_point"] = _zero_point(small["weight_zero_point"], bits, columns)
    elif scale.dtype == np.uint8:
        name, scale = f"mxfp{bits}", scale.view(jnp.float8_e8m0fnu)
    elif bits == 4:
        name, options["unit"] = "nvfp4", 1 / small["weight_global_scale"].astype(np.float32).ravel()
    else:
        name = "fp8_e5m2" if codes.dtype == jnp.float8_e5m2 else "fp8_e4m3"

    if "weight_global_scale" in layer and name != "nvfp4":
        raise ValueError(f"{name} with a global scale is not supported.")

    if _is_dense(codes) and not name.startswith(("int", "fp8")):
        raise ValueError(f"{name} in the dense format is not supported.")

    def strings() -> np.ndarray:
        if _is_dense(codes):
            return _round_dense(codes.read(), scale, name, options)
        if codes.dtype == np.int8:
            return refield(unsigned(codes.read(), bits), bits, 8)
        return as_bytes(codes.read())

    dtype = scale.dtype if scale.itemsize > 1 else jnp.bfloat16
    return weight(name, (columns, depth), dtype, strings, scale, **options)


def _is_dense(codes: Tensor) -> bool:
    """Whether it holds the float weights in the place of codes."""
    return codes.dtype.itemsize > 1 and jnp.issubdtype(codes.dtype, jnp.floating)


def _round_dense(
    w: np.ndarray, scale: np.ndarray, format: str, options: dict[str, Any]
) -> np.ndarray:
    """The codes that the format's runtime multiplies by. It computes them in the file's dtype."""
    levels, depth, groups = NUMBER_FORMATS[format], w.shape[1], options["groups"]
    if groups is None:
        groups = np.arange(depth) // (options["group_size"] or depth)

    def by_value(grid: np.ndarray) -> np.ndarray:
        return grid.reshape(len(w) if grid.size > 1 else 1, -1)[:, groups]

    steps = w / by_value(scale).astype(w.dtype if scale.ndim == 0 else scale.dtype)
    if "zero_point" in options:
        steps += (by_value(options["zero_point"]).astype(int) - levels.zero).astype(steps.dtype)
    steps = steps.astype(np.float32)
    if not format.startswith("int"):
        return as_bytes(steps.clip(-levels.largest, levels.largest).astype(levels.dot_dtype))
    codes = np.round(steps.clip(-levels.zero, levels.largest)) + levels.zero
    return refield(codes.astype(np.uint8), levels.bits, 8)


def _groups(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A group that is only a list of targets has the scheme that its name stands for."""
    return [
        each
        for name, group in (config.get("config_groups") or {}).items()
        for each in (expand(name) if isinstance(group, list) else [group])
    ]


def _schemes(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [group["weights"] for group in _groups(config) if group.get("weights")]


def _scheme(
    config: dict[str, Any],
    codes: Tensor,
    shape: tuple[int, int],
    scale: np.ndarray,
    parts: Collection[str],
) -> dict[str, Any]:
    """The one that fits the tensors. Targets cannot tell, since they may name PyTorch classes."""
    columns, depth = shape

    def fits(scheme: dict[str, Any]) -> bool:
        bits, is_integer = scheme["num_bits"], scheme["type"] == "int"
        rows, length = _block(scheme)
        grid = math.ceil(columns / (rows or columns)), math.ceil(depth / (length or depth))
        words = math.ceil(depth * bits / (8 * codes.dtype.itemsize))
        has_width = codes.dtype == np.int8 or codes.shape[1] == words
        return (
            (_is_dense(codes) or (is_integer == (codes.dtype.kind == "i") and has_width))
            and bits in (range(2, 9) if is_integer else (4, 8))
            and (scale.shape == grid or scale.size == math.prod(grid) == 1)
            and (scheme["symmetric"] or "weight_zero_point" in parts)
            and (
                scheme.get("actorder") not in ("group", "dynamic", True) or "weight_g_idx" in parts
            )
            and not (is_integer and scale.dtype.kind in "iu")
        )

    schemes = _schemes(config)
    if not (fitting := list(filter(fits, schemes))):
        described = ", ".join(f"{s['type']}{s['num_bits']} by {s['strategy']}" for s in schemes)
        raise ValueError(f"its tensors fit no supported scheme of the config ({described}).")
    if _is_dense(codes) and len({(s["type"], s["num_bits"]) for s in fitting}) > 1:
        raise ValueError("it is dense, and its tensors fit schemes of several number formats.")
    # Unpacked integers do not show their width, and the widest loses nothing.
    return max(fitting, key=lambda scheme: scheme["num_bits"])


def _block(scheme: dict[str, Any]) -> tuple[int | None, int | None]:
    """How many outputs and inputs share a scale. None means all."""
    if scheme["strategy"] == "block":
        return tuple(scheme["block_structure"])
    if scheme["strategy"] == "tensor":
        return None, None
    return 1, scheme["group_size"] if "group" in scheme["strategy"] else None


def _zero_point(stored: np.ndarray, bits: int, columns: int) -> np.ndarray:
    if stored.dtype == np.int32:  # Packed along the outputs.
        return refield(as_bytes(stored.T), 8, bits)[:, :columns].T
    return unsigned(stored.astype(np.int8), bits)
