"""Trains stored weights' scales and rounding, briefly, to give the float model's outputs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from tqdm import tqdm

from jaxquant.arrays import QArray
from jaxquant.arrays.formats import Blocked, Integer
from jaxquant.arrays.matrices import Matrices, group
from jaxquant.arrays.rounding import Grid, from_groups
from jaxquant.ops.derivatives import straight_through
from jaxquant.transform.skeleton import Skeleton
from jaxquant.tree import dequantize_tree
from jaxquant.tuning.draft import find_owners
from jaxquant.tuning.outputs import divergence, first_output

LEAST_STEPS = 56
# Adam's rate for the scales' logarithms, in 4-bit weights. Each further bit halves it.
SCALE_RATE = 1e-3


class Knobs(NamedTuple):
    """For one weight: each scale's log gain, and how far to move each code before rounding."""

    gains: Array
    moves: Array | None


def distill(
    fn: Callable[..., Any],
    training: Sequence[tuple[Skeleton, list[Any]]],
    held_out: Sequence[tuple[Skeleton, list[Any]]],
    leaves: Sequence[Any],
    free: Collection[int],
    settled: Collection[int],
    outputs: str,
) -> list[Any]:
    """`leaves`, with those in `free` improved. The `settled` ones keep their codes.

    Each call's arrays start with the float leaves. Nothing changes unless `held_out` gains.
    """
    import optax  # It loads on first use.

    floats, owners = held_out[0][1], find_owners(leaves)
    stored = {i: leaves[i] for i in free if isinstance(leaves[i].spec.levels, Integer)}
    knobs = {i: _start(q, None if i in settled else floats[i]) for i, q in stored.items()}
    if not knobs:
        return list(leaves)
    count = max(LEAST_STEPS, len(training))
    # By AutoRound's signed steps, which need no memory, a code can move by up to half a level.
    signed = optax.sign_sgd(optax.linear_schedule(1 / count, 0, count))
    adam = optax.adam(optax.linear_schedule(SCALE_RATE, 0, count))
    labels = {i: Knobs("gains", None if k.moves is None else "moves") for i, k in knobs.items()}  # type: ignore
    optimizer = optax.partition({"gains": adam, "moves": signed}, labels)

    @partial(jax.jit, static_argnums=0)
    def output(skeleton: Skeleton, arrays: list[Any]) -> Array:
        args, kwargs = skeleton.fill(dequantize_tree(arrays))
        return first_output(fn(*args, **kwargs), outputs)

    @partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
    def step(skeleton: Skeleton, knobs: Any, state: Any, arrays: list[Any], exact: Array) -> Any:
        def loss(knobs: Mapping[int, Knobs]) -> Array:
            values = {i: _values(arrays[i], own) for i, own in knobs.items()}
            turned = [*map(values.get, owners, arrays), *arrays[len(owners) :]]
            return divergence(exact, output(skeleton, turned), outputs)

        # A batch that holds NaN teaches nothing, but must not undo the others.
        gradients = jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0), jax.grad(loss)(knobs))
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(knobs, updates), state

    state, turns = optimizer.init(knobs), np.random.default_rng(0).permutation(len(training))
    for turn in tqdm(np.resize(turns, count).tolist(), "Distilling", delay=1, leave=False):
        skeleton, arrays = training[turn]
        own = [*leaves, *arrays[len(leaves) :]]
        knobs, state = jax.block_until_ready(
            step(skeleton, knobs, state, own, output(skeleton, arrays))
        )
    finished = {i: _finish(leaves[i], own) for i, own in knobs.items()}
    trained = list(map(finished.get, owners, leaves))

    losses = []
    for skeleton, arrays in held_out:
        exact, inputs = output(skeleton, arrays), arrays[len(leaves) :]
        results = (output(skeleton, [*each, *inputs]) for each in (leaves, trained))
        losses.append([divergence(exact, y, outputs) for y in results])
    losses = [pair for pair in losses if np.isfinite(pair[0])]
    if not losses:
        raise ValueError("Distilling got outputs that are not finite on every held-out batch.")
    before, after = np.sum(losses, axis=0)
    return trained if after < before else list(leaves)


@jax.jit
def _start(q: QArray, w: Array | None) -> Knobs:
    codes, grid = _codes_and_grid(q.matrices())
    if w is None:
        return Knobs(jnp.zeros_like(grid.scale), None)
    steps = group(q.unrounded(w), q.spec) / grid.scale + grid.zero_point
    return Knobs(jnp.zeros_like(grid.scale), jnp.clip(steps - codes, -0.499, 0.499))


def _codes_and_grid(m: Matrices) -> tuple[Array, Grid]:
    return group(m.unpack()[0], m.spec), m.grid()


def _turn(q: QArray, knobs: Knobs) -> tuple[Array, Any]:
    """The matrices' values and their grid, with straight-through gradients."""
    m, spec = lax.stop_gradient(q.matrices()), q.spec
    codes, grid = _codes_and_grid(m)
    if knobs.moves is not None:
        codes = jnp.clip(codes + knobs.moves, spec.lowest_code, 2**spec.bits - 1)
        codes = straight_through(jnp.round(codes), codes)
    if not isinstance(spec.levels, Blocked):  # Its scales must stay multiples of their units.
        scale = grid.scale * jnp.exp(knobs.gains * 2.0 ** (4 - spec.bits))
        # With float16's own exponent, a subnormal scale would become zero.
        stored = lax.reduce_precision(scale, 8, jnp.finfo(m.scale.dtype).nmant)
        grid = grid._replace(scale=straight_through(stored, scale))
    return from_groups(grid.decode(codes, spec), 1, m.depth), grid


def _values(q: QArray, knobs: Knobs) -> Array:
    (values, _), basis = _turn(q, knobs), q.flat_basis()
    return q.layout.from_matrices(basis.from_stored(values) if basis else values).astype(q.dtype)


@jax.jit
def _finish(q: QArray, knobs: Knobs) -> QArray:
    values, grid = _turn(q, knobs)
    new = q.with_matrices(Matrices.on_grid(values, q.spec, grid, packing=q.packing))
    return replace(q, codes=new.codes, scale=new.scale)
