import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxquant as jq
from jaxquant.arrays import Layout
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.matrices import Matrices
from tests.helpers import assert_close, normal

W, IDS = normal(0, 2, 96, 40) / 8, jnp.array([3, 0, 39])
ORDER = jnp.array([np.random.default_rng(i).permutation(96) for i in (0, 1)])
BASIS = Basis(jnp.exp(normal(1, 2, 96) / 2), ORDER, 32)
STORED = jq.QArray.of(
    Matrices.quantize(BASIS.to_stored(W), jq.Spec("int8")),
    Layout.from_axes(W.shape, 1, 0),
    W.dtype,
    BASIS,
)


def model(w, ids):
    x = w[0].T[ids]
    x, ys = jax.lax.scan(lambda x, layer: (jnp.tanh(x), x @ layer), x, w)
    return ys, x[:, 5:50] @ w[1, 5:50, 17:]


def test_the_rotation_is_sylvesters():
    expected = np.kron(np.eye(2), scipy.linalg.hadamard(32) / 32**0.5).astype("f4")
    for rotate in (Basis(block=32).inputs, lambda x: jax.vmap(Basis(block=32).inputs)(x[None])[0]):
        assert_close(rotate(jnp.eye(64)[None])[0], expected, 1e-6)


def test_it_dequantizes_to_the_weight():
    assert_close(jq.dequantize(STORED), W, 0.02)


@pytest.mark.slow_except("w8-*")
@pytest.mark.parametrize(
    ("recipe", "tolerance"), [("w8", 1e-4), ("w8a8", 0.02), ("w8a8-static", 0.02)]
)
def test_the_transform_applies_it(recipe, tolerance):
    apply = jq.quantized(model, recipe)
    ranges = jq.calibrate(apply, W, [IDS]) if apply.recipe.static else None
    assert_close(apply(STORED, IDS, ranges=ranges), model(jq.dequantize(STORED), IDS), tolerance)
    assert "dequantized" not in str(jq.report(apply, STORED, IDS))


@pytest.mark.parametrize("mean", [None, normal(3, 2, 96)], ids=["plain", "centred"])
def test_equinox_parts_a_basis_and_joins_it_again(mean):
    basis = Basis(BASIS.scale, ORDER, 32).centred(mean)
    joined = eqx.combine(*eqx.partition(basis, eqx.is_inexact_array))
    assert jax.tree.structure(joined) == jax.tree.structure(basis) and joined.mean is mean
