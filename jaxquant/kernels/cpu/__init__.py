"""Products with stored weights, tuned for each instruction set."""

from jaxquant.kernels.cpu import isa
from jaxquant.kernels.cpu.matmul import choose_matmul

__all__ = ["choose_matmul", "isa"]
