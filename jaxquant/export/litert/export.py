"""Writes a quantized call as a LiteRT model."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from ai_edge_litert.interpreter import Interpreter
from jax import Array

from jaxquant._compat import standard_promotion
from jaxquant.export.call import TracedCall, trace_call
from jaxquant.export.litert.converter import convert
from jaxquant.export.litert.flatbuffer import Slot, finish
from jaxquant.export.litert.interpreter import Held, interpret
from jaxquant.io.atomic import replacing
from jaxquant.ranges import Ranges
from jaxquant.transform.keywords import refusing_shared_keywords


@standard_promotion()
@refusing_shared_keywords
def export_litert(
    path: str | os.PathLike[str],
    apply: Callable[..., Any],
    params: Any,
    /,
    *args: Any,
    ranges: Ranges | None = None,
    **kwargs: Any,
) -> None:
    """Writes `apply(params, *args, **kwargs)` as a LiteRT model, with the same codes and scales.

    The file has one signature, whose inputs and outputs are named as `export_onnx` names them.

    Args:
        path: The `.tflite` file, which is replaced only once the new one is whole.
        apply: From `jq.quantized`, or any function of the weights that calls one.
        params: From `convert` or `tune`. Float weights are rounded as `convert` rounds them.
        *args: An example call. Its arrays become the model's inputs, and only their shapes and
            dtypes matter. Other arguments keep their values.
        ranges: For a static recipe.
        **kwargs: More of the example call.

    Raises:
        ValueError: If LiteRT cannot hold a weight. The message names it, and a recipe that fits.
        NotImplementedError: If the function needs an operation that LiteRT lacks.

    Examples:
        >>> import tempfile
        >>> import jaxquant as jq
        >>> import numpy as np
        >>> from ai_edge_litert.interpreter import Interpreter
        >>> apply = jq.quantized(lambda w, x: x @ w, "w8")
        >>> w, x = np.eye(64, dtype="f"), np.ones((2, 64), "f")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jq.export_litert(f"{folder}/m.tflite", apply, jq.convert(apply, w, x), x)
        ...     y = Interpreter(f"{folder}/m.tflite").get_signature_runner()(input_0=x)
        >>> np.allclose(y["output_0"], x)
        True
    """
    call = trace_call(apply, params, args, kwargs, ranges)
    for name, x in call.inputs.items():
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            raise ValueError(f"LiteRT needs fixed shapes, but {name!r} has the shape {x.shape}.")
    content = _flatbuffer(call)
    try:
        Interpreter(model_content=content).allocate_tensors()
    except (RuntimeError, ValueError) as error:
        raise NotImplementedError(f"LiteRT cannot run this function: {error}") from error
    with replacing(path) as draft:
        draft.write_bytes(content)


def _flatbuffer(call: TracedCall) -> bytes:
    """Converts the call with a float input in the place of each weight, then fills those in.

    The converter can neither copy nor round an input, so the file gets exactly our codes. A first
    trace finds the weights, and a second is converted.
    """
    constants, slots = list(map(Held, call.constants, call.paths)), list[Slot]()

    def run(inputs: Any, take: Callable[[Slot], Array]) -> list[Array]:
        return [y.array for y in interpret(call.jaxpr, [*constants, *map(Held, inputs)], take)]

    def record(slot: Slot) -> Array:
        slots.append(slot)
        return jnp.zeros(slot.weight.levels.shape, jnp.float32)

    def model(*arrays: Array) -> list[Array]:
        weights = iter(arrays[len(call.inputs) :])
        return run(arrays[: len(call.inputs)], lambda _: next(weights))

    jax.eval_shape(lambda *inputs: run(inputs, record), *call.inputs.values())
    extra = [jax.ShapeDtypeStruct(slot.weight.levels.shape, jnp.float32) for slot in slots]
    return finish(convert(model, [*call.inputs.values(), *extra], len(call.outputs)), call, slots)
