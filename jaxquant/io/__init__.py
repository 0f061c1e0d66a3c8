"""Files: our own, and the checkpoints that others publish."""

from jaxquant.io.checkpoints import load_pretrained, transpose
from jaxquant.io.conversion import quantize_file
from jaxquant.io.files import load, save

__all__ = ["load", "load_pretrained", "quantize_file", "save", "transpose"]
