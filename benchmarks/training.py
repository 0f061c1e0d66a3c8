"""The cost of a quantized training step, and of `fake_quant`, beside float JAX and Qwix."""

import argparse
import dataclasses
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import qwix
from jax import Array

import jaxquant as jq
from benchmarks.timing import print_ratios, race
from jaxquant.recipe import PRESETS

KEY = jax.random.key(0)


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(3):
            x = nn.relu(nn.Dense(1024)(x))
        return nn.Dense(1024)(x)


class TransformerBlock(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x += nn.MultiHeadDotProductAttention(12)(nn.LayerNorm()(x))
        return x + nn.Dense(768)(nn.gelu(nn.Dense(3072)(nn.LayerNorm()(x))))


class Cnn(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for features, stride in ((32, 1), (64, 2), (64, 1), (128, 2)):
            x = nn.relu(nn.Conv(features, (3, 3), stride)(x))
        return nn.Dense(10)(x.mean((1, 2)))


MODELS = {
    "MLP": (Mlp(), (512, 1024)),
    "transformer block": (TransformerBlock(), (8, 128, 768)),
    "CNN": (Cnn(), (64, 32, 32, 3)),
}


def training_step(model: nn.Module, x: Array, **options: Any) -> Any:
    optimizer, params = optax.sgd(1e-3), model.init(KEY, x)

    @partial(jax.jit, donate_argnums=0)
    def step(params: Any, x: Array, options: Any) -> Any:
        gradients = jax.grad(lambda p: (model.apply(p, x, **options) ** 2).mean())(params)
        return optax.apply_updates(params, optimizer.update(gradients, optimizer.init(params))[0])

    def work() -> Any:
        nonlocal params
        params = step(params, x, options)
        return params

    return work


def time_training(name: str, rounds: int) -> None:
    model, shape = MODELS[name]
    x = jax.random.normal(KEY, shape)
    backward = dataclasses.replace(PRESETS["w8a8"], gradients=jq.Spec("int8"))

    def peer(**options: Any) -> nn.Module:
        rule = qwix.QtRule(weight_qtype="int8", act_qtype="int8", **options)
        return qwix.quantize_model(model, qwix.QtProvider([rule]))

    rivals = {
        "float32": training_step(model, x),
        "w8a8": training_step(jq.linen.quantized(model, "w8a8"), x),
        "w8a8, int8 backward": training_step(
            jq.linen.quantized(model, backward), x, rounding_key=KEY
        ),
    }
    if name != "CNN" or jax.default_backend() == "cpu":  # cuDNN refuses Qwix's convolutions.
        rivals["Qwix w8a8"] = training_step(peer(), x)
    if name != "CNN":  # Qwix's int8 backward pass takes many seconds on convolutions.
        rivals["Qwix w8a8, int8 backward"] = training_step(peer(bwd_qtype="int8"), x)
    print_ratios(f"{name}, input {shape}", race(rivals, rounds))


def time_fake_quant(rounds: int) -> None:
    x, g = jax.random.normal(KEY, (2, 4096, 1024))
    rivals = {"x + g": partial(jax.jit(jnp.add), x, g)}
    for name, shape, axis in (("tensor", (), 0), ("row", (4096,), 0), ("column", (1024,), 1)):
        f, upper = partial(jq.fake_quant, channel_axis=axis), jnp.full(shape, 2.0)
        backward = jax.jit(lambda g, *inputs, f=f: jax.vjp(f, *inputs)[1](g))
        rivals[f"forward, per {name}"] = partial(jax.jit(f), x, -upper, upper)
        rivals[f"backward, per {name}"] = partial(backward, g, x, -upper, upper)
    print_ratios(f"fake_quant, input {x.shape}", race(rivals, 5 * rounds))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--models", nargs="*", default=list(MODELS), choices=list(MODELS))
    args = parser.parse_args(arguments)
    print(f"jax {jax.__version__}")
    for name in args.models:
        time_training(name, args.rounds)
    time_fake_quant(args.rounds)


if __name__ == "__main__":
    main()
