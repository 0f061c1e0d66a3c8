"""Embedding lookups, which read the initializer that a tied output head reads."""

import jax
from jax.extend.core import JaxprEqn

from jaxquant.export.onnx import weights
from jaxquant.export.onnx.graph import Tensor, op, reshape, transpose
from jaxquant.export.onnx.translate import all_known, rule, trace
from jaxquant.kernels.lookup import LOOKUP
from jaxquant.native.primitive import in_plain_jax


@rule(LOOKUP.primitive.name)
def _lookup(eqn: JaxprEqn, *leaves: Tensor) -> list[Tensor]:
    stack, matrix, column = eqn.params["tree"].unflatten(leaves)
    if not all_known(stack):
        return weights.while_running(in_plain_jax(eqn), *leaves)
    matrices = weights.matrices_at(stack, range(stack.count))
    at = trace(lambda i, j: i * stack.columns + j, matrix, column)

    def pick(*parts: Tensor) -> Tensor:
        # `trace` would fold the transposes, and so put a second copy of the table in the file.
        rows = op("Concat", *(transpose(part, (1, 0)) for part in parts), axis=0)
        shape = (*at.shape, parts[0].shape[0], 1)
        return Tensor(reshape(op("Gather", rows, at), shape), shape, parts[0].dtype)

    picked = jax.tree.map(pick, *map(weights.parts, matrices))
    return [trace(lambda *parts: weights.decode(matrices[0], *parts)[..., 0], *picked)]
