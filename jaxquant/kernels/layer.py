"""The layer primitive: a convolution or pooling, with all that follows it, in one kernel.

Images are `[example, row, column, channel]`, as float32 or as 8-bit codes. A dense layer is a
1x1 convolution of one-pixel examples.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import batching

from jaxquant.arrays import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import Grid
from jaxquant.native import primitive
from jaxquant.ops.batch_norm import scale_shift_clamp
from jaxquant.ops.numerics import vary_together


class Coded(NamedTuple):
    """Activations as uint8 codes, with a scale and zero point `[example, 2]`.

    No code is NaN, so an example that holds one has NaN for its scale.
    """

    codes: Array
    grids: Array

    def decode(self) -> Array:
        scale, zero_point = self.grids.T.reshape(2, -1, *[1] * (self.codes.ndim - 1))
        return (self.codes.astype(jnp.float32) - zero_point) * scale


@dataclass(frozen=True)
class Window:
    """Which pixels make each output pixel, and how: `"conv"`, `"max"` or `"sum"`."""

    operation: str = "conv"
    size: tuple[int, ...] = (1, 1)
    strides: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    padding: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))
    groups: int = 1

    @classmethod
    def over(
        cls, operation: str, size: Any, strides: Any, dilation: Any, padding: Any, groups: int = 1
    ) -> "Window":
        """For up to two axes, of which a missing first one has size one."""
        missing = 2 - len(size)
        size, strides, dilation = (
            (1,) * missing + tuple(part) for part in (size, strides, dilation)
        )
        return cls(operation, size, strides, dilation, ((0, 0),) * missing + tuple(padding), groups)

    def output_size(self, image: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(image, self.padding, self.size, self.dilation, self.strides)
        return tuple(
            max((n + sum(padding) - (size - 1) * step - 1) // stride + 1, 0)
            for n, padding, size, step, stride in axes
        )


class Epilogue(NamedTuple):
    """`clip(y * scale + shift + residual, lower, upper)`. The scale and shift are per channel."""

    scale: Any = 1.0
    shift: Any = 0.0
    lower: Any = -jnp.inf
    upper: Any = jnp.inf
    residual: Array | Coded | None = None


class Operands(NamedTuple):
    """The first three fields have an example axis; see `layer` for the rest."""

    x: Any
    residual: Any
    output_grids: Any
    # The epilogue's scale and shift, `[2, channel]`, and its bounds.
    affine: Any
    bounds: Any
    index: Any
    weights: Any


def layer(
    x: Array | Coded,
    window: Window,
    weights: Matrices | None = None,
    index: Any = 0,
    epilogue: Epilogue = Epilogue(),  # noqa: B008
    output: tuple[Spec, Grid] | None = None,
    as_float: bool = True,
) -> tuple[Any, Any]:
    """The result as floats, if `as_float`, and as `Coded`, if `output` says how. No gradient.

    A convolution's weights are the matrix at `index`, with rows ordered as a window's elements are.
    """
    count, *_, channels = _image(x).shape
    spec, grids = None, None
    if output:
        spec, parts = output[0], [jnp.broadcast_to(part, count) for part in output[1]]
        grids = jnp.stack(parts, axis=1, dtype=jnp.float32)
    channels = weights.columns if weights else channels
    affine = jnp.stack(
        [jnp.broadcast_to(part, channels) for part in epilogue[:2]], dtype=jnp.float32
    )
    image, residual = (
        value.astype(jnp.float32) if isinstance(value, jax.Array) else value
        for value in (x, epilogue.residual)
    )
    bounds, index = jnp.array(epilogue[2:4], jnp.float32), jnp.asarray(index, jnp.int32)
    operands = Operands(image, residual, grids, affine, bounds, index, weights)
    leaves, tree = jax.tree.flatten(lax.stop_gradient(operands))
    results = layer_p.bind(
        *vary_together(*leaves), tree=tree, window=window, spec=spec, as_float=as_float
    )
    return results[0] if as_float else None, Coded(*results[-2:]) if output else None


def encode(x: Array, spec: Spec, grid: Grid) -> Coded:
    """Rounds `[example, ...]` to a scalar grid, or one for each example."""
    size = x.size // len(x)
    channels = max(n for n in range(1, 1025) if size % n == 0)
    flat = x.reshape(len(x), 1, size // channels, channels)
    _, coded = layer(flat, Window("sum"), output=(spec, grid), as_float=False)
    return coded._replace(codes=coded.codes.reshape(x.shape))


@partial(jax.jit, static_argnums=1)
def unfold(image: Array, window: Window) -> Array:
    """Each window as a row, with its elements in the order of a weight's rows."""
    padded = lax.pad(
        image,
        jnp.zeros((), image.dtype),
        [(0, 0, 0), *((*p, 0) for p in window.padding), (0, 0, 0)],
    )
    taps = []
    for offsets in np.ndindex(window.size):
        cuts = zip(offsets, window.size, window.dilation, window.strides, padded.shape[1:])
        spans = [
            slice(i * step, n - (size - 1 - i) * step, stride) for i, size, step, stride, n in cuts
        ]
        taps.append(padded[:, *spans])
    return lax.collapse(jnp.concatenate(taps, axis=3), 0, 3)


def in_float(
    x: Array, window: Window, weights: Matrices | None, index: Any, epilogue: Epilogue
) -> Array:
    """What `layer` computes before it rounds, with gradients to all but the weights."""
    if weights:
        w = lax.stop_gradient(weights).take(index[None]).dequantize()
        w, names = w.reshape(*window.size, -1, weights.columns), ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(
            x, w, window.strides, window.padding, None, window.dilation, names, window.groups
        )
    else:
        start, combine = (-jnp.inf, lax.max) if window.operation == "max" else (0.0, lax.add)
        size, strides, dilation = (
            (1, *part, 1) for part in (window.size, window.strides, window.dilation)
        )
        padding = ((0, 0), *window.padding, (0, 0))
        y = lax.reduce_window(x, start, combine, size, strides, padding, None, dilation)
    scale, shift, lower, upper, residual = epilogue
    shift = shift if residual is None else shift + _floats(residual)
    return scale_shift_clamp(y, scale, shift, lower, upper)


def _plain(*leaves: Array, tree: Any, window: Window, spec: Spec | None, as_float: bool) -> list:
    o: Operands = tree.unflatten(leaves)
    epilogue = Epilogue(o.affine[0], o.affine[1], o.bounds[0], o.bounds[1], o.residual)
    y = in_float(_floats(o.x), window, o.weights, o.index, epilogue)
    results = [y] if as_float else []
    if spec:
        scale, zero_point = o.output_grids.T
        codes = Grid(scale[:, None, None, None], zero_point[:, None, None, None]).encode(y, spec)
        scale = jnp.where(jnp.isnan(y).any((1, 2, 3)), jnp.nan, scale)
        results += [codes.astype(jnp.uint8), jnp.stack([scale, zero_point], axis=1)]
    return results


def _result_types(
    *types: Any, tree: Any, window: Window, spec: Spec | None, as_float: bool
) -> list[Any]:
    """Those of `_plain`, which takes far longer to trace."""
    o: Operands = tree.unflatten(types)
    x: Any = _image(o.x)
    shape = (x.shape[0], *window.output_size(x.shape[1:3]), o.affine.shape[1])
    floats, codes = (x.update(shape=shape, dtype=np.dtype(t)) for t in ("float32", "uint8"))
    return [floats] * as_float + [codes, o.output_grids] * bool(spec)


def _choose_tuned(*types: Any, tree: Any, **params: Any) -> Any:
    from jaxquant.kernels.cpu.layer import choose_layer  # LLVM loads on first use.

    results = _result_types(*types, tree=tree, **params)
    kernel = results[0].size and choose_layer(tree.unflatten(types), **params)
    return kernel and (lambda *xs: kernel(tree.unflatten(xs), params["window"], results))


layer_p = primitive.define("quantized_layer", _plain, _choose_tuned)
layer_p.def_abstract_eval(_result_types)


def _batch(leaves: list[Array], axes: list[int | None], tree: Any, **params: Any) -> Any:
    """Folds the mapped axis into the examples, if nothing else is mapped."""
    count = len(jax.tree.leaves(tree.unflatten(leaves)[:3]))
    if any(axis is not None for axis in axes[count:]):
        return _batch_plain(leaves, axes, tree=tree, **params)
    mapped = primitive.batched_in_front(leaves[:count], axes)
    folded = [lax.collapse(leaf, 0, 2) for leaf in mapped]
    results = layer_p.bind(*folded, *leaves[count:], tree=tree, **params)
    return [y.reshape(*mapped[0].shape[:2], *y.shape[1:]) for y in results], [0] * len(results)


_batch_plain = primitive.batch_by(_plain)
batching.primitive_batchers[layer_p] = _batch


def _image(x: Array | Coded) -> Array:
    return x.codes if isinstance(x, Coded) else x


def _floats(x: Array | Coded) -> Array:
    return x.decode() if isinstance(x, Coded) else x
