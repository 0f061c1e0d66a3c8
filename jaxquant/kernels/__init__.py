"""Products with stored weights: one definition in plain JAX, and tuned code for it."""

from jaxquant.kernels.matmul import matmul, matmul_kernel_name

__all__ = ["matmul", "matmul_kernel_name"]
