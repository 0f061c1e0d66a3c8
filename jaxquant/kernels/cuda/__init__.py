"""Products with stored weights on NVIDIA GPUs."""

from jaxquant.kernels.cuda.matmul import matmul
from jaxquant.kernels.cuda.tiles import TileReader

__all__ = ["TileReader", "matmul"]
