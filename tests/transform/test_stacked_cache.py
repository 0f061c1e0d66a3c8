from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from jaxquant.transform.stacked_cache import updating_in_place
from tests.helpers import assert_close, normal

LAYERS, WIDTH = 3, 16


def attend(x, keys, values):
    return jax.nn.softmax(x @ keys.mT) @ values


def write(part, new, position):
    return lax.dynamic_update_slice(part, new, (0, position, 0), allow_negative_indices=False)


def step(w, x, cache, position, cut=lambda cache: [cache[:, i] for i in range(LAYERS)], join=None):
    """The cache is `[batch, layer, 2, position, feature]`."""
    layers = []
    for i, own in enumerate(cut(cache)):
        keys, values = (write(own[:, j], x @ w[i, j], position) for j in range(2))
        layers.append(jnp.stack([keys, values], 1))
        x = attend(x, keys, values)
    return x, (join or partial(jnp.stack, axis=1))(layers)


def operands(batch=1, tokens=1, length=7):
    cache = normal(2, batch, LAYERS, 2, length, WIDTH)
    return normal(0, LAYERS, 2, WIDTH, WIDTH) / 4, normal(1, batch, tokens, WIDTH), cache


def is_rewritten(fn, *args):
    """Also checks that the results stay the same."""
    jaxpr = jax.make_jaxpr(fn)(*args)
    new = updating_in_place(jaxpr)
    results = jax.core.eval_jaxpr(new, new.consts, *args)
    for found, expected in zip(results, jax.tree.leaves(fn(*args)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    return new is not jaxpr


@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (2, 3)])
@pytest.mark.parametrize("position", [2, 6, 100, -3])
def test_each_write_stays_in_its_own_part(batch, tokens, position):
    assert is_rewritten(step, *operands(batch, tokens), jnp.int32(position))


def test_a_write_is_clamped_along_an_axis_that_was_cut():
    def fn(cache, new, position):
        halves = [lax.dynamic_update_slice(cache[i : i + 4], new, (position,)) for i in (0, 4)]
        return jnp.concatenate([*halves, cache[8:]])

    assert is_rewritten(fn, normal(0, 10), normal(1, 2), 3)


def test_other_ways_to_cut_and_join():
    def join(layers):
        return jnp.concatenate([each[:, None] for each in layers], 1)

    assert is_rewritten(partial(step, cut=partial(jnp.unstack, axis=1), join=join), *operands(), 2)


def test_old_values_and_parts_that_are_returned_keep_their_values():
    def fn(w, x, cache):
        layers = []
        y, new = step(w, x, cache, 2, join=lambda own: layers.extend(own) or jnp.stack(own, 1))
        return y, new, cache[:, 0] + 1, layers[0]

    assert is_rewritten(fn, *operands())


@pytest.mark.parametrize(
    "join",
    [
        lambda layers: jnp.stack(layers[::-1], 1),
        lambda layers: jnp.stack([layers[0], layers[0], layers[2]], 1),
        lambda layers: jnp.stack([layers[0], 2 * layers[1], layers[2]], 1),
        # The batch is as long as the stack, so the shape is the same.
        lambda layers: jnp.stack(layers, 0),
    ],
    ids=["reversed", "repeated", "changed", "transposed"],
)
def test_parts_that_go_elsewhere_are_left_alone(join):
    assert not is_rewritten(partial(step, join=join), *operands(batch=LAYERS), 2)


def test_a_stack_that_folds_an_axis_stands_for_no_block():
    def fn(cache, new):
        # Its first line is `cache[:2]`, which must not be taken for `cache[:1]`.
        folded = jnp.stack([cache[:2], cache[2:4]])
        parts = folded[:1, 1], cache[1:4], cache[4:]
        return jnp.concatenate(
            [parts[0], *(lax.dynamic_update_slice(x, new, (0,)) for x in parts[1:])]
        )

    assert not is_rewritten(fn, normal(0, 6), normal(1, 1))


def test_a_write_that_need_not_wait_for_a_read_is_left_alone():
    def fn(cache, new):
        first = write(cache[0], new, 1)
        return first.sum(), jnp.stack([first, write(cache[1], new, 1)])

    assert not is_rewritten(fn, normal(0, 2, 1, 4, 3), normal(1, 1, 1, 3))


def generate(w, x, cache, position):
    def one(state):
        return state[0] + 1, *step(w, *state[1:], state[0])

    return lax.while_loop(lambda state: state[0] < 5, one, (position, x, cache))[1:]


@pytest.mark.optimized
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.slow_except("step")
@pytest.mark.parametrize("fn", [step, generate])
def test_a_quantized_step_copies_no_part_of_the_cache(fn):
    w, x, cache = operands(length=4096)
    apply = jq.quantized(fn, "w8")
    stored = jq.convert(apply, w, x, cache, 2)
    program = jax.jit(apply, donate_argnums=2).lower(stored, x, cache, 2).compile()
    assert program.memory_analysis().temp_size_in_bytes < cache[:, 0, 0].nbytes
    expected = fn(jq.dequantize(stored), x, cache, 2)
    assert_close(program(stored, x, cache, 2), expected, 1e-4)


@pytest.mark.slow
def test_gradients_and_vmap_see_the_same_function():
    w, x, cache = operands()
    apply = jq.quantized(step, "w8")
    stored = jq.convert(apply, w, x, cache, 2)

    def gradients(fn, w):
        def loss(x, cache, position):
            return sum(jnp.sin(y).sum() for y in fn(w, x, cache, position))

        return jax.vmap(jax.grad(loss, (0, 1)), (None, None, 0))(x, cache, jnp.array([1, 9]))

    assert_close(gradients(apply, stored), gradients(step, jq.dequantize(stored)), 1e-3)
