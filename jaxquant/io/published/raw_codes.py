"""Recognizes the codes of any quantizer among tensors that would otherwise pass for numbers."""

import re
from collections.abc import Mapping

import jax.numpy as jnp

from jaxquant.io.tensors import LazyTensor

# Names that no float checkpoint has.
QUANTIZED_PART = re.compile(
    r"(^|[./])("
    r"qweight|qzeros|g_idx"  # GPTQ, AWQ and their descendants
    r"|weight_(packed|scales?|scale_inv|zero_point)|scale_weight"  # FP8, compressed-tensors
    r"|absmax|quant_state\..*|SCB"  # bitsandbytes
    r"|trellis"  # ExLlama
    r")$"
)
SCALE_WORDS = {"scale", "scales", "qscale", "scaler", "scalar", "absmax", "amax", "codebooks", "sf"}
WEIGHT_WORDS = {"weight", "weights", "kernel", "embedding", "w"}
# What tells a weight's codes and scales apart, in a name that they otherwise share.
PART_WORDS = SCALE_WORDS | WEIGHT_WORDS | {"inv", "blocks", "codes", "data", "packed"}
PART_WORDS |= {"q", "qdata", "qvalue", "quant", "quantized", "value", "values"}


def find_raw_codes(tensors: Mapping[str, LazyTensor]) -> str | None:
    """Describes the first sign that some tensors are parts of a quantized weight, if any."""
    for name in tensors:
        if QUANTIZED_PART.search(name):
            return f"it has {name!r}"
    scales = [name for name in tensors if SCALE_WORDS & set(_words(_leaf(name)))]
    scale_by_subject = {_subject(name): name for name in scales}
    for name, tensor in tensors.items():
        is_integer = tensor.dtype.kind in "iu"
        is_fp8 = tensor.dtype.itemsize == 1 and jnp.issubdtype(tensor.dtype, jnp.floating)
        if len(tensor.shape) < 2 or not (is_integer or is_fp8):
            continue
        # FP8 with no scale is a plain cast.
        scale = scale_by_subject.get(_subject(name), name)
        if (words := set(_words(_leaf(name)))) & WEIGHT_WORDS and words <= PART_WORDS:
            if is_integer:
                return f"the weight {name!r} holds {tensor.dtype}"
            layer = name.removesuffix(_leaf(name))
            in_layer = (
                s for s in scales if s.removesuffix(_leaf(s)) == layer or s.startswith(name)
            )
            scale = next(in_layer, scale)
        if scale != name:
            return f"{name!r} holds {tensor.dtype} and has the scale {scale!r}"
    return None


def _leaf(name: str) -> str:
    return re.split("[./]", name)[-1]


def _words(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name.lower())


def _subject(name: str) -> tuple[str, ...]:
    """The words of a name, without those that tell a weight's codes from its scales.

    They are the same for `up_proj_blocks` and `up_proj_scales`, and for `weight._data` and
    `weight._scale`.
    """
    words = _words(name)
    while words and words[-1] in PART_WORDS:
        if words.pop() in WEIGHT_WORDS:  # What comes before is the layer, which may be called `q`.
            break
    return tuple(words)
