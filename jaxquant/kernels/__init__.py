"""Operations on stored weights: one definition in plain JAX, and each platform's own forms."""

from jaxquant.kernels import registry
from jaxquant.kernels.product import matmul, product

__all__ = ["matmul", "product", "registry"]
