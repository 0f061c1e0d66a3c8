import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.kernels.cuda.grouped import MULTIPROCESSORS, Blocking, multiply, takes
from tests.helpers import normal, relative_error
from tests.kernels.products import quantize

W4, MXFP8 = Spec("int4", group_size=32, search=True), Spec("mxfp8")
SPECS = [
    W4,
    Spec("int4", group_size=128, symmetric=False),
    Spec("int2", group_size=512),
    Spec("nf4", group_size=64),
    Spec("mxfp4"),
    Spec("nvfp4"),
    MXFP8,
    Spec("int8", group_size=16, symmetric=False),
    Spec("int8"),
    Spec("fp8_e5m2"),
]


def abstract(spec, depth, columns, count=1):
    w = jax.ShapeDtypeStruct((count, depth, columns), jnp.float32)
    return jax.eval_shape(partial(Matrices.quantize, spec=spec), w)


def operand_types(weights, rows):
    x = jax.ShapeDtypeStruct((1, rows, weights.depth), jnp.bfloat16)
    return x, weights, jax.ShapeDtypeStruct((1,), jnp.int32)


def uneven(*shape):
    """Weights whose groups have very different scales, so that a wrong one shows."""
    return normal(1, *shape) * jnp.exp(normal(2, *shape))


def product(x, weights, index):
    """Exact sums over weights in bfloat16. The kernel applies `unit` to the sums."""
    values = dataclasses.replace(weights, unit=None).dequantize().astype(jnp.bfloat16)
    unit = 1 if weights.unit is None else np.asarray(weights.unit, "f8")[..., 0]
    return np.asarray(x, "f8") @ (np.asarray(values, "f8") * unit)[index]


@pytest.fixture
def run(interpret):
    return jax.jit(partial(multiply, interpret=interpret), static_argnums=3)


@pytest.mark.slow_except("int8")
@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_each_format_matches_its_dequantized_weights(run, spec):
    x, weights = normal(0, 1, 20, 600, dtype=jnp.bfloat16), quantize(uneven(2, 600, 128), spec)
    index = np.array([1])
    assert relative_error(run(x, weights, index, jnp.float32), product(x, weights, index)) < 2e-6


@pytest.mark.slow
def test_a_checkpoints_float16_scales_and_float_zero_points(run):
    weights = quantize(uneven(1, 128, 128), Spec("int4", group_size=32, symmetric=False))
    weights = dataclasses.replace(
        weights,
        scale=weights.scale.astype(jnp.float16) * 1.01,
        zero_point=weights.zero_point + normal(3, *weights.zero_point.shape),
    )
    x, index = normal(0, 1, 8, 128, dtype=jnp.bfloat16), np.array([0])
    assert relative_error(run(x, weights, index, jnp.float32), product(x, weights, index)) < 2e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "blocking"),
    [
        (1, 64, 128, Blocking(8, 64, 1)),
        # Partial blocks on every side, and more steps than buffers.
        (75, 523, 150, Blocking(40, 64, 1)),
        # A result that leaves in several pieces.
        (200, 128, 128, Blocking(200, 64, 1)),
        # The last split lies wholly beyond the depth.
        (16, 1000, 128, Blocking(16, 256, 3)),
    ],
    ids=str,
)
def test_each_blocking_of_a_batch(run, monkeypatch, rows, depth, columns, blocking):
    monkeypatch.setattr(Blocking, "choose", lambda *_: blocking)
    x, index = normal(0, 2, rows, depth, dtype=jnp.bfloat16), np.array([2, 0])
    weights = quantize(uneven(3, depth, columns), W4)
    y = run(x, weights, index, jnp.bfloat16)
    assert y.dtype == jnp.bfloat16
    np.testing.assert_allclose(y.astype("f4"), product(x, weights, index), rtol=2**-8, atol=1e-3)


@pytest.mark.slow
def test_a_nan_stays_in_its_row_or_column(run):
    # With rows of both signs, an infinite scale would give NaN too.
    x = jnp.ones((1, 9, 100), jnp.bfloat16).at[0, 3, 99].set(jnp.nan)
    weights = quantize(uneven(1, 100, 130).at[0, 40, 129].set(jnp.nan), Spec("mxfp4"))
    expected = (np.arange(9)[:, None] == 3) | (np.arange(130) == 129)
    np.testing.assert_array_equal(
        np.isnan(run(x, weights, np.array([0]), jnp.float32)[0]), expected
    )


def test_no_rows_need_no_kernel():
    weights = quantize(uneven(1, 64, 128), W4)
    assert multiply(jnp.ones((1, 0, 64)), weights, np.array([0]), "f4").shape == (1, 0, 128)


@pytest.mark.parametrize(
    ("spec", "depth", "columns"),
    [
        (Spec("int3", group_size=32), 256, 256),
        (Spec("int16"), 256, 256),
        (Spec("int4", group_size=96), 256, 256),
        (Spec("int4", group_size=8), 256, 256),
        (Spec("int8", per_tensor=True), 256, 256),
        (W4, 63, 256),
        (W4, 256, 127),
    ],
    ids=str,
)
def test_other_weights_are_refused(spec, depth, columns):
    weights = abstract(spec, depth, columns)
    assert not takes(weights)
    with pytest.raises(ValueError, match=f"does not take {depth} x {columns} weights"):
        jax.eval_shape(partial(multiply, dtype="f4"), *operand_types(weights, 8))


@pytest.mark.parametrize("rows", [1, 64, 128, 256, 512, 4096])
def test_a_large_product_has_work_for_most_multiprocessors(rows):
    blocking = Blocking.choose(1, rows, abstract(W4, 4096, 4096))
    assert rows * 32 * blocking.splits / min(rows, blocking.rows) > 0.9 * MULTIPROCESSORS


@pytest.mark.parametrize("spec", [W4, Spec("nvfp4")], ids=str)
def test_it_lowers_with_no_cuda_plugin(spec):
    types = operand_types(abstract(spec, 576, 1536), 100)
    traced = jax.jit(partial(multiply, dtype=jnp.bfloat16)).trace(*types)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def scratch_bytes(assemble):
    return lambda weights, rows, dtype: assemble(
        partial(multiply, dtype=dtype), *operand_types(weights, rows)
    )


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_on_an_h100_nothing_is_copied_or_spilled(scratch_bytes, spec):
    # A copy of one matrix's scales alone would take 16 kB or more.
    assert scratch_bytes(abstract(spec, 4096, 4096, count=3), 256, jnp.bfloat16) < 4096


@pytest.mark.parametrize(
    ("spec", "rows", "depth", "columns"),
    [
        (W4, 1, 4096, 4096),
        (W4, 100, 11008, 4096),
        (W4, 4096, 4096, 11008),
        (Spec("nvfp4"), 256, 576, 49152),
        (Spec("int8", group_size=16, symmetric=False), 1024, 4096, 4096),
        (MXFP8, 40, 1331, 4150),
    ],
    ids=str,
)
def test_other_shapes_take_less_scratch_than_8_bit_weights(
    scratch_bytes, spec, rows, depth, columns
):
    assert scratch_bytes(abstract(spec, depth, columns), rows, jnp.float32) < depth * columns
