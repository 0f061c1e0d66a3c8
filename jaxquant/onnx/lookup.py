"""Embedding lookups, which read the initializer that a tied output head reads.

Left alone, a lookup gathers bytes from jaxquant's own packing, which would be a second copy in the
file. So the export passes weights whose `take_columns` is one primitive.
"""

from dataclasses import dataclass, fields
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from jaxquant.arrays import QArray
from jaxquant.arrays.matrices import Matrices
from jaxquant.native import primitive
from jaxquant.onnx.graph import Value, op, reshape, transpose
from jaxquant.onnx.translate import all_known, rule, trace
from jaxquant.onnx.weights import each_matrix, while_running
from jaxquant.tree import is_stored


def with_lookups(params: Any) -> Any:
    return jax.tree.map(
        lambda x: _recast(x, _Table) if is_stored(x) else x, params, is_leaf=is_stored
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class _Table(QArray):
    def matrices(self) -> Matrices:
        return _recast(super().matrices(), _Stack)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Stack(Matrices):
    def take_columns(self, matrix: Array, column: Array) -> Any:
        return _Columns(_recast(self, Matrices), matrix, column)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Columns:
    stack: Matrices
    matrix: Array
    column: Array

    def dequantize(self) -> Array:
        leaves, tree = jax.tree.flatten(self)
        return _lookup_p.bind(*leaves, tree=tree)[0]


def _recast(value: Any, kind: type) -> Any:
    return kind(**{field.name: getattr(value, field.name) for field in fields(value)})


def _plain(*leaves: Array, tree: Any) -> list[Array]:
    wanted = tree.unflatten(leaves)
    return [wanted.stack.take_columns(wanted.matrix, wanted.column).dequantize()]


_lookup_p = primitive.define("quantized_lookup", _plain, None)


@rule("quantized_lookup")
def _lookup(eqn: JaxprEqn, *leaves: Value) -> list[Value]:
    wanted = eqn.params["tree"].unflatten(leaves)
    if not all_known(wanted.stack):
        return while_running(primitive.in_plain_jax(eqn), *leaves)
    matrices = each_matrix(wanted.stack)
    at = trace(lambda i, j: i * wanted.stack.columns + j, wanted.matrix, wanted.column)

    def pick(*parts: Value) -> Value:
        # Not through `trace`, which would fold the transposes into second copies.
        rows = op("Concat", *(transpose(part, (1, 0)) for part in parts), axis=0)
        shape = (*at.shape, parts[0].shape[0], 1)
        return Value(reshape(op("Gather", rows, at), shape), shape, parts[0].dtype)

    return [trace(matrices[0].decode, *jax.tree.map(pick, *(m.parts() for m in matrices)))]
