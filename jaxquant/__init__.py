"""Quantization for JAX, as a function transformation."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxquant import lora, ops
from jaxquant.arrays import QArray, Spec, dequantize, quantize
from jaxquant.arrays.cache import KVCache
from jaxquant.export import pytrees as _pytrees
from jaxquant.ops import fake_quant, nudge
from jaxquant.ranges import Observer, Range, with_range_optimizer
from jaxquant.recipe import Recipe, Rule, preset
from jaxquant.scale_table import ScaleAlgo, ScaleTable, scale_algo
from jaxquant.transform import Quantized, Report, convert, observe, quantized
from jaxquant.tree import dequantize_tree, quantize_tree, repack

if TYPE_CHECKING:
    from jaxquant import io, linen, nnx
    from jaxquant import keras as keras
    from jaxquant import plots as plots
    from jaxquant.export.litert import export_litert as export_litert
    from jaxquant.export.onnx import export_onnx as export_onnx
    from jaxquant.io import load, load_pretrained, quantize_file, save, save_pretrained
    from jaxquant.tuning.batches import Batch
    from jaxquant.tuning.calibrate import calibrate
    from jaxquant.tuning.reporting import report
    from jaxquant.tuning.search import search
    from jaxquant.tuning.tune import tune

_pytrees.register()

# The exporters and `plots` need an extra, so `import *` leaves them out.
__all__ = [
    "Batch",
    "KVCache",
    "Observer",
    "QArray",
    "Quantized",
    "Range",
    "Recipe",
    "Report",
    "Rule",
    "ScaleAlgo",
    "ScaleTable",
    "Spec",
    "calibrate",
    "convert",
    "dequantize",
    "dequantize_tree",
    "fake_quant",
    "io",
    "linen",
    "load",
    "load_pretrained",
    "lora",
    "nnx",
    "nudge",
    "observe",
    "ops",
    "preset",
    "quantize",
    "quantize_file",
    "quantize_tree",
    "quantized",
    "repack",
    "report",
    "save",
    "save_pretrained",
    "scale_algo",
    "search",
    "tune",
    "with_range_optimizer",
]


# These modules, and the packages that they need, load when one of their names is first used.
_LAZY_MODULES = {
    "export.litert": ("export_litert",),
    "export.onnx": ("export_onnx",),
    "io": ("load", "load_pretrained", "quantize_file", "save", "save_pretrained"),
    "keras": (),
    "linen": (),
    "nnx": (),
    "plots": (),
    "tuning": ("Batch", "calibrate", "report", "search", "tune"),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY_MODULES.items():
        if name == module or name in names:
            loaded = importlib.import_module(f"{__name__}.{module}")
            return loaded if name == module else getattr(loaded, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
