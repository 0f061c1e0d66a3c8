from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.packing import TILED
from jaxquant.arrays.rounding import Grid
from jaxquant.kernels import product
from jaxquant.kernels.cpu import isa
from jaxquant.kernels.cpu.winograd import MOST_CHANNELS
from jaxquant.kernels.operands import After, Before, Coded, Operands, Settings
from jaxquant.kernels.window import Window
from tests.helpers import normal, relative_error
from tests.kernels.products import FIRST, by_channel, quantize, tuned_and_plain

A8, W8 = Spec("int8", symmetric=False), Spec("int8")
SAME = ((1, 1), (1, 1))
UNIT = Grid(jnp.ones(1), jnp.zeros(1))


@pytest.fixture(
    autouse=True,
    params=[name for name, each in isa.available().items() if each.byte_dot.code_bytes == 2],
)
def word_products(request, monkeypatch):
    monkeypatch.setenv("JAXQUANT_KERNEL", request.param)


def check_exact(codes, zero_points, levels, padding):
    """With scales of one, each result is the float nearest to the integer sum."""
    stack = 128 + np.stack([0 * levels, levels]).reshape(2, -1, levels.shape[-1])
    weights = Matrices.pack(stack, jnp.ones((2, 1, stack.shape[2])), None, None, W8, TILED)
    x = Coded(codes[None].astype("u1"), Grid(jnp.ones((1, len(codes))), 1.0 * zero_points[None]))
    settings = Settings(Window("conv", (3, 3), padding=padding), activations=A8)
    operands = Operands(x, weights, FIRST + 1, Before(grid=UNIT))
    run = jax.jit(lambda operands: product(operands, settings).floats[0])
    assert "jaxquant_Winograd" in run.lower(operands).as_text()
    centred = (codes - zero_points[:, None, None, None]).astype("i4")
    padded = np.asarray(settings.window.pad(centred), "f8")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    expected = np.tensordot(windows, levels.transpose(2, 0, 1, 3), 3)
    np.testing.assert_array_equal(run(operands), expected.astype("f4"))


@pytest.mark.slow_except("portable-shape0-*")
@pytest.mark.parametrize(
    ("shape", "columns", "padding"),
    [
        ((3, 7, 8, 16), 19, SAME),
        # Several panels, of which some hold parts of two examples, and a partial chunk.
        ((2, 29, 31, 80), 48, ((0, 0), (0, 0))),
        ((1, 12, 9, 32), 5, ((2, -1), (-1, 3))),
        # So few patches that threads share out the columns.
        ((1, 7, 7, 256), 200, SAME),
    ],
)
def test_sums_are_exact(shape, columns, padding):
    rng = np.random.default_rng(0)
    codes, zero_points = rng.integers(256, size=shape), rng.integers(256, size=shape[0])
    check_exact(codes, zero_points, rng.integers(-128, 128, (3, 3, shape[3], columns)), padding)


@pytest.mark.slow
def test_the_largest_sums_and_terms_do_not_overflow():
    # Every line and column of these images has one of the 32 patterns of extremes.
    signs = (np.arange(32)[:, None] >> np.arange(6)) & 1
    images = np.concatenate([signs[:, :, None] ^ signs[:, None], np.ones((1, 6, 6), int)])
    codes = np.tile(255 * images[..., None], (2, 1, 1, MOST_CHANNELS))
    levels = np.tile([-128, 127], (3, 3, MOST_CHANNELS, 1))
    check_exact(codes, np.repeat([0, 255], len(images)), levels, SAME)


@pytest.mark.slow
def test_all_that_follows_it():
    weights, x = quantize(normal(1, 1, 9 * 32, 40) / 16, W8), normal(0, 1, 3, 8, 10, 32)
    settings = Settings(Window("conv", (3, 3), padding=SAME), None, A8, bounds=(0, 2), output=A8)
    grid = Grid(jnp.full(1, 2 / 255), jnp.zeros(1))
    after = After(*by_channel(*normal(3, 2, 40)), normal(2, 1, 3, 8, 10, 40), grid=grid)
    operands = Operands(x.at[0, 1, 2, 3, 4].set(jnp.nan), weights, FIRST, after=after)
    run = partial(product, settings=settings)
    (y, plain_y), codes, scales, _ = tuned_and_plain(run, operands, kernels=["Winograd"])
    assert np.isnan(y[0, 1]).all() and relative_error(y[:, ::2], plain_y[:, ::2]) < 1e-5
    assert (codes[0] != codes[1])[:, ::2].mean() < 0.002
    np.testing.assert_array_equal(*scales)
