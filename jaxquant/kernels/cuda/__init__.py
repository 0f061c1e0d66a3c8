"""Products with stored weights on NVIDIA GPUs."""

from jaxquant.kernels.cuda.few_rows import FewRows
from jaxquant.kernels.cuda.matmul import MOST_FEW_ROWS, choose_matmul

__all__ = ["MOST_FEW_ROWS", "FewRows", "choose_matmul"]
