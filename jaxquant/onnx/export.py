"""`export_onnx`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import onnx
from onnx import external_data_helper

from jaxquant._compat import standard_promotion
from jaxquant.io.atomic import replacing
from jaxquant.onnx import batch, lookup, product, rules  # noqa: F401  (They register their rules.)
from jaxquant.onnx.graph import Body, Value, next_number
from jaxquant.onnx.model import check_supported, make_model
from jaxquant.onnx.translate import trace
from jaxquant.ranges import Ranges
from jaxquant.transform.keywords import refusing_shared_keywords
from jaxquant.transform.skeleton import Skeleton, hides_arrays, with_open_mappings
from jaxquant.tree import is_stored, repack

# Protocol buffers hold under 2 GiB, of which this leaves some for the nodes.
MOST_INLINE_BYTES = 2**31 - 2**26
# Shapes must stay in the model, for runtimes to infer others from.
SMALLEST_EXTERNAL_BYTES = 1024


@standard_promotion()
@refusing_shared_keywords
def export_onnx(
    path: str | os.PathLike[str],
    apply: Callable[..., Any],
    params: Any,
    /,
    *args: Any,
    ranges: Ranges | None = None,
    dynamic_batch: bool = False,
    **kwargs: Any,
) -> None:
    """Writes `apply(params, *args, **kwargs)` as a standard ONNX model, with its weights packed.

    The arrays in `args` and `kwargs` become `input_0`, `input_1` and so on, in the order of
    `jax.tree.leaves`; only their shapes and dtypes matter. The result's become `output_0` and on.

    Args:
        path: The file, which is replaced only once the new one is whole.
        apply: From `jq.quantized`, or any function of the weights that calls one.
        params: From `convert` or `tune`. Float weights are rounded as `convert` rounds them.
        ranges: For a static recipe.
        dynamic_batch: Lets the first axis of every input, except scalars, have any size.

    Raises:
        NotImplementedError: The function needs a primitive that has no ONNX rule.
    """
    held, weights = Skeleton.split(jax.device_get((repack(params, "cpu"), ranges)))
    args, kwargs = with_open_mappings((args, kwargs))
    for hidden in filter(hides_arrays, jax.tree.leaves((args, kwargs))):
        raise TypeError(
            f"The arrays in this {type(hidden).__name__} would become constants, not inputs. Pass "
            "them in a dict or another pytree, or close over the object if they are constants."
        )
    given, examples = Skeleton.split((args, kwargs))
    if any(map(is_stored, examples)):
        raise TypeError("Stored weights must be in params. The other arguments become inputs.")

    def call(weights: list[Any], inputs: list[Any]) -> list[Any]:
        (params, ranges), (args, kwargs) = held.fill(weights), given.fill(inputs)
        kwargs |= {} if ranges is None else {"ranges": ranges}
        return Skeleton.split(apply(params, *args, **kwargs))[1]

    def build(size: int | None = None) -> tuple[Body, list[Value]]:
        inputs = [_input(x, size) for x in examples]
        first = next_number()
        outputs = trace(call, jax.tree.map(_weight, weights), inputs)
        body = Body.of(first, inputs, outputs)
        check_supported(body)
        return body, inputs + outputs

    sizes = batch.probe_sizes(_batch_size(examples)) if dynamic_batch else []
    bodies, ends = zip(*[build(size) for size in sizes] or [build()])
    if dynamic_batch:
        batch.generalize(bodies, sizes, next(x.node for x in ends[0] if x.ndim))
    shapes = [batch.join_shapes([x.shape for x in end], sizes) for end in zip(*ends)]
    _save(make_model(bodies[0], shapes[: len(examples)], shapes[len(examples) :]), Path(path))


def _weight(x: Any) -> Value:
    return Value.folded(lambda: x, jax.typeof(x))


def _input(x: Any, size: int | None) -> Value:
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        raise TypeError(f"An input of dtype {x.dtype} has no ONNX type.")
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    shape = (size, *x.shape[1:]) if size and x.ndim else x.shape
    return Value.input(shape, dtype)


def _batch_size(examples: list[Any]) -> int:
    sizes = {x.shape[0] for x in examples if x.ndim}
    if len(sizes) != 1:
        raise ValueError(
            "dynamic_batch needs inputs whose first axes have one size, got the shapes "
            f"{[x.shape for x in examples]}."
        )
    return sizes.pop()


def _save(model: onnx.ModelProto, path: Path) -> None:
    tensors = [(tensor, len(tensor.raw_data)) for tensor in model.graph.initializer]
    is_large, data = sum(size for _, size in tensors) > MOST_INLINE_BYTES, f"{path.name}.data"
    for tensor, size in tensors:
        if is_large and size >= SMALLEST_EXTERNAL_BYTES:
            external_data_helper.set_external_data(tensor, data)
    with replacing(path) as draft:
        onnx.save_model(model, draft, "protobuf")
        onnx.checker.check_model(draft)
