"""Reads the layers of compressed-tensors, which llm-compressor writes."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from jaxquant.arrays.formats import FORMATS
from jaxquant.io.file_weight import FileLeaf, recut_rows
from jaxquant.io.published.compressed_config import Scheme, weight_schemes
from jaxquant.io.published.weights import as_bytes, build_weight
from jaxquant.io.tensors import Config, LazyTensor

PARTS = (
    "weight_scale",
    "weight",
    "weight_packed",
    "weight_shape",
    "weight_zero_point",
    "weight_g_idx",
    "weight_global_scale",
)
# With these statuses the runtime uses a float weight as it is. With any other, it rounds the
# weight to its grid in every call.
SETTLED = ("compressed", "decompressed")


def read(layer: dict[str, LazyTensor], config: Config) -> FileLeaf:
    codes = layer.get("weight_packed") or layer["weight"]
    if _is_dense(codes) and config.get("quantization_status") in SETTLED:
        return codes
    if len(codes.shape) != 2:
        raise ValueError(f"only matrices are supported, got the shape {codes.shape}.")
    parts = {name: np.array(part.read()) for name, part in layer.items() if part is not codes}
    columns, depth = codes.shape
    if codes.dtype == np.int32:
        depth = int(parts["weight_shape"][-1])
    elif "weight_packed" in layer:  # Two 4-bit floats share each byte.
        depth *= 2
    scheme = _fitting_scheme(config, codes, depth, parts)
    bits, (block_rows, group_size), scale = scheme.num_bits, scheme.block(), parts["weight_scale"]
    if block_rows:
        scale = scale[np.arange(columns) // block_rows]
    groups = parts.get("weight_g_idx")
    groups = None if groups is None or (groups < 0).all() else groups

    zero_point = unit = None
    if scheme.type == "int":
        name = f"int{bits}"
        if "weight_zero_point" in parts:
            zero_point = _zero_point(parts["weight_zero_point"], bits, columns)
    elif scale.dtype == np.uint8:
        name, scale = f"mxfp{bits}", scale.view(jnp.float8_e8m0fnu)
    elif bits == 4:
        name, unit = "nvfp4", 1 / parts["weight_global_scale"].astype(np.float32).ravel()
    else:
        name = "fp8_e5m2" if codes.dtype == jnp.float8_e5m2 else "fp8_e4m3"
    if "weight_global_scale" in layer and name != "nvfp4":
        raise ValueError(f"{name} with a global scale is not supported.")
    if _is_dense(codes) and not name.startswith(("int", "fp8")):
        raise ValueError(f"{name} in the dense format is not supported.")

    def read_codes() -> np.ndarray:
        if _is_dense(codes):
            of_inputs = np.arange(depth) // (group_size or depth) if groups is None else groups
            return _round_dense(codes.read(), name, scale, zero_point, of_inputs)
        if codes.dtype == np.int8:
            return recut_rows(_unsigned(codes.read(), bits), bits, 8)
        return as_bytes(codes.read())

    return build_weight(
        name,
        (columns, depth),
        scale.dtype if scale.itemsize > 1 else jnp.bfloat16,
        read_codes,
        scale,
        group_size=group_size,
        zero_point=zero_point,
        groups=groups,
        unit=unit,
    )


def _is_dense(codes: LazyTensor) -> bool:
    """Whether the tensor holds float weights in the place of codes."""
    return codes.dtype.itemsize > 1 and jnp.issubdtype(codes.dtype, jnp.floating)


def _round_dense(
    w: np.ndarray, format: str, scale: np.ndarray, zero_point: np.ndarray | None, groups: np.ndarray
) -> np.ndarray:
    """Rounds float weights as the format's runtime does, which computes in the file's dtype."""
    levels = FORMATS[format]

    def by_value(grid: np.ndarray) -> np.ndarray:
        return grid.reshape(len(w) if grid.size > 1 else 1, -1)[:, groups]

    steps = w / by_value(scale).astype(w.dtype if scale.ndim == 0 else scale.dtype)
    if zero_point is not None:
        steps += (by_value(zero_point).astype(int) - levels.zero).astype(steps.dtype)
    steps = steps.astype(np.float32)
    if not format.startswith("int"):
        return as_bytes(steps.clip(-levels.largest, levels.largest).astype(levels.dot_dtype))
    codes = np.round(steps.clip(-levels.zero, levels.largest)) + levels.zero
    return recut_rows(codes.astype(np.uint8), levels.bits, 8)


def _fitting_scheme(
    config: Config, codes: LazyTensor, depth: int, parts: Mapping[str, np.ndarray]
) -> Scheme:
    """Finds a layer's scheme by its tensors, since the config's targets may be PyTorch classes."""
    columns, scale = codes.shape[0], parts["weight_scale"]

    def fits(scheme: Scheme) -> bool:
        bits, is_integer = scheme.num_bits, scheme.type == "int"
        rows, length = scheme.block()
        grid = math.ceil(columns / (rows or columns)), math.ceil(depth / (length or depth))
        words = math.ceil(depth * bits / (8 * codes.dtype.itemsize))
        has_width = codes.dtype == np.int8 or codes.shape[1] == words
        return (
            (_is_dense(codes) or (is_integer == (codes.dtype.kind == "i") and has_width))
            and bits in (range(2, 9) if is_integer else (4, 8))
            and (scale.shape == grid or scale.size == math.prod(grid) == 1)
            and (scheme.symmetric or "weight_zero_point" in parts)
            and (scheme.actorder not in ("group", "dynamic", True) or "weight_g_idx" in parts)
            and not (is_integer and scale.dtype.kind in "iu")
        )

    schemes = list(weight_schemes(config))
    if not (fitting := list(filter(fits, schemes))):
        described = ", ".join(f"{s.type}{s.num_bits} by {s.strategy}" for s in schemes)
        raise ValueError(f"its tensors fit no supported scheme of the config ({described}).")
    if _is_dense(codes) and len({(s.type, s.num_bits) for s in fitting}) > 1:
        raise ValueError("it is dense, and its tensors fit schemes of several number formats.")
    # Unpacked integers do not show their width, and the widest loses nothing.
    return max(fitting, key=lambda scheme: scheme.num_bits)


def _zero_point(stored: np.ndarray, bits: int, columns: int) -> np.ndarray:
    if stored.dtype == np.int32:  # These are packed along the outputs.
        return recut_rows(as_bytes(stored.T), 8, bits)[:, :columns].T
    return _unsigned(stored.astype(np.int8), bits)


def _unsigned(signed: np.ndarray, bits: int) -> np.ndarray:
    """Turns signed integers into codes, for which zero lies in the middle."""
    return signed.view(np.uint8) + np.uint8(2 ** (bits - 1))
