"""ONNX's quantizers, for activations."""

from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxquant.arrays import Spec
from jaxquant.export.grid import StaticGrid
from jaxquant.export.onnx.graph import Node, Tensor, as_node, op, reshape, transpose
from jaxquant.export.onnx.translate import all_known, rule, trace
from jaxquant.kernels.operands import DECODE, UNBOUNDED, Bounds, Coded
from jaxquant.native.primitive import in_plain_jax
from jaxquant.ranges.range import ROUND_TO_GRID


def static_grid(grid: Any) -> StaticGrid | None:
    """The grid that a `Grid` of tensors holds, if they are constants and all alike."""
    return StaticGrid.of(*jax.tree.map(Tensor.array, grid)) if grid and all_known(grid) else None


def encode(x: Node | Tensor, grid: StaticGrid, spec: Spec, bounds: Bounds = UNBOUNDED) -> Node:
    """Rounds `x` to the codes of a grid that lie within `bounds`.

    It clamps the codes and not `x`, and moves reshapes behind the rounding, because a runtime fuses
    a product only with a QuantizeLinear that follows it directly.
    """
    node = as_node(x)
    if node.op == "Reshape":  # The caller's reshape back then cancels this one.
        codes = encode(node.inputs[0], grid, spec, bounds)
        codes.shape = node.inputs[0].shape
        return op("Reshape", codes, node.inputs[1], **node.attributes)
    if node.op == "Transpose":
        return transpose(encode(node.inputs[0], grid, spec, bounds), node.attributes["perm"])
    codes, (lowest, highest) = op("QuantizeLinear", node, *grid), grid.code_bounds(spec, bounds)
    return codes if (lowest, highest) == (0, 255) else op("Clip", codes, lowest, highest)


def decode(codes: Any, grid: StaticGrid) -> Node:
    return op("DequantizeLinear", codes, *grid)


@rule(ROUND_TO_GRID.primitive.name)
def _round_to_grid(eqn: JaxprEqn, *leaves: Tensor) -> list[Any]:
    (x, grid, floor), spec = eqn.params["tree"].unflatten(leaves), eqn.params["spec"]
    if not (static := spec.levels.fits_int8 and static_grid(grid)):
        return trace(in_plain_jax(eqn), *leaves)
    y = decode(encode(x, static, spec), static)
    return [y if floor is None else op("Where", op("LessOrEqual", x, floor), x, y)]


@rule(DECODE.primitive.name)
def _decode(eqn: JaxprEqn, *leaves: Tensor) -> list[Any]:
    (x,) = eqn.params["tree"].unflatten(leaves)
    is_coded = isinstance(x, Coded)
    if not (static := is_coded and static_grid(x.grid)):
        return trace(in_plain_jax(eqn), *leaves)
    # It leaves out a batch axis of one. The reshape that puts it back cancels with the caller's.
    shape = x.shape[1:] if x.shape[0] == 1 else x.shape
    y = decode(reshape(x.codes, shape), static)
    y.shape = shape
    return [reshape(y, x.shape)]
