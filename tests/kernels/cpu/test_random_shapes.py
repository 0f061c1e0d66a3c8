"""Each tuned kernel against its definition. `--hypothesis-profile=thorough` tries many more."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant.arrays.basis import ROUND_IN_BASIS, Basis
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import grid_for_range
from jaxquant.kernels import backward, matmul, product
from jaxquant.kernels.operands import After, Before, Operands, Settings, result_shape
from jaxquant.kernels.window import Window
from jaxquant.native.kernel import SMALLEST_PASS
from jaxquant.ops.numerics import largest_magnitude
from tests.helpers import normal, relative_error
from tests.kernels import products
from tests.kernels.products import FIRST, by_channel, quantize
from tests.strategies import FLOATS, specs

INTEGERS = ("int4", "int8", "int2", "int3", "int5", "int6", "int7")
WEIGHTS = specs((*INTEGERS, "nf4", "mxfp4", "nvfp4"), (32, None, 64, 16, 48))
A8 = jq.Spec("int8", symmetric=False)

tuned_and_plain = partial(products.tuned_and_plain, may_decline=True)
# Each example compiles a kernel.
few = settings(max_examples=settings().max_examples // 2)


def tolerance(is_coded, spec):
    """For sums of about one. Kernels keep 16 bits of float inputs and of NF4's levels."""
    return 3e-4 if spec and (not is_coded or spec.format == "nf4") else 1e-5


def sizes(data, *largest):
    return [data.draw(st.integers(1, n)) for n in largest]


def large_shape(data, *least):
    """A shape that is worth a pass of its own, with any one axis the long one."""
    shape = [data.draw(st.integers(n, n + 40)) for n in least]
    axis = data.draw(st.integers(0, len(shape) - 1))
    shape[axis] += SMALLEST_PASS * shape[axis] // int(np.prod(shape))
    return shape


@pytest.mark.slow
@few
@given(st.data(), WEIGHTS, FLOATS, st.booleans())
def test_matmul(data, spec, dtype, is_static):
    groups = (None,) if is_static else (32, None, 64, 16)
    activations = data.draw(st.none() | specs(("int8", "int4"), groups))
    count, rows, depth, columns = sizes(data, 3, 40, 400, 70)
    x, w = normal(0, 2, rows, depth, dtype=dtype), quantize(normal(1, count, depth, columns), spec)
    grid = None
    if is_static and activations:
        grid = grid_for_range(jnp.float32(-1.3), jnp.float32(2.1), activations)
    f = partial(matmul, matrix=np.array([count - 1, 0]), activations=activations, grid=grid)
    for tuned, plain in tuned_and_plain(f, x, w):
        assert abs(tuned - plain).max() < tolerance(activations, spec) * depth**0.5


@pytest.mark.slow
@few
@given(st.data(), st.sampled_from(["conv", "max", "conv", "sum"]), st.booleans(), st.booleans())
def test_layer(data, operation, is_coded, has_residual):
    size, strides, dilation = (sizes(data, n, n) for n in (3, 3, 2))
    padding = [(data.draw(st.integers(0, n - 1)), data.draw(st.integers(0, n - 1))) for n in size]
    groups = data.draw(st.sampled_from([1, 3, 20])) if operation == "conv" else 1
    count, height, width, inputs, outputs = sizes(data, 3, 6, 6, 20, 20)
    window, weights = Window.over(operation, size, strides, dilation, padding, groups), None
    if operation == "conv":
        w = normal(1, 2, size[0] * size[1] * inputs, groups * outputs)
        weights = quantize(w / len(w[0]) ** 0.5, data.draw(WEIGHTS))

    def f(x, weights):
        grid = grid_for_range(jnp.float32(-1.3), jnp.float32(2.1), A8)
        operands = Operands(x, weights, FIRST + 1, Before(grid=grid if is_coded else None))
        settings = Settings(window, activations=A8 if is_coded else None, bounds=(-2, 3))
        shape = result_shape(operands, settings)
        residual = normal(2, *shape) if has_residual else None
        after = After(*by_channel(*normal(3, 2, shape[-1])), residual)
        return product(operands._replace(after=after), settings)

    x = normal(0, 1, count, height + 4, width + 4, groups * inputs)
    for tuned, plain in tuned_and_plain(f, x, weights):
        assert abs(tuned - plain).max() < 3 * tolerance(is_coded, weights and weights.spec)


@pytest.mark.slow
@few
@given(st.data(), specs(INTEGERS, (32, None, 64, 96)), FLOATS, st.booleans())
def test_quantize_and_dequantize(data, spec, dtype, is_stochastic):
    def f(w):
        matrices = Matrices.quantize(w, spec, jnp.uint32(7) if is_stochastic else None)
        return matrices, matrices.dequantize()

    for tuned, plain in tuned_and_plain(f, normal(0, *large_shape(data, 1, 1, 16), dtype=dtype)):
        assert_array_equal(tuned, plain, strict=True)


@pytest.mark.slow
@few
@given(st.data(), FLOATS, st.integers(2, 16), st.booleans(), st.sampled_from([0, None, 1, 2]))
def test_fake_quant(data, dtype, bits, narrow, axis):
    def f(g, *operands):
        rounding = partial(jq.fake_quant, bits=bits, narrow_range=narrow, channel_axis=axis or 0)
        y, pull_back = jax.vjp(rounding, *operands)
        return y, pull_back(g)

    shape = large_shape(data, 1, 1, 1)
    lower, upper = abs(normal(1, 2, *([] if axis is None else [shape[axis]]))) + 0.1
    # Whole numbers have one sum in any order.
    x, g = normal(0, *shape, dtype=dtype), jnp.round(normal(2, *shape) * 8).astype(dtype)
    for tuned, plain in tuned_and_plain(f, g, x, -lower, upper):
        assert_array_equal(tuned, plain, strict=True)


@few
@given(st.data(), st.sampled_from([32, 2, 4, 8, 16, 64]))
def test_rotation(data, block):
    count, rows, blocks = sizes(data, 3, 9, 5)
    x = normal(0, count, rows, blocks * block)
    for tuned, plain in tuned_and_plain(Basis(block=block).inputs, x):
        assert relative_error(tuned, plain) < 1e-6


@pytest.mark.slow_except("256-None")
@pytest.mark.parametrize(("block", "group"), [(256, None), (4, None), (64, 32), (2, 24)])
@few
@given(st.integers(0, 99))
def test_rounding_in_a_basis(block, group, seed):
    depth, spec = block * 3 + 256 * (block < 8), jq.Spec("int8", group_size=group)
    x = normal(seed, 2, SMALLEST_PASS // depth + 1, depth).at[0, 0].set(0).at[1, 1, 5].set(jnp.nan)
    basis = Basis(jnp.exp(normal(1, 2, depth) / 2).astype(jnp.bfloat16), block=block)
    for tuned, plain in tuned_and_plain(partial(ROUND_IN_BASIS, spec=spec), x, basis):
        assert_array_equal(jnp.isnan(tuned), jnp.isnan(plain))
        # The rotations sum in different orders, so a rare value falls on the other side of a tie.
        is_same = abs(jnp.nan_to_num(tuned - plain)).max(2) < 1e-5
        assert is_same.mean() > 0.95 and abs(jnp.nan_to_num(tuned - plain)).max() < 0.1


@pytest.mark.parametrize("length", [2**14 + 1, 3 * 2**16 + 7])
def test_largest_magnitude(length):
    x = normal(0, 4, length).at[1, -1].set(-9).at[2, length // 2].set(jnp.nan).at[3].set(0)
    find = partial(largest_magnitude, axes=(1,))
    for tuned, plain in products.tuned_and_plain(find, x, kernels=["LargestMagnitude"]):
        assert_array_equal(tuned, plain, strict=True)


@few
@given(st.data())
def test_transpose(data):
    x = normal(0, *large_shape(data, 1, 8, 8))
    for tuned, plain in tuned_and_plain(backward.TRANSPOSE, x):
        assert_array_equal(tuned, plain, strict=True)


@pytest.mark.slow_except("int4-True")
@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("name", ["int4", "int3", "int8"])
def test_search(name, rotate):
    spec, w = jq.Spec(name, group_size=32, search=True, rotate=rotate), normal(0, 2, 200, 90)
    # Whole numbers make ties, between levels and between the two extremes.
    w = jnp.concatenate([w * jnp.exp(9 * w[:, :1]), jnp.round(2 * w), 0 * w[..., :3]], axis=2)
    f = partial(Matrices.quantize, spec=spec)
    for tuned, plain in products.tuned_and_plain(f, w, kernels=["Quantize"]):
        assert_array_equal(tuned, plain, strict=True)
