"""Faults that take several primitives, threads or a graph rewrite to show, and what guards cost."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax

import jaxquant as jq
from tests.export.onnx.conftest import operators
from tests.helpers import normal

NAN, INF = np.nan, np.inf
IMAGE = -np.ones((1, 1, 2, 2), np.float32)


def floats(*values):
    return np.array(values, np.float32)


def integers(*values, dtype=np.int32):
    return np.array(values, dtype)


def pad_then_pool(x, start, combine):
    padded = jnp.pad(x, [(0, 0), (0, 0), (0, 0), (3, 1)])
    return lax.reduce_window(padded, start, combine, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")


def widen_then_loop(x):
    return lax.map(lambda row: row + 1, x.astype(np.int32).astype(x.dtype))


def invert_in_loop(x):
    return lax.scan(lambda last, row: (jax.nn.relu(row), 1 / last), jax.nn.relu(x[0]), x)[1]


PROGRAMS = {
    "normal tail": (jax.scipy.stats.norm.logcdf, floats(-6, -8), [-20.736769, -35.013437]),
    "sigmoid tail": (lambda x: jnp.log(jax.nn.sigmoid(x)), floats(-17, -80, -99), [-17, -80, -INF]),
    "silu tail": (lambda x: jax.nn.silu(x) @ jnp.ones((2, 1)), floats(-20, -99), [-4.122307e-8]),
    "gelu tail": (partial(jax.nn.gelu, approximate=False), floats(-8), [-4.976768e-15]),
    "softmax of NaN": (jax.nn.softmax, floats(1, NAN, 3), [NAN] * 3),
    "guarded division": (lambda n: jnp.where(n == 0, 0, 6 // n), integers(0, 2), [0, 3]),
    "reciprocal of an integer": (lambda n: lax.div(1, n) * n[::-1], integers(2, 8), [0, 0]),
    "long sum": (lambda x: [x.sum(0), x.cumsum(0)[-1]], np.full((10**6, 2), 0.1, "f"), [1e5] * 4),
    "scaled product": (lambda x: x * 1e-10 @ np.ones((2, 1), "f"), floats([3e38, 3e38]), [6e28]),
    "sum that wraps": (jnp.sum, integers(2**31 - 1, 1), -(2**31)),
    "least, with NaN last": (lambda x: lax.top_k(-x, 2)[1], floats(NAN, 2, 1), [2, 1]),
    "rounding error": (lambda x: x - x.astype(jnp.bfloat16), floats(257, 259), [1, -1]),
    "half overflows": (lambda x: x.astype(np.float16).astype(x.dtype), floats(7e4), [INF]),
    "zeros win a pool": (partial(pad_then_pool, start=-INF, combine=lax.max), IMAGE, [0, 0, 0]),
    "padding fills a pool": (
        partial(pad_then_pool, start=0.0, combine=lax.add),
        IMAGE,
        [0, -2, -2],
    ),
    "casts that cancel": (widen_then_loop, integers(1, 255, dtype=np.uint8), [2, 0]),
    "sign of a relu": (lambda x: 1 / jax.nn.relu(x)[::-1] > 0, floats(-0.0, 1), [True, True]),
    "sign of a choice": (lambda x: 1 / jnp.where(x < 1, x, 2 * x), floats(-0.0, 0), [-INF, INF]),
    "sign in a loop": (invert_in_loop, floats(-0.0, -0.0), [INF, INF]),
    "copied sign": (lambda x: 1 / jnp.copysign(0.0, x), floats(-2, 2), [-INF, INF]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_right_values(export, name):
    fn, x, expected = PROGRAMS[name]
    for y in (export(lambda _, x: fn(x), None, x)(x), jax.jit(fn)(x)):
        np.testing.assert_allclose(np.ravel(y), np.ravel(expected), rtol=1e-5)


@pytest.mark.slow_except("add")
@pytest.mark.parametrize("update", ["add", "max", "min", "multiply", "set"])
def test_threads_lose_no_update_of_a_repeated_row(tmp_path, update):
    rng = np.random.default_rng(0)
    rows, new = rng.integers(0, 4, 50_000, np.int32), rng.integers(1, 2**30, (50_000, 16), np.int32)

    def fn(_, rows, new):
        return getattr(jnp.full((4, 16), 2**29 + 1).at[rows], update)(new | 1)

    jq.export_onnx(tmp_path / "model.onnx", fn, None, rows, new)
    options, expected = onnxruntime.SessionOptions(), fn(None, rows, new)
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    for _ in range(20):
        (y,) = session.run(None, {"input_0": rows, "input_1": new})
        np.testing.assert_array_equal(y, expected)


def test_guards_hold_at_any_batch_size(export):
    def model(_, x):
        counts = x.astype(np.int32)
        pooled = nn.max_pool(x[..., None], (2,))
        return [pooled, x.max(0), jnp.sort(x, 0), counts.sum(0), counts.prod(0), x.argmax(0)]

    x = floats([1, NAN, 3], [-INF, -INF, 2], [4, 5, 3e9])
    exported = export(model, None, x[:2], dynamic_batch=True)
    for part in (x[:1], x[2:], x):
        for y, expected in zip(exported(part), jax.jit(model)(None, part), strict=True):
            np.testing.assert_array_equal(y, expected, strict=True)


def test_a_strict_caller_can_export(export):
    def model(_, x, rows):
        return lax.round(x).at[rows].max(x).take(rows, axis=0).astype(jnp.float8_e5m2)

    x, rows = normal(0, 3, 4), integers(1, 1, 7)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        (y,) = export(model, None, x, rows)(x, rows)
        np.testing.assert_array_equal(y, model(None, x, rows).astype(np.float32))


def test_complex_inputs_are_refused_by_name(export):
    with pytest.raises(NotImplementedError, match=r"'abs' .* with complex numbers"):
        export(lambda _, x: abs(x), None, np.ones(2, np.complex64))


def exported_layers(export, activation, recipe, dtype=np.float32):
    def layer():
        return [nn.Conv(16, (3, 3), dtype=dtype), nn.BatchNorm(True, dtype=dtype), activation]

    model, x = nn.Sequential([*layer(), nn.Conv(16, (3, 3), dtype=dtype)]), normal(0, 1, 6, 6, 16)
    apply, params = jq.quantized(model.apply, recipe), model.init(jax.random.key(0), x)
    ranges = jq.calibrate(apply, params, [x]) if apply.recipe.static else None
    return export(apply, jq.convert(apply, params, x), x, ranges=ranges)


@pytest.mark.slow_except("relu-float32")
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("activation", [nn.relu, nn.relu6])
def test_a_relu_between_layers_stays_inside_the_convolution(export, activation, dtype):
    kernels = exported_layers(export, activation, "w8", dtype).kernels
    assert not {"Abs", "Add", "Clip", "Mul", "Relu"} & set(kernels)


@pytest.mark.slow_except("*-Sigmoid-w8")
@pytest.mark.parametrize("recipe", ["w8", "w8a8-static"])
@pytest.mark.parametrize(
    ("activation", "quick"), [(nn.silu, "Sigmoid"), (partial(nn.gelu, approximate=False), "Erf")]
)
def test_an_activation_that_only_a_quantized_layer_reads_is_quick(
    export, activation, quick, recipe
):
    written = set(operators(onnx.load(exported_layers(export, activation, recipe).path).graph))
    assert quick in written and "Exp" not in written
