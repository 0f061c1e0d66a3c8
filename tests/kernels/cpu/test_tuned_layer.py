from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant import Spec
from jaxquant.arrays.rounding import grid_for_range
from jaxquant.kernels import product
from jaxquant.kernels.operands import After, Before, Operands, Settings, as_floats
from jaxquant.kernels.window import Window
from tests.helpers import normal, relative_error
from tests.kernels.products import FIRST, by_channel, encode, quantize, tuned_and_plain

A8, W4, W8 = Spec("int8", symmetric=False), Spec("int4", group_size=32), Spec("int8")
GRID = grid_for_range(np.float32(-3), np.float32(2), A8)
SAME = ((1, 1), (1, 1))

# Name: the window, input channels and output channels.
LAYERS = {
    "1x1": (Window(), 24, 40),
    "3x3": (Window("conv", (3, 3), padding=SAME), 40, 64),
    "deep and wide": (Window("conv", (3, 3), (5, 6)), 70, 330),
    "first": (Window("conv", (7, 5), (2, 3), padding=((3, 2), (2, -1))), 3, 10),
    "dilated": (Window("conv", (3, 2), dilation=(2, 3), padding=SAME), 8, 33),
    "grouped": (Window("conv", (3, 3), padding=SAME, groups=5), 20, 60),
    "depthwise": (Window("conv", (3, 3), (2, 1), padding=SAME, groups=40), 40, 40),
    "multiplier": (Window("conv", (3, 3), dilation=(2, 1), groups=5), 5, 15),
    "max": (Window("max", (3, 3), (2, 2), padding=SAME), 20, None),
    "sum": (Window("sum", (2, 2), (2, 2), padding=SAME), 20, None),
}
CHANNELWISE = "depthwise", "multiplier", "max", "sum"


def coded(x):
    return encode(x, A8, GRID)


@pytest.mark.slow_except("portable-False-int8")
@pytest.mark.parametrize(("is_coded", "spec"), [(True, W8), (True, W4), (False, W8)], ids=str)
def test_matches_plain_jax(instruction_set, is_coded, spec):
    for name, (window, channels, columns) in LAYERS.items():
        depth = np.prod(window.size) * channels // window.groups
        weights = columns and quantize(normal(1, 2, depth, columns), spec)
        operands = Operands(normal(0, 1, 3, 9, 11, channels), weights, FIRST + 1)
        # Each example has a grid of its own, with a zero point.
        f = partial(product, settings=Settings(window, activations=A8 if is_coded else None))
        kernel = "Convolution" if name not in CHANNELWISE else "Channelwise"
        ((tuned, plain),) = tuned_and_plain(f, operands, kernels=[kernel])
        assert relative_error(tuned, plain) < (1e-5 if is_coded else 5e-5), name


@pytest.mark.slow_except("True-1x1")
@pytest.mark.parametrize("name", ["1x1", "depthwise"])
@pytest.mark.parametrize("residual_is_coded", [False, True])
def test_epilogue_and_a_nan_example(name, residual_is_coded):
    window, channels, columns = LAYERS[name]
    depth = np.prod(window.size) * channels // window.groups
    weights = quantize(normal(1, 1, depth, columns) / 4, W8)
    x = normal(0, 1, 3, 1, 11, channels).at[0, 1, 0, 4, 2].set(jnp.nan)

    def f(x, residual):
        grid = grid_for_range(jnp.float32(-1), jnp.float32(1), A8)
        added = coded(residual) if residual_is_coded else residual
        after = After(*by_channel(*normal(3, 2, columns)), added, grid=grid)
        settings = Settings(window, activations=A8, bounds=(-1, 1.5), output=A8)
        results = product(Operands(coded(x), weights, FIRST, Before(grid=GRID), after), settings)
        return jax.tree.map(lambda y: y[0], results)

    residual = normal(2, 1, 3, 1, 11, columns)
    (y, plain_y), (codes, plain_codes), *grids = tuned_and_plain(f, x, residual)
    grid, plain_grid = zip(*grids)
    assert np.isnan(y[1]).all() and relative_error(y[::2], plain_y[::2]) < 1e-5
    assert (codes[::2] != plain_codes[::2]).mean() < 0.002
    np.testing.assert_array_equal(grid, plain_grid)
    assert np.isnan(grid[0]).tolist() == [False, True, False]


@pytest.mark.parametrize(("window", "pixels"), [(Window(), (2, 2)), (None, ())])
def test_a_tiny_output_range_is_not_taken_for_an_empty_one(window, pixels):
    def f(x, weights):
        after = After(grid=grid_for_range(jnp.float32(-4e-30), jnp.float32(4e-30), A8))
        settings = Settings(window, dtype=None, output=A8)
        return as_floats(product(Operands(x, weights, FIRST, after=after), settings).coded)

    x, weights = 1e-30 * normal(0, 1, 4, *pixels, 8), quantize(normal(1, 1, 8, 5) / 4, W8)
    expected = 1e30 * x @ weights.dequantize()
    assert relative_error(1e30 * jax.jit(f)(x, weights), expected) < 0.03
