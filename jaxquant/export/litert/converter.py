"""All that we use of `litert-converter`. Its calls are not public, so its version is pinned."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from litert_converter.mlir import ir, passmanager
from litert_converter.mlir._mlir_libs import converter_api_ext as api

from jaxquant.export.grid import StaticGrid


def convert(
    fn: Callable[..., Any], types: Sequence[jax.ShapeDtypeStruct], output_count: int
) -> bytes:
    """Converts a function of arrays to a flatbuffer, whose inputs and outputs go by number."""
    text = jax.export.export(jax.jit(fn, keep_unused=True), platforms=["cpu"])(*types).mlir_module()
    context = ir.Context()
    api.prepare_mlir_context(context)
    with context, ir.Location.unknown():
        module = ir.Module.parse(text)
        api.set_signature(
            module.operation,
            signature_name="serving_default",
            input_names=[f"input_{i}" for i in range(len(types))],
            output_names=[f"output_{i}" for i in range(output_count)],
        )
        config = api.ConvertToTFLConfig()
        config.strict_qdq_mode = True  # It quantizes only what we mark.
        config.canonicalizing_inf_as_min_max_float = False
        module = api.merge_modules([module])
        try:
            api.run_convert_to_tfl_passes(module, passmanager.PassManager(), config)
            return bytes(api.export_flatbuffer_to_bytes(module.operation))
        except ValueError as error:
            cause = str(error).splitlines()[0].rpartition("error: ")[2][:300]
            raise NotImplementedError(f"LiteRT cannot run this function: {cause}") from error


def rounded(x: Array, grid: StaticGrid) -> Array:
    """Marks `x` as lying on a grid. An operator between two such marks becomes an int8 one."""
    zero_point = np.array([int(grid.zero_point) - 128], np.int32)
    return _marked(x, np.array([grid.scale]), zero_point, x.ndim - 1)


def as_floats(x: Array) -> Array:
    """Hides that `x` is on a grid, so that the converter neither merges nor passes on that grid."""
    return lax.optimization_barrier(x)


def constant_weights(levels: np.ndarray, scales: np.ndarray, axis: int) -> Array:
    """Marks int8 levels as a weight, with a positive scale for each position on `axis`."""
    values = np.moveaxis(np.moveaxis(levels, axis, -1) * scales, -1, axis).astype(np.float32)
    zero_points = np.zeros(len(scales), np.int32)
    return _marked(values, scales, zero_points, axis, quantization_dimension=np.int32(axis))


def look_up(table: Array, rows: Array) -> Array:
    """`table[rows]`, by the operator that dequantizes only those rows."""
    return lax.composite(lambda rows, table: table[rows], "odml.embedding_lookup")(rows, table)


def _marked(x: Any, scale: np.ndarray, zero_point: np.ndarray, axis: int, **options: Any) -> Array:
    def definition(x: Array, **_: Any) -> Array:
        shape = [-1 if i == axis else 1 for i in range(x.ndim)]
        step, zero = scale.reshape(shape), zero_point.reshape(shape)
        return (jnp.clip(jnp.round(x / step) + zero, -128, 127) - zero) * step

    marker = lax.composite(definition, "quant.fake_quant")
    return marker(x, scale=scale, zero_point=zero_point, dtype="i8", narrow_range=False, **options)
