"""Rounds a pretrained image classifier's weights, and trains it to win back what it lost.

The float model is the teacher, so the photos need no labels. Every fourth is held out.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array
from tqdm import trange

import jaxquant as jq
from examples import measure, vision

BATCH = 8
CALIBRATION_PHOTOS = 32
TRAINED = nnx.Any(nnx.Param, jq.nnx.QuantRanges)


def make_recipe(bits: int) -> jq.Recipe:
    """Static int8 activations. As is usual, the first and the last layer's weights keep 8 bits."""
    rules = [(pattern, jq.Spec("int8")) for pattern in ("stem/**", "head/*")]
    activations = jq.Spec("int8", symmetric=False)
    return jq.Recipe(jq.Spec(f"int{bits}", learn="step"), activations, static=True, rules=rules)


def train(student: nnx.Module, teacher: nnx.Module, photos: np.ndarray, steps: int) -> None:
    def adam(peak: float) -> optax.GradientTransformation:
        return optax.adam(optax.cosine_onecycle_schedule(steps, peak, pct_start=0.1))

    tx = jq.with_range_optimizer(adam(2e-4), ranges=adam(1e-3))
    optimizer = nnx.Optimizer(student, tx, wrt=TRAINED)

    @nnx.jit
    def step(student: nnx.Module, optimizer: nnx.Optimizer, teacher: nnx.Module, x: Array) -> Array:
        target = teacher(x)
        loss, gradients = nnx.value_and_grad(
            lambda model: measure.kl_divergence(target, model(x)), argnums=nnx.DiffState(0, TRAINED)
        )(student)
        optimizer.update(student, gradients)
        return loss

    rng = np.random.default_rng(0)
    for _ in (progress := trange(steps, desc="Training", leave=False)):
        x = np.stack([augment(photo, rng) for photo in rng.choice(photos, BATCH)])
        progress.set_postfix(KL=float(step(student, optimizer, teacher, x)))


def augment(photo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random shift and mirror image, so that a few hundred photos are not learned by heart."""
    reach = len(photo) // 8
    shifted = np.roll(photo, rng.integers(-reach, reach + 1, 2), axis=(0, 1))
    return shifted[:, :: rng.choice([-1, 1])]


def predict(model: nnx.Module, photos: np.ndarray) -> np.ndarray:
    graph, state = nnx.split(model)
    return np.concatenate([_predict(graph, state, photo[None]) for photo in photos])


@jax.jit(static_argnums=0)
def _predict(graph: nnx.GraphDef, state: nnx.State, x: Array) -> Array:
    return nnx.merge(graph, state)(x)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of a few hundred images")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="timm's name or a folder")
    parser.add_argument("--bits", type=int, default=4, help="of the weights")
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args(argv)

    teacher, normalization = vision.load(args.model)
    photos = vision.read_photos(vision.list_photos(args.photos), normalization)
    if len(photos) < 2:
        parser.error("there must be a photo to train on and one to hold out")
    held_out, training = photos[::4], np.delete(photos, np.s_[::4], axis=0)

    student = jq.nnx.quantized(teacher, make_recipe(args.bits))
    student.eval()  # Batch norm keeps its statistics, which so few photos would only blur.
    samples = np.random.default_rng(0).permutation(training)[:CALIBRATION_PHOTOS]
    jq.nnx.calibrate(student, samples[:, None])
    models = {"float32": teacher, "rounded": jq.nnx.convert(student, photos[:1])}
    train(student, teacher, training, args.steps)
    models["trained"] = jq.nnx.convert(student, photos[:1])

    logits = {name: predict(model, held_out) for name, model in models.items()}
    print(f"{'':8} {'size, MB':>9} {'KL':>8} {'agreement':>10}   on {len(held_out)} photos")
    for name, model in models.items():
        size = measure.size_in_bytes(nnx.state(model)) / 1e6
        kl = measure.kl_divergence(logits["float32"], logits[name])
        agreement = measure.agreement(logits["float32"], logits[name])
        print(f"{name:8} {size:9.1f} {kl:8.4f} {agreement:10.1%}")


if __name__ == "__main__":
    main()
