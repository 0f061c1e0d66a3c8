"""Layers of the method `fp8`, with a scale for each matrix, each output or each block."""

import math

import jax.numpy as jnp
import numpy as np

from jaxquant.io.file_weight import FileWeight
from jaxquant.io.published.weights import as_bytes, build_weight
from jaxquant.io.tensors import Config, LazyTensor

# Despite its name, `weight_scale_inv` multiplies the codes, as `weight_scale` does.
SCALES = ("weight_scale_inv", "weight_scale")
PARTS = (*SCALES, "weight")
FORMATS = {np.dtype(jnp.float8_e4m3fn): "fp8_e4m3", np.dtype(jnp.float8_e5m2): "fp8_e5m2"}


def check_config(config: Config) -> None:
    match config.get("weight_block_size"):
        case None:
            pass
        case [int(rows), int(length)] if min(rows, length) > 0:
            pass
        case other:
            raise ValueError(f"weight_block_size must be two positive integers, got {other!r}.")


def read(layer: dict[str, LazyTensor], config: Config) -> FileWeight:
    codes, scales = layer["weight"], [layer[name] for name in SCALES if name in layer]
    if len(codes.shape) != 2 or codes.dtype not in FORMATS:
        raise ValueError(f"it should be an FP8 matrix, but is {codes.dtype}{list(codes.shape)}.")
    if len(scales) > 1:
        raise ValueError(f"it has both {' and '.join(SCALES)}.")
    (columns, depth), scale = codes.shape, np.array(scales[0].read())
    if scale.itemsize == 1:  # The exponent of a power of two.
        if scale.dtype not in (np.uint8, jnp.float8_e8m0fnu):
            raise ValueError(f"scales of {scale.dtype} are not supported.")
        scale = scale.view(jnp.float8_e8m0fnu).astype(jnp.bfloat16)
    rows, length = config.get("weight_block_size") or (1, depth)
    grid = math.ceil(columns / rows), math.ceil(depth / length)
    if scale.size == 1:
        length = depth
    elif scale.shape == grid or (*scale.shape, 1) == grid:
        scale = scale[np.arange(columns) // rows]
    else:
        raise ValueError(f"its scales should have the shape {grid}, but have {scale.shape}.")
    return build_weight(
        FORMATS[codes.dtype],
        codes.shape,
        scale.dtype,
        lambda: as_bytes(codes.read()),
        scale,
        group_size=length if length < depth else None,
    )
