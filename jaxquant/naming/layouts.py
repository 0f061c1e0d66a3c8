"""Guesses which axes of a weight its product sums over."""

import dataclasses
import math

from numpy.lib.array_utils import normalize_axis_tuple

from jaxquant.arrays import Layout, Role
from jaxquant.arrays.layout import Axes
from jaxquant.naming.names import TABLE_NAME, Name, Shape, Shapes

# A longer last axis is taken for a layer's inputs, and not for a convolution's window.
LONGEST_WINDOW = 15
# What Flax and Keras call the layer that joins the heads. Its kernel is `[head, width, output]`.
ATTENTION_OUTPUTS = ("out", "attention_output")
# The axes of one layer's weight. Any before them stack layers.
GEMMA_RANKS = {
    "q_einsum": 3,
    "kv_einsum": 4,
    "qkv_einsum": 4,
    "attn_vec_einsum": 3,
    "gating_einsum": 3,
}


def guess_layout(path: str, shape: Shape, shapes: Shapes) -> Layout:
    """The layout that the weight's name has in the framework or family that it comes from."""
    name = Name.of(path)
    if "weight" in name.leaf:
        return _torch_layout(name, shape, shapes.bias(name))
    if TABLE_NAME.fullmatch(name.leaf):
        return layout_of(path, shape, -1)
    if layout := _gemma_layout(name, shape):
        return layout
    if axis := _expert_input_axis(name, shapes):
        return layout_of(path, shape, axis)
    if shapes.has_torch_names and "kernel" not in name.leaf:
        return layout_of(path, shape, -1)
    return layout_of(path, shape, _flax_contract_axes(name.layer, shape, shapes.bias(name)))


def layout_of(path: str, shape: Shape, contract_axes: Axes) -> Layout:
    """Axes before the contracted ones stack matrices, unless they are the only outputs."""
    contract = normalize_axis_tuple(contract_axes, len(shape), f"contract_axes of {path!r}")
    outputs = [axis for axis in range(len(shape)) if axis not in contract]
    stack = [axis for axis in outputs[:-1] if axis < min(contract, default=0)]
    return Layout.from_axes(shape, contract, stack)


def is_convolution(path: str, layout: Layout) -> bool:
    """Whether all axes but one are summed over, in a layer that is not attention's output."""
    shape, is_one_matrix = layout.shape, layout.size(Role.STACK) == 1
    has_one_output = layout.size(Role.OUTPUT) in (shape[0], shape[-1])
    layer = Name.of(path).layer
    is_attention = layer in ("query", "key", "value", *ATTENTION_OUTPUTS, *GEMMA_RANKS)
    return len(shape) > 2 and is_one_matrix and has_one_output and not is_attention


def _flax_contract_axes(layer: str, shape: Shape, bias: Shape | None) -> Axes:
    """A kernel's axes are `[*stack, *contracted, *output]`, and its bias has all but the middle."""
    rank = len(shape)
    if layer in ("query", "key", "value") and rank > 2 and (bias is None or len(bias) == rank - 1):
        return -3
    for outputs in range(1, len(bias or ()) + 1):
        stack = len(bias or ()) - outputs
        if bias == shape[:stack] + shape[-outputs:] and stack + outputs < rank:
            return range(stack, rank - outputs)
    if layer in ATTENTION_OUTPUTS and rank > 2:
        return (-3, -2)
    # Taking leading axes for a stack gives them their own scales, so it is the safe guess.
    return -2 if rank == 3 and "conv" not in layer else range(rank - 1)


def _torch_layout(name: Name, shape: Shape, bias: Shape | None) -> Layout:
    """`[*stack, output, input]`, or a convolution's `[output, input, *window]`."""
    if len(shape) == 2:
        # GPT-2's matrices are the other way round, which a bias shows unless they are square.
        is_input_first = bias == shape[1:] != shape[:1]
        return Layout.from_axes(shape, 0 if is_input_first else 1)
    if bias is None:
        is_stack = len(shape) == 3 and shape[-1] > LONGEST_WINDOW and "conv" not in name.prefix
    else:
        is_stack = bias == shape[:-1] and bias[-1] > 1
    if is_stack:
        return Layout.from_axes(shape, -1, range(len(shape) - 2))
    layout = Layout.from_axes(shape, range(1, len(shape)))
    return dataclasses.replace(layout, taps=math.prod(shape[2:]) if shape[1] > 1 else 1)


def _gemma_layout(name: Name, shape: Shape) -> Layout | None:
    """Gemma's einsums have heads, or gate and value, as outputs before the contracted axis."""
    einsum = name.layer if name.leaf == "w" else name.leaf
    if einsum not in GEMMA_RANKS or len(shape) < GEMMA_RANKS[einsum]:
        return None
    contract: Axes = -2
    if einsum == "attn_vec_einsum":
        contract = (-3, -2)
    elif einsum == "gating_einsum" and shape[-1] < shape[-2]:  # The hidden width is the larger.
        contract = -1
    return Layout.from_axes(shape, contract, range(len(shape) - GEMMA_RANKS[einsum]))


def _expert_input_axis(name: Name, shapes: Shapes) -> int | None:
    """Families store fused experts either way round. Gate and up together are twice as wide."""
    gate_up, down = (shapes.beside(name, leaf) for leaf in ("gate_up_proj", "down_proj"))
    if name.leaf not in ("gate_up_proj", "down_proj") or not (gate_up and down):
        return None
    return -1 if gate_up[-2:] == (2 * down[-1], down[-2]) else -2
