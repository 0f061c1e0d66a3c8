"""A decoding step's attention products: a few vectors times each head's keys or values.

On a CPU, XLA copies or transposes the whole cache for each. The kernel reads it where it lies.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant.native import primitive
from jaxquant.ops.numerics import vary_together


@dataclass(frozen=True)
class Heads:
    """Where a product's matrices lie in a row-major array, and how `x` meets them.

    Attributes:
        starts: The flat position of each matrix.
        length: How many vectors a matrix has, `stride` apart.
        width: How many neighbouring values make a vector.
        sums_width: Whether the product sums along each vector, as for keys, or over them.
        x_order: The axes of `x`: those that pick a matrix, its rows, then those that are summed.
        rows_last: Whether the result has the rows of `x` after the matrices' outputs.
    """

    starts: tuple[int, ...]
    length: int
    stride: int
    width: int
    sums_width: bool
    x_order: tuple[int, ...]
    rows_last: bool


def in_place(product: Array, x: Array, cache: Array, scale: Array | None, heads: Heads) -> Array:
    """`product`, which a CPU instead computes from `x` and the `cache` that it was made of.

    With a `scale` for each vector on its last axis, the cache holds int8 codes.
    """
    operands = vary_together(product, x, cache, *([] if scale is None else [scale]))
    return _attention_p.bind(*operands, heads=heads)[0]


def _tuned(product: Array, x: Array, cache: Array, *scale: Array, heads: Heads) -> list[Array]:
    from jaxquant.kernels.cpu.attention import Attention  # LLVM loads on first use.

    depth = heads.width if heads.sums_width else heads.length
    count = len(heads.starts)
    vectors = x.astype(jnp.float32).transpose(heads.x_order).reshape(count, -1, depth)
    geometry = np.array([heads.length, heads.stride, cache.shape[-1], *heads.starts], np.int32)
    kernel = Attention(heads.sums_width, heads.width, cache.dtype.name)
    y = kernel(
        vectors, geometry, cache, *scale, outputs=product.size // math.prod(vectors.shape[:2])
    )
    return [(y.mT if heads.rows_last else y).reshape(product.shape).astype(product.dtype)]


def _choose_tuned(*_: Any, heads: Heads) -> Any:
    return partial(_tuned, heads=heads)


_attention_p = primitive.define("attention", lambda product, *_, heads: [product], _choose_tuned)
