"""Small models of the usual kinds, for every writer."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from examples.llama import Config, Llama
from tests.helpers import normal


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(True)(nn.Conv(32, (3, 3), 2)(x)))
        y = nn.relu6(nn.Conv(32, (3, 3), feature_group_count=32)(x))
        x = nn.relu(x + nn.Conv(32, (1, 1))(y))
        return nn.Dense(100)(x.reshape(x.shape[0], -1))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.MultiHeadDotProductAttention(4)(x), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        layers = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return layers()(x, None)[0]


MODELS = {
    "cnn": (Network(), normal(0, 3, 12, 12, 3)),
    "pooled": (
        nn.Sequential(
            [nn.Conv(64, (3, 3)), lambda x: nn.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)]
        ),
        normal(0, 3, 6, 6, 64),
    ),
    "llama": (
        Llama(Config(1000, 128, 128, 1, 4, 4, 32, (0.1,) * 16)),
        jnp.arange(18).reshape(3, 6),
    ),
    "stack": (Stack(), normal(0, 3, 5, 128)),
    "lstm": (nn.RNN(nn.OptimizedLSTMCell(128)), normal(0, 3, 4, 128)),
    "gru": (nn.RNN(nn.GRUCell(128), reverse=True), normal(0, 3, 4, 128)),
}


def random_params(model, x):
    """No bias is zero, and some of a norm's gains are negative."""
    rng = np.random.default_rng(1)

    def draw(path, like):
        values = rng.normal(size=like.shape).astype(np.float32)
        return {"var": 1 + abs(values), "scale": values}.get(path[-1].key, values / 12)

    return jax.tree.map_with_path(draw, jax.eval_shape(model.init, jax.random.key(0), x))


def quantized(name, recipe):
    """A model's quantized function, stored weights, ranges and input, and its float output."""
    model, x = MODELS[name]
    apply, params = jq.quantized(model.apply, recipe), random_params(model, x)
    ranges = jq.calibrate(apply, params, [x]) if apply.recipe.static else None
    exact = jax.tree.leaves(jax.jit(model.apply)(params, x))[0]
    return apply, jq.convert(apply, params, x), ranges, x, exact
