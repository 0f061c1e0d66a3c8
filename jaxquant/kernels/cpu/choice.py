"""Chooses the kernel for a matmul."""

from jaxquant.arrays import Spec
from jaxquant.arrays.decoding import Decoder
from jaxquant.arrays.matrices import Matrices
from jaxquant.kernels.cpu import isa
from jaxquant.kernels.cpu.float_matmul import FloatMatmul
from jaxquant.kernels.cpu.matmul import Matmul
from jaxquant.kernels.cpu.product import Product

# A float product costs about as much as this many of bytes, and decoding as this many rows.
FLOAT_COST, DECODING_ROWS = 4, 4


def choose_matmul(
    weights: Matrices, activations: Spec | None, precise: bool, static: bool = False, rows: int = 1
) -> Matmul | FloatMatmul | None:
    product = Product.choose(weights, activations, precise, static)
    if product and (product.cost < FLOAT_COST or rows <= DECODING_ROWS):
        return Matmul(product)
    if weights.spec.has_whole_packs:
        return FloatMatmul(Decoder.of(weights), isa.current().float_rows)
    return None
