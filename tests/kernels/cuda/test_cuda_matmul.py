import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant import Spec
from jaxquant.arrays.rounding import fake_quantize_rows
from jaxquant.kernels import matmul
from jaxquant.kernels.cuda.few_rows import FewRows
from jaxquant.kernels.cuda.reader import TileReader
from jaxquant.kernels.cuda.unpack import Unpack
from tests.helpers import normal, relative_error
from tests.kernels.products import quantize

A8, W4, W8 = Spec("int8", group_size=32), Spec("int4", group_size=32, search=True), Spec("int8")
FP8 = Spec("fp8_e4m3")
FORMATS = [
    (W4, None),
    (W4, A8),
    (W8, A8),
    (W8, Spec("int8", symmetric=False, group_size=64)),
    (FP8, None),
    (Spec("fp8_e5m2", per_tensor=True), None),
    (Spec("mxfp8"), None),
    (Spec("int8", group_size=64, symmetric=False), None),
    (Spec("int3", group_size=96, symmetric=False), None),
    (Spec("int2"), None),
    (Spec("int6", group_size=32), None),
]
needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def product(x, weights, index, activations):
    rounded = jax.jit(fake_quantize_rows, static_argnums=1)(x, activations) if activations else x
    return np.asarray(rounded, "f8") @ np.asarray(weights.dequantize(), "f8")[index]


@needs_gpu
@pytest.mark.parametrize(("spec", "activations"), FORMATS, ids=str)
def test_few_and_many_rows_match_numpy(spec, activations):
    f = jax.jit(lambda *xs: matmul(*xs, activations, True))
    for rows, depth, columns in [(1, 5, 7), (13, 1331, 4150), (100, 200, 40)]:
        x, weights = normal(0, 3, rows, depth), quantize(normal(1, 2, depth, columns), spec)
        index = np.array([1, 0, 1])
        assert ("FewRows" if rows < 100 else "Unpack") in f.lower(x, weights, index).as_text()
        expected = product(x, weights, index, activations)
        assert relative_error(f(x, weights, index), expected) < 1e-6


@needs_gpu
@pytest.mark.parametrize("rows", [3, 41, 100])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 3e-3), (jnp.float32, 1e-5)])
def test_each_dtype_keeps_its_precision_and_a_nan_stays_in_its_row(rows, dtype, tolerance):
    x, weights = normal(0, 1, rows, 300, dtype=dtype), quantize(normal(1, 1, 300, 4100), W4)
    y = matmul(x.at[0, 0, 9].set(jnp.nan), weights, np.array([0]), None, dtype=dtype)
    assert y.dtype == dtype and jnp.isnan(y[0, 0]).all()
    assert relative_error(y[:, 1:], product(x, weights, [0], None)[:, 1:]) < tolerance


@pytest.mark.parametrize("spec", [W4, FP8, Spec("int3", symmetric=False)], ids=str)
def test_the_kernels_compile_without_a_gpu(spec):
    reader = TileReader(spec, "float16")
    assert b"mma.sync" in FewRows(reader, 2, "float32", 1, 1, 2, 8).ptx()
    assert b"st.global.v4" in Unpack(reader, "bfloat16").ptx()
