"""Files: our own, and the checkpoints of other tools and runtimes."""

from jaxquant.io.checkpoints import load_pretrained, transpose
from jaxquant.io.conversion import quantize_file
from jaxquant.io.files import load, save
from jaxquant.io.publishing import save_pretrained

__all__ = ["load", "load_pretrained", "quantize_file", "save", "save_pretrained", "transpose"]
