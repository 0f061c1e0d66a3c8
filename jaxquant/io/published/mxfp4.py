"""The method `mxfp4` of gpt-oss: `NAME_blocks` and `NAME_scales` for each stack of experts."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from jaxquant.arrays import Layout
from jaxquant.io.file_weight import FileLeaf, FileWeight
from jaxquant.io.published.weights import build_weight, check_type
from jaxquant.io.tensors import Config, LazyTensor, blaming

BLOCK_BYTES = 16


def join(tensors: Mapping[str, LazyTensor], config: Config) -> dict[str, FileLeaf]:
    """Each pair becomes `NAME`, of the shape `[expert, input, output]` that it has as floats."""
    joined = dict[str, FileLeaf](tensors)
    for name in (name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")):
        with blaming(f"at {name!r}"):
            joined[name] = _experts(tensors[f"{name}_blocks"], tensors[f"{name}_scales"])
        del joined[f"{name}_blocks"], joined[f"{name}_scales"]
    return joined


def _experts(blocks: LazyTensor, scales: LazyTensor) -> FileWeight:
    if len(blocks.shape) != 4:
        raise ValueError(f"its blocks should have four axes, but have the shape {blocks.shape}.")
    count, columns, groups, _ = blocks.shape
    check_type("blocks", blocks, np.uint8, (count, columns, groups, BLOCK_BYTES))
    check_type("scales", scales, np.uint8, (count, columns, groups))
    depth, scale = groups * BLOCK_BYTES * 2, np.array(scales.read()).view(jnp.float8_e8m0fnu)
    by_output = build_weight(
        "mxfp4",
        (count, columns, depth),
        jnp.bfloat16,
        lambda: blocks.read().reshape(count, columns, -1),
        scale,
    )
    leading, item = Layout.from_axes((count, depth, columns), 1, 0).unstacked()
    return dataclasses.replace(by_output, leading=leading, item_layout=item)
