"""The function transformation. A jaxpr is planned first; running and the rest read that plan."""

from jaxquant.transform.quantized import Quantized, convert, observe, quantized
from jaxquant.transform.report import Report

__all__ = ["Quantized", "Report", "convert", "observe", "quantized"]
