"""Writes a quantized call as an ONNX model."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import onnx
from jax.typing import ArrayLike
from onnx import external_data_helper

from jaxquant._compat import standard_promotion
from jaxquant.export.call import trace_call
from jaxquant.export.onnx import lookup, product, rules  # noqa: F401  (They register their rules.)
from jaxquant.export.onnx.graph import Body, Tensor, next_number
from jaxquant.export.onnx.model import check_supported, make_model
from jaxquant.export.onnx.sizes import compute_sizes
from jaxquant.export.onnx.translate import translate
from jaxquant.io.atomic import replacing
from jaxquant.ranges import Ranges
from jaxquant.transform.keywords import refusing_shared_keywords

# A protocol buffer holds under 2 GiB. Weights beyond this size go to a file beside the model.
MOST_INLINE_BYTES = 2**31 - 2**26
# Smaller tensors stay in the model even then, since runtimes need them to infer shapes.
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

    Inputs and outputs that sit in dicts are named by their keys. The others are `input_0` or
    `output_0` and so on, in the order of `jax.tree.leaves`.

    Args:
        path: The file, which is replaced only once the new one is whole.
        apply: From `jq.quantized`, or any function of the weights that calls one.
        params: From `convert` or `tune`. Float weights are rounded as `convert` rounds them.
        *args: An example call. Its arrays become the model's inputs, and only their shapes and
            dtypes matter. An axis whose size is symbolic, as `jax.export.symbolic_args_specs`
            makes it, may have any size. Other arguments keep their values.
        ranges: For a static recipe.
        dynamic_batch: Makes the first axis of every input, except scalars, symbolic.
        **kwargs: More of the example call.

    Raises:
        NotImplementedError: The function needs a primitive that has no ONNX rule.

    Examples:
        >>> import tempfile
        >>> import jaxquant as jq
        >>> import numpy as np
        >>> import onnxruntime
        >>> apply = jq.quantized(lambda w, batch: {"y": batch["x"] @ w}, "w8")
        >>> w, batch = np.eye(64, dtype="f"), {"x": np.ones((2, 64), "f")}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jq.export_onnx(f"{folder}/m.onnx", apply, w, batch, dynamic_batch=True)
        ...     session = onnxruntime.InferenceSession(f"{folder}/m.onnx")
        >>> session.run(["y"], {"x": np.ones((5, 64), "f")})[0].shape
        (5, 64)
    """
    call = trace_call(apply, params, args, kwargs, ranges, dynamic_batch)
    inputs = [Tensor.input(x.shape, x.dtype) for x in call.inputs.values()]
    first = next_number()
    body = Body.of(first, inputs, translate(call.jaxpr, [*map(_weight, call.constants), *inputs]))
    check_supported(body)
    compute_sizes(body, inputs)
    _save(make_model(body, call), Path(path))


def _weight(x: ArrayLike) -> Tensor:
    return Tensor.folded(lambda: x, jax.typeof(x))


def _save(model: onnx.ModelProto, path: Path) -> None:
    tensors = [(tensor, len(tensor.raw_data)) for tensor in model.graph.initializer]
    is_large, data = sum(size for _, size in tensors) > MOST_INLINE_BYTES, f"{path.name}.data"
    for tensor, size in tensors:
        if is_large and size >= SMALLEST_EXTERNAL_BYTES:
            external_data_helper.set_external_data(tensor, data)
    with replacing(path) as draft:
        onnx.save_model(model, draft, "protobuf")
        onnx.checker.check_model(draft)
