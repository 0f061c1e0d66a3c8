"""Trains a small CNN on scikit-learn's digits: in float, then with 2- to 4-bit products.

With the `litert` extra, each trained model also runs in the interpreter that phones use.
"""

import argparse
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jaxquant as jq


class Cnn(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Conv(16, (3, 3))(x))
        x = nn.relu(nn.Conv(32, (3, 3), strides=2)(x))
        x = nn.relu(nn.Conv(32, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(x.shape[0], -1))


def train(model: nn.Module, variables: Any, data: Any, steps: int, title: str) -> Any:
    """An ordinary Optax loop. The ranges are variables like any other, and so they are learned."""
    schedule = optax.cosine_decay_schedule(3e-3, steps)
    optimizer = jq.with_range_optimizer(optax.adamw(schedule), ranges=optax.adam(schedule))

    @jax.jit
    def step(variables: Any, state: Any, images: Array, labels: Array) -> tuple[Any, Any]:
        def loss(variables: Any) -> Array:
            logits = model.apply(variables, images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        updates, state = optimizer.update(jax.grad(loss)(variables), state, variables)
        return optax.apply_updates(variables, updates), state

    state, rng = optimizer.init(variables), np.random.default_rng(0)
    for _ in trange(steps, desc=title, leave=False):
        batch = rng.choice(len(data[0]), 64)
        variables, state = step(variables, state, *(part[batch] for part in data))
    return variables


def predict_in_litert(model: nn.Module, stored: Any, images: np.ndarray) -> np.ndarray:
    from ai_edge_litert.interpreter import Interpreter

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "digits.tflite")
        jq.export_litert(path, model.apply, stored, images[:1])
        run = Interpreter(model_content=path.read_bytes()).get_signature_runner()
    return np.array([run(input_0=image[None])["output_0"].argmax() for image in images])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 3, 2])
    parser.add_argument("--steps", type=int, default=800)
    args = parser.parse_args(argv)

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    x, test_x, y, test_y = train_test_split(images, labels, test_size=0.3, random_state=0)

    def accuracy(model: nn.Module, variables: Any) -> float:
        return float((jax.jit(model.apply)(variables, test_x).argmax(-1) == test_y).mean())

    params = train(Cnn(), Cnn().init(jax.random.key(0), x[:1]), (x, y), args.steps, "float")
    has_litert = importlib.util.find_spec("litert_converter") is not None
    print(f"{'bits':>4} {'float':>8} {'rounded':>8} {'trained':>8}" + "   LiteRT" * has_litert)
    for bits in args.bits:
        spec = jq.Spec(f"int{bits}", symmetric=False, learn="step")
        recipe = jq.Recipe(weights=spec, activations=spec, static=True)
        model = jq.linen.quantized(Cnn(), recipe)
        ranges = jq.calibrate(jq.quantized(Cnn().apply, recipe), params, [x])
        rounded = {**params, "quant_ranges": ranges}
        trained = train(model, rounded, (x, y), args.steps, f"{bits} bits")
        stored = jq.linen.convert(model, trained, x[:1])
        scores = [accuracy(Cnn(), params), accuracy(model, rounded), accuracy(model, stored)]
        if has_litert:
            scores.append((predict_in_litert(model, stored, test_x) == test_y).mean())
        print(f"{bits:4}", *(f"{score:8.1%}" for score in scores))


if __name__ == "__main__":
    main()
