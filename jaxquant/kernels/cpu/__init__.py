"""Products with stored weights, tuned for each instruction set."""

from jaxquant.kernels.cpu import isa
from jaxquant.kernels.cpu.choice import choose_matmul
from jaxquant.kernels.cpu.matmul import Matmul

__all__ = ["Matmul", "choose_matmul", "isa"]
