"""The lookup primitive: single columns of stored matrices, which are an embedding's rows."""

from jax import Array, lax

from jaxquant.arrays.matrices import Matrices
from jaxquant.native.primitive import Operation


def look_up(weights: Matrices, matrix: Array, column: Array) -> Array:
    """The values `[pair, depth]` at each pair of valid positions in two vectors. No gradient."""
    return LOOKUP(lax.stop_gradient(weights), matrix, column)[0]


def _look_up(weights: Matrices, matrix: Array, column: Array) -> list[Array]:
    return [weights.take_columns(matrix, column).dequantize()[..., 0]]


LOOKUP = Operation("quantized_lookup", _look_up)
