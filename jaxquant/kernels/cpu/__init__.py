"""Kernels written in Python, compiled by LLVM for this processor, and called by XLA."""

from jaxquant.kernels.cpu.isa import instruction_set_name
from jaxquant.kernels.cpu.matmul import choose_matmul

__all__ = ["choose_matmul", "instruction_set_name"]
