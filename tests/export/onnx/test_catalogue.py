"""The less usual layers of Linen, NNX and Equinox, side by side, from calibration to export."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import jaxquant as jq
from tests.helpers import assert_close, normal, relative_error

KEY, X = jax.random.key(0), normal(0, 3, 6, 8)

LINEN = {
    "batched": nn.DenseGeneral((2, 4), batch_dims=(0,)),
    "einsum": nn.Einsum((6, 8, 4), "bsd,sdk->bsk"),
    "causal": nn.Conv(8, (3,), padding="CAUSAL", kernel_dilation=2),
    "transposed": nn.ConvTranspose(8, (3,), (2,), padding="CIRCULAR"),
    "local": nn.ConvLocal(4, (3,)),
    "weight norm": nn.Sequential([nn.WeightNorm(nn.Dense(8)), nn.GroupNorm(2), nn.Dense(4)]),
    "cell": nn.RNN(nn.MGUCell(8), reverse=True),
    "remat scan": nn.remat_scan(nn.Dense, lengths=(2, 1))(8),
}


def drawn(shapes):
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten(normal(i, *like.shape) / 3 for i, like in enumerate(leaves))


def catalogue():
    """Each layer's function, and its weights."""
    layers = {name: (m.apply, jax.eval_shape(m.init, KEY, X)) for name, m in LINEN.items()}
    graph, state = nnx.split(
        nnx.eval_shape(lambda: nnx.LoRALinear(8, 8, lora_rank=2, rngs=nnx.Rngs(0)))
    )
    layers["lora"] = lambda state, x: nnx.merge(graph, state)(x), state
    conv = eqx.filter_eval_shape(eqx.nn.Conv1d, 6, 4, 3, groups=2, key=KEY)
    layers["equinox"] = lambda conv, x: jax.vmap(conv)(x), conv

    def experts(w, x):
        return lax.ragged_dot(x[0], w, jnp.bincount(x[1, :, :3].argmax(1), length=3))

    layers["experts"] = experts, jax.ShapeDtypeStruct((3, 8, 4), jnp.float32)
    return {k: fn for k, (fn, _) in layers.items()}, drawn({k: w for k, (_, w) in layers.items()})


@pytest.mark.slow
def test_each_layer_is_the_same_in_training_stored_loaded_and_exported(export, tmp_path):
    functions, params = catalogue()
    apply = jq.quantized(
        lambda p, x: {name: fn(p[name], x) for name, fn in functions.items()}, "w8a8-static"
    )
    ranges = jq.calibrate(apply, params, [X])
    jq.save(tmp_path / "model.safetensors", jq.convert(apply, params, X))
    stored = jq.load(tmp_path / "model.safetensors", like=params)

    y, exact = apply(stored, X, ranges=ranges), jax.jit(apply.fn)(params, X)
    assert_close(apply(params, X, ranges=ranges), y)
    for name, exported in zip(y, export(apply, stored, X, ranges=ranges)(X), strict=True):
        error = relative_error(y[name], exact[name])
        assert 1e-4 < error < 0.03, name
        # A value on the border of two codes may go either way.
        assert relative_error(exported, y[name]) < error / 2, name
    rows = jq.report(apply, stored, X).rows
    left = [row.path for row in rows if row.path.endswith("kernel") and not row.weights]
    assert left == ["weight norm/params/layers_0/layer_instance/kernel"]
