"""A decoding step's attention products: a few vectors times each head's keys or values.

On a CPU, XLA copies or transposes the whole cache for each. The kernel reads it where it lies.
"""

from dataclasses import dataclass

from jax import Array

from jaxquant.native.primitive import Operation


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
    return ATTENTION(product, x, cache, scale, heads=heads)[0]


ATTENTION = Operation("attention", lambda product, *_, heads: [product])
