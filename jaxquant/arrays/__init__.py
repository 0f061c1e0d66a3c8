"""Number formats and the packed array that holds a quantized weight."""

from jaxquant.arrays.layout import Layout, Role
from jaxquant.arrays.qarray import QArray
from jaxquant.arrays.spec import Spec
from jaxquant.arrays.storing import dequantize, quantize

__all__ = ["Layout", "QArray", "Role", "Spec", "dequantize", "quantize"]
