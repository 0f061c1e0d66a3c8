"""Quantization for JAX, as a function transformation."""

from jaxquant import ops
from jaxquant.arrays import QArray, Spec, dequantize, quantize
from jaxquant.ops import fake_quant, nudge
from jaxquant.recipe import Recipe, Rule
from jaxquant.transform import Quantized, Report, convert, quantized, report
from jaxquant.tree import dequantize_tree, quantize_tree

__all__ = [
    "QArray",
    "Quantized",
    "Recipe",
    "Report",
    "Rule",
    "Spec",
    "convert",
    "dequantize",
    "dequantize_tree",
    "fake_quant",
    "nudge",
    "ops",
    "quantize",
    "quantize_tree",
    "quantized",
    "report",
]
