"""Our primitives, as JAX code that the converter turns into LiteRT's quantized operators.

Activations' codes travel as the floats that they stand for, with a mark from `converter.rounded`
that tells the converter their grid.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import DEQUANTIZE, Matrices
from jaxquant.arrays.rounding import Grid
from jaxquant.export.grid import StaticGrid, scales_for_bias
from jaxquant.export.litert import converter
from jaxquant.export.litert.flatbuffer import Slot
from jaxquant.export.litert.weights import LiteRTWeight, fit, refusal
from jaxquant.export.matrix import Matrix
from jaxquant.kernels import plain
from jaxquant.kernels.lookup import LOOKUP
from jaxquant.kernels.operands import DECODE, UNBOUNDED, Bounds, Coded, Operands, Settings
from jaxquant.kernels.product import PRODUCT
from jaxquant.kernels.ragged import RAGGED_PRODUCT
from jaxquant.kernels.window import Window
from jaxquant.ranges.range import ROUND_TO_GRID

# How XNNPACK itself rounds the float inputs of a quantized weight.
DYNAMIC = Spec("int8", symmetric=False)


class RuleContext(NamedTuple):
    """What a rule may ask for.

    Attributes:
        path: The path of the weight that the equation reads, for errors.
        take: Gives the array that stands for a slot.
    """

    path: str
    take: Callable[[Slot], Array]


def is_known(tree: Any) -> bool:
    """Whether all arrays in a tree are constants, which do not depend on the model's inputs."""
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def _product(context: RuleContext, operands: Operands, settings: Settings) -> list[Any]:
    if settings.norm or operands.before.basis:
        operands, settings = plain.prepare(operands._replace(x=_floats(operands.x)), settings)
    batches = []
    for i in range(operands.matrix.shape[0]):
        x, before, after = jax.tree.map(
            lambda part, i=i: part[i] if is_known(part) else lax.index_in_dim(part, i, 0, False),
            (operands.x, operands.before, operands.after),
        )
        own = Operands(x, operands.weights, operands.matrix[i], before, after)
        batches.append(_layer(context, own, settings))
    return [_stacked(ys) for ys in zip(*batches)]


def _stacked(ys: Sequence[Array]) -> Array:
    return ys[0][None] if len(ys) == 1 else jnp.stack(ys)


def _layer(context: RuleContext, operands: Operands, settings: Settings) -> list[Any]:
    """The product for one position of the operands' batch axis, which they no longer have."""
    after, spec, output = operands.after, settings.output, _static(operands.after.grid)
    ends_in_codes = settings.dtype is None and not settings.program
    adds_floats = not isinstance(after.residual, Coded | None)
    y = _affine(context, operands, settings, is_integer=ends_in_codes and not adds_floats)
    if isinstance(after.residual, Coded) and ends_in_codes and output and spec:
        added = _static(after.residual.grid)
        assert added
        y = converter.rounded(
            y, output.for_addend(added, output.code_bounds(spec, settings.bounds))
        )
    y = y if after.residual is None else y + _floats(after.residual)
    if settings.bounds != UNBOUNDED and not ends_in_codes:
        y = _clip(y, *settings.bounds)
    if settings.program:
        y = settings.program(y, *after.whole, *after.by_channel)
    floats = [] if settings.dtype is None else [y]
    if not (spec and output):
        return floats
    codes = _encode(y, output, spec, settings.bounds if ends_in_codes else UNBOUNDED)
    return [*floats, codes, *(np.full(len(y), part, np.float32) for part in output)]


def _affine(
    context: RuleContext, operands: Operands, settings: Settings, is_integer: bool
) -> Array:
    """Computes `round(x) @ w * scale + shift` with the operator that suits the weight.

    `is_integer` says that the result goes straight to codes, which a fully int8 operator needs.
    """
    x, spec, window = _floats(operands.x), settings.activations, settings.window
    if operands.weights is None:
        assert window
        return _pool(x, window)
    matrix = _matrix(context, operands.weights, operands.matrix)
    weight, grid = fit(context.path, matrix), _static(operands.before.grid)
    if spec and not (spec.levels.fits_int8 if grid else spec == DYNAMIC):
        kind = "static" if grid else "dynamic"
        raise refusal(context.path, matrix, f"no operator rounds its inputs to {kind} {spec}")
    if grid and spec and not isinstance(operands.x, Coded):
        x = _encode(x, grid, spec)
    scale, shift = operands.after.scale, operands.after.shift
    if scale is not None and is_known(scale) and (scaled := _scaled(weight, np.asarray(scale))):
        weight, scale = scaled, None

    if weight.has_blocks and window:  # No convolution takes blocks, so this one runs in float.
        if spec and not grid:
            x = plain.rounded_inputs(Operands(x[None], None, operands.matrix), settings)[0]
        y = window.convolve(x, _values(context, matrix).T)
    elif weight.has_blocks:
        if spec != DYNAMIC:
            warnings.warn(
                "LiteRT rounds the inputs of weights in groups to 8 bits, which this recipe does "
                "not. With the recipe 'litert-w4a8', jaxquant rounds them too.",
                stacklevel=1,
            )
        x = jnp.pad(x, ((0, 0), (0, weight.levels.shape[1] - matrix.depth)))
        y = _times(_contract(x, context.take(Slot(weight, False)), None), weight.factor)
    elif grid and is_integer and scale is None and is_known(shift):
        weight = weight if shift is None else _with_room_for(np.asarray(shift), weight, grid)
        y = _contract(x, converter.constant_weights(*_arranged(weight, window)[:3]), window)
    else:
        w = context.take(Slot(_arranged(weight, window), is_expanded=bool(grid or not spec)))
        y = _contract(converter.as_floats(x) if grid else x, w, window)
    y = y if scale is None else y * scale
    return y if shift is None else y + shift


def _pool(x: Array, window: Window) -> Array:
    if window.operation != "max":
        return window.pool(x)
    size, strides, dilation = ((1, *n, 1) for n in (window.size, window.strides, window.dilation))
    return max_pool(x, size, strides, ((0, 0), *window.padding, (0, 0)), None, dilation)


def max_pool(
    x: Array,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int] | None,
    window_dilation: Sequence[int],
) -> Array:
    """`lax.reduce_window` for a maximum, with padding that XNNPACK can run.

    XNNPACK pads only with zeros, or as `"SAME"` does. Any other padding becomes copies of the
    edges, which change no maximum.
    """
    moves = window_dimensions, window_strides
    is_dense = set(window_dilation) | set(base_dilation or ()) == {1}
    touches = all(0 <= n < size for sides, size in zip(padding, window_dimensions) for n in sides)
    if is_dense and touches and list(padding) != lax.padtype_to_pads(x.shape, *moves, "SAME"):
        for axis, (before, after) in enumerate(padding):
            first, last = (lax.index_in_dim(x, end, axis) for end in (0, -1))
            x = jnp.concatenate([*[first] * before, x, *[last] * after], axis)
        padding = [(0, 0)] * x.ndim
    return lax.reduce_window(x, -np.inf, lax.max, *moves, padding, base_dilation, window_dilation)


def _scaled(weight: LiteRTWeight, scale: np.ndarray) -> LiteRTWeight | None:
    """Multiplies each column of a weight, or gives None if its levels cannot take the signs."""
    levels = weight.levels * np.sign(scale).astype(np.int16)[:, None]
    if weight.has_blocks or levels.max() > 127:
        return None
    return LiteRTWeight(levels.astype(np.int8), weight.scales * np.where(scale == 0, 1, abs(scale)))


def _with_room_for(bias: np.ndarray, weight: LiteRTWeight, inputs: StaticGrid) -> LiteRTWeight:
    coarse = scales_for_bias(weight.scales, bias, inputs)
    return LiteRTWeight(
        np.round(weight.levels * (weight.scales / coarse)[:, None]).astype("i1"), coarse
    )


def _is_depthwise(window: Window, depth: int) -> bool:
    return window.groups > 1 and depth == np.prod(window.size)


def _arranged(weight: LiteRTWeight, window: Window | None) -> LiteRTWeight:
    """Gives filters the axes that LiteRT's operator has, so that the converter moves none."""
    if window is None:
        return weight
    filters = weight.levels.reshape(len(weight.levels), *window.size, -1)
    if _is_depthwise(window, weight.levels.shape[1]):
        return LiteRTWeight(filters.swapaxes(0, 3), weight.scales, axis=3)
    return LiteRTWeight(filters, weight.scales)


def _contract(x: Array, w: Array, window: Window | None) -> Array:
    if window is None:
        return lax.dot_general(x, w, (((1,), (1,)), ((), ())))
    layout = "IHWO" if window.groups == x.shape[3] > 1 else "OHWI"
    moves = window.strides, window.padding, None, window.dilation
    return lax.conv_general_dilated(x, w, *moves, ("NHWC", layout, "NHWC"), window.groups)


def _lookup(context: RuleContext, stack: Matrices, matrix: Array, column: Array) -> list[Array]:
    rows = [_values(context, _matrix(context, stack, i), column) for i in range(stack.count)]
    return [rows[0] if stack.count == 1 else jnp.stack(rows)[matrix, jnp.arange(len(matrix))]]


def _dequantize(context: RuleContext, stack: Matrices, _: Any) -> list[Array]:
    return [jnp.stack([_values(context, _matrix(context, stack, i)).T for i in range(stack.count)])]


def _values(context: RuleContext, matrix: Matrix, columns: Array | None = None) -> Array:
    """A matrix's float values `[column, depth]`, for some columns or all."""
    weight = fit(context.path, matrix)
    if columns is None and not weight.has_blocks:
        return context.take(Slot(weight, True))
    chosen = jnp.arange(matrix.columns) if columns is None else columns
    rows = converter.look_up(context.take(Slot(weight, False)), chosen.astype(jnp.int32))
    return _times(rows[:, : matrix.depth], weight.factor)


def _matrix(context: RuleContext, stack: Matrices, position: Any) -> Matrix:
    if not is_known((stack, position)):
        _chosen_while_running(context)
    with jax.ensure_compile_time_eval():
        return Matrix.of(stack, int(position))


def _chosen_while_running(context: RuleContext, *operands: Any, **settings: Any) -> NoReturn:
    raise NotImplementedError(
        f"The weight {context.path!r} is chosen while running, but LiteRT's must be constant."
    )


def _round_to_grid(
    _: RuleContext, x: Array, grid: Grid, floor: Array | None, spec: Spec
) -> list[Array]:
    if not (static := spec.levels.fits_int8 and _static(grid)) or floor == np.inf:
        return list(ROUND_TO_GRID.definition(x, grid, floor, spec))
    y = converter.as_floats(_encode(x, static, spec))
    # XNNPACK has no select. The second operand is `x` up to the floor, and huge above it.
    return [y if floor is None else jnp.minimum(y, x + jnp.maximum(x - floor, 0) * 1e30)]


def _encode(x: Array, grid: StaticGrid, spec: Spec, bounds: Bounds = UNBOUNDED) -> Array:
    """Rounds `x` to the codes of a grid that lie within `bounds`.

    XNNPACK has no clamp for codes, so each end is clipped by rounding to a grid that ends there.
    """
    (lowest, highest), zero = grid.code_bounds(spec, bounds).tolist(), int(grid.zero_point)
    if not lowest <= zero <= highest:
        x, lowest, highest = _clip(x, *bounds), min(lowest, zero), max(highest, zero)
    first, last = (grid._replace(zero_point=np.uint8(zero - n)) for n in (lowest, highest - 255))
    y = converter.rounded(x, first)
    return y if first == last else converter.rounded(converter.as_floats(y), last)


def _clip(x: Array, lower: float, upper: float) -> Array:
    x = x if lower == -np.inf else jnp.maximum(x, lower)
    return x if upper == np.inf else jnp.minimum(x, upper)


def _times(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor


def _static(grid: Grid | None) -> StaticGrid | None:
    if not is_known(grid):
        raise NotImplementedError("LiteRT needs ranges that are constant. Pass them as ranges=.")
    return StaticGrid.of(*map(np.asarray, grid)) if grid else None


def _floats(x: Array | Coded) -> Array:
    return x.codes if isinstance(x, Coded) else x


RULES: dict[Primitive, Callable[..., list[Any]]] = {
    PRODUCT.primitive: _product,
    RAGGED_PRODUCT.primitive: _chosen_while_running,
    LOOKUP.primitive: _lookup,
    DEQUANTIZE.primitive: _dequantize,
    ROUND_TO_GRID.primitive: _round_to_grid,
    DECODE.primitive: lambda _, x: [converter.as_floats(_floats(x))],
}
