"""Embedding lookups, which read the initializer that a tied output head reads."""

import jax
from jax.extend.core import JaxprEqn

from jaxquant.kernels.lookup import LOOKUP
from jaxquant.native.primitive import in_plain_jax
from jaxquant.onnx.graph import Value, op, reshape, transpose
from jaxquant.onnx.translate import all_known, rule, trace
from jaxquant.onnx.weights import each_matrix, while_running


@rule(LOOKUP.primitive.name)
def _lookup(eqn: JaxprEqn, *leaves: Value) -> list[Value]:
    stack, matrix, column = eqn.params["tree"].unflatten(leaves)
    if not all_known(stack):
        return while_running(in_plain_jax(eqn), *leaves)
    matrices, at = each_matrix(stack), trace(lambda i, j: i * stack.columns + j, matrix, column)

    def pick(*parts: Value) -> Value:
        # Not through `trace`, which would fold the transposes into second copies.
        rows = op("Concat", *(transpose(part, (1, 0)) for part in parts), axis=0)
        shape = (*at.shape, parts[0].shape[0], 1)
        return Value(reshape(op("Gather", rows, at), shape), shape, parts[0].dtype)

    picked = jax.tree.map(pick, *(each.parts() for each in matrices))
    return [trace(lambda *parts: matrices[0].decode(*parts)[..., 0], *picked)]
