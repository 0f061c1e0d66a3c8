"""Where silu and gelu may use ONNX Runtime's quick kernels for the sigmoid and `erf`.

Those are off by about 1e-7 whatever their value, so an activation is off by at most 2e-6, and its
tail is lost. That is far below the error of a quantized layer, if nothing else reads it.
"""

from jaxquant.export.onnx.graph import Body, Node, constant_value, op, reached

# A static grid whose step is at least this is far coarser than that error.
LEAST_STEP = 1e-4


def gated(x: Node, gate: Node) -> Node | None:
    """The quick form of `x * gate`, if the gate has one and depends on `x` alone."""
    if gate.quick_gate is None:
        return None
    argument, quick = gate.quick_gate
    return op("Mul", x, quick) if _unscaled(argument) is _unscaled(x) else None


def use_quick_activations(body: Body) -> None:
    """Turns each activation that only quantized layers read into its quick form."""
    read_exactly = set(body.outputs)
    for node in reversed(reached(body.outputs)):
        if node.quick_activation and node not in read_exactly:
            node.become(node.quick_activation)
        only_moves = node.op in ("Reshape", "Transpose") and node not in read_exactly
        if not (only_moves or _is_quantized(node)):
            read_exactly.update(node.sources())


def _is_quantized(node: Node) -> bool:
    if node.op == "QuantizeLinear":
        return (constant_value(node.inputs[1]) or 0) >= LEAST_STEP
    return node.has_rounded_weights


def _unscaled(node: Node) -> Node:
    """Looks through negation, and the factors near one that gelu has."""
    if node.op == "Neg":
        return _unscaled(node.inputs[0])
    if node.op == "Mul":
        for factor, other in (node.inputs, node.inputs[::-1]):
            if 0.5 <= abs(constant_value(factor) or 0) <= 2:
                return _unscaled(other)
    return node
