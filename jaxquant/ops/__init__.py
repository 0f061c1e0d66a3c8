"""Pure quantization operators, correct under `jit`, `vmap` and `grad`."""

from jaxquant.ops.batch_norm import dequant_add_bn
from jaxquant.ops.fake_quant import Nudged, fake_quant, nudge
from jaxquant.ops.kl import kl_threshold
from jaxquant.ops.max_abs import dequantize_channel_wise, dequantize_max_abs, quantize_max_abs

__all__ = [
    "Nudged",
    "dequant_add_bn",
    "dequantize_channel_wise",
    "dequantize_max_abs",
    "fake_quant",
    "kl_threshold",
    "nudge",
    "quantize_max_abs",
]
