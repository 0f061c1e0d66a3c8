"""Attention as one primitive: scores, masks, softmax and values.

It means the model's own equations, which are what most platforms and every derivative run. A kernel
instead reads the queries, keys and values where they lie, and keeps no scores in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import unmapped_aval
from jax.interpreters import ad, batching
from jax.tree_util import PyTreeDef

from jaxquant.kernels.program import Program
from jaxquant.native.primitive import Operation, batched_in_front
from jaxquant.ops.derivatives import jvp_of_moving

# The model's equations, as a hashable function of the arrays that they read.
Equations = Callable[..., Sequence[Array]]


class Strided(NamedTuple):
    """Where an operand's elements lie in a row-major array. A stride of zero is a broadcast.

    Attributes:
        rows: The stride of each axis of `AttentionLayout.rows`.
        key: That from one key to the next.
        feature: That along a query, key or value vector.
    """

    start: int
    rows: tuple[int, ...]
    key: int
    feature: int


class Source(NamedTuple):
    """Floats or booleans, or int8 codes with a scale for each vector on their last axis."""

    array: Array
    scale: Array | None = None


@dataclass(frozen=True)
class AttentionLayout:
    """How the result follows from the sources: the queries, keys and values, then the terms.

    A term is a mask, a bias or a factor, which the programs read after their first input.

    Attributes:
        rows: The sizes of all axes of the scores but that of the keys, such as batch, head, query.
        length: How many keys each row has.
        depth: The length of a query and of a key.
        width: The length of a value.
        scores: Makes a query's product with a key into the softmax's input.
        weights: Scales or zeroes the softmax's results, as dropout does.
        is_safe: Whether a row whose scores are all minus infinity gives zeros, and not NaN.
    """

    rows: tuple[int, ...]
    length: int
    depth: int
    width: int
    sources: tuple[Strided, ...]
    result: Strided
    scores: Program
    weights: Program
    is_safe: bool = False


def _as_written(inputs: list[Array], _: Any, equations: Equations, **settings: Any) -> list[Array]:
    return list(equations(*inputs))


def _result_type(*operands: Any, result: jax.core.ShapedArray, **settings: Any) -> list[Any]:
    return [result]


# Takes the inputs of the `equations`, and the sources of the `layout`. Each use reads one of them.
ATTENTION = Operation("attention", _as_written, _result_type)


def _jvp(leaves: Any, tangents: Any, tree: PyTreeDef, equations: Equations, **_: Any) -> Any:
    count = tree.children()[0].num_leaves
    return jvp_of_moving(equations, leaves[:count], tangents[:count])


@dataclass(frozen=True)
class _Mapped:
    """`jax.vmap` of some equations, equal to any other that maps the same ones alike."""

    equations: Equations
    axes: tuple[int | None, ...]
    size: int

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        return jax.vmap(self.equations, self.axes, axis_size=self.size)(*inputs)


def _batch(
    leaves: list[Array],
    axes: list[int | None],
    tree: PyTreeDef,
    equations: Equations,
    layout: AttentionLayout,
    result: jax.core.ShapedArray,
) -> tuple[list[Array], list[int]]:
    """The mapped axis is one more axis of rows."""
    given = tree.unflatten(leaves)
    inputs, sources = tree.unflatten(batched_in_front(leaves, axes))
    input_axes, source_axes = tree.unflatten(axes)
    size, strided = len(inputs[0]), []
    for i, (place, source_axis) in enumerate(zip(layout.sources, source_axes)):
        is_mapped = source_axis != Source(None)  # type: ignore[arg-type]
        strided.append(place._replace(rows=(is_mapped * sources[i].array[0].size, *place.rows)))
        sources[i] = sources[i] if is_mapped else given[1][i]
    place = layout.result._replace(rows=(result.size, *layout.result.rows))
    return ATTENTION(
        given[0],
        sources,
        equations=_Mapped(equations, tuple(input_axes), size),
        layout=replace(layout, rows=(size, *layout.rows), sources=tuple(strided), result=place),
        result=unmapped_aval(size, 0, result),
    ), [0]


ad.primitive_jvps[ATTENTION.primitive] = _jvp
batching.primitive_batchers[ATTENTION.primitive] = _batch
