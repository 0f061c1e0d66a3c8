"""The primitive, through JAX's transformations, and its plain definition against NumPy."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant import Spec
from jaxquant.kernels import matmul, plain
from tests.helpers import assert_close, normal, relative_error, rounded_rows
from tests.kernels.products import FIRST, by_definition, dequantize, quantize

A8, W4 = Spec("int8", group_size=32), Spec("int4", group_size=32)


@pytest.mark.slow_except("int4 g32-*")
@pytest.mark.parametrize("room", [1, plain.MOST_SUMS])
@pytest.mark.parametrize(
    "spec",
    [
        W4,
        Spec("int8", symmetric=False),
        Spec("int3", group_size=24),
        Spec("int16", per_tensor=True),
    ],
    ids=str,
)
def test_plain_kernel_multiplies_the_rounded_values(monkeypatch, spec, room):
    monkeypatch.setattr(plain, "MOST_SUMS", room)
    x, w = normal(0, 2, 3, 100), quantize(normal(1, 2, 100, 21), spec)
    y = by_definition(x, w, A8)
    assert relative_error(y, rounded_rows(x) @ np.asarray(dequantize(w))) < 1e-6


@pytest.mark.slow_except("13")
@pytest.mark.parametrize("depth", [3, 6, 13, 50])
def test_plain_kernel_at_odd_depths(depth):
    x, w = normal(0, 1, 6, depth), quantize(normal(1, 1, depth, 8), Spec("int8"))
    y = by_definition(x, w, Spec("int8"))
    assert relative_error(y, rounded_rows(x, depth) @ np.asarray(dequantize(w))) < 1e-6


@pytest.mark.parametrize("kernel", ["", "plain"])
@pytest.mark.parametrize("activations", [Spec("int8"), None])
def test_long_sums_do_not_overflow(monkeypatch, kernel, activations):
    monkeypatch.setenv("JAXQUANT_KERNEL", kernel)
    w = quantize(jnp.ones((1, 140_000, 2)), Spec("int8"))
    y = jax.jit(lambda x: matmul(x, w, FIRST, activations))(jnp.ones((1, 1, 140_000)))
    assert relative_error(y, np.full((1, 1, 2), 140_000)) < 1e-4


@pytest.mark.parametrize("axes", [(1, None, None), (None, 0, None), (None, None, 0), (1, 0, 0)])
def test_vmap_over_any_operand(axes):
    stacks = jax.vmap(lambda w: quantize(w, W4))(normal(1, 3, 2, 40, 20))
    operands = normal(0, 1, 3, 5, 40), stacks, jnp.array([[1], [0], [1]])

    def take(i, operand, axis):
        return jax.tree.map(lambda a: a.take(i, axis), operand)

    def f(*operands):
        return matmul(*operands, A8)

    own_axes = (1, 0, 0)
    mapped = [take(0, o, own) if a is None else o for o, a, own in zip(operands, axes, own_axes)]
    each = [f(*(o if a is None else take(i, o, a) for o, a in zip(mapped, axes))) for i in range(3)]
    assert_close(jax.vmap(f, axes)(*mapped), jnp.stack(each))


def test_derivatives_pass_straight_to_the_activations():
    x, g, w = normal(0, 1, 5, 40), normal(2, 1, 5, 20), quantize(normal(1, 1, 40, 20), W4)
    _, pull_back = jax.vjp(lambda x: matmul(x, w, FIRST, A8), x)
    assert_close(pull_back(g)[0], g @ dequantize(w).mT)
    assert_close(jax.jvp(lambda x: matmul(x, w, FIRST, A8), (x,), (x,))[1], x @ dequantize(w), 1e-4)


def test_many_threads_and_devices_get_the_same_answer():
    x, w = normal(0, 1, 9, 512), quantize(normal(1, 1, 512, 512), W4)
    f = jax.jit(lambda x, w: matmul(matmul(x, w, FIRST, A8), w, FIRST, A8))
    inputs = [jax.device_put((x, w), device) for device in jax.devices()]
    expected = np.asarray(f(x, w))
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda i: np.asarray(f(*inputs[i % len(inputs)])), range(400))
        assert all((result == expected).all() for result in results)


@pytest.mark.parametrize("activations", [A8, Spec("int8"), Spec("int8", symmetric=False)], ids=str)
def test_plain_kernel_keeps_a_nan_in_its_row(activations):
    x, w = (
        normal(0, 1, 64, 256).at[0, 3, 70].set(jnp.nan),
        quantize(normal(1, 1, 256, 4), W4),
    )
    y = by_definition(x, w, activations)[0]
    assert np.isnan(y).sum(1).tolist() == [4 * (row == 3) for row in range(64)]
