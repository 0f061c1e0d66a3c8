"""Random nests of control flow and derivatives, around a layer with state that returns its weight.

The reference is the same program in float, given each weight as a pair of its own values and its
rounded ones. Only its product reads the second.
"""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax import lax

import jaxquant as jq
from tests.helpers import assert_close, normal

PARAMS = {"w": normal(0, 32, 32) / 6, "memory": normal(1, 32, 32) / 6}
X = normal(2, 3, 32)
# Three bits, so that a weight that is rounded or exact in the wrong place is far off.
WEIGHTS = jq.Spec("int3", group_size=32)
RECIPES = {"weights": jq.Recipe(WEIGHTS), "inputs too": jq.Recipe(WEIGHTS, jq.Spec("int8"))}


def each(f, tree):
    return jax.tree.map(f, tree)


def through(value, surrogate):
    return surrogate + lax.stop_gradient(value - surrogate)


def layer_with(product, own):
    """Each step takes and returns a weight, a state and activations."""

    def layer(w, memory, x):
        y = jnp.tanh(product(x, w) + x @ memory)
        return w, 0.9 * memory + 0.1 * own(w).T, y

    return layer


def scan_over_layers(step):
    def stacked(w, memory, x):
        def body(carry, w):
            w, *carry = step(w, *carry)
            return carry, w

        (memory, x), ws = lax.scan(body, [memory, x], each(lambda w: w[None], w))
        return each(lambda w: w[0], ws), memory, x

    return stacked


def while_loop(step, limit=2):
    def test(state):
        return state[0] < limit

    return lambda *s: lax.while_loop(test, lambda c: (c[0] + 1, step(*c[1])), (0, s))[1]


def vmap(step_for):
    def mapped(w, memory, x):
        def one(x, limit):
            return step_for(limit)(w, memory, x)[1:]

        memories, ys = jax.vmap(one)(jnp.stack([x, -x / 2]), jnp.array([1, 2]))
        return w, memories.mean(0), ys.sum(0)

    return mapped


def with_slope(step):
    """Adds a derivative by the input to the result, as a physics-informed network does."""

    def sloped(w, memory, x):
        results, slopes = jax.jvp(lambda x: step(w, memory, x), (x,), (jnp.ones_like(x) / 4,))
        return *results[:2], results[2] + slopes[2]

    return sloped


NESTS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan layers": scan_over_layers,
    "scan steps": lambda step: lambda *s: lax.scan(lambda s, _: (step(*s), None), s, length=2)[0],
    "cond": lambda step: lambda *s: lax.cond(s[2].sum() < 1e9, step, lambda *s: s, *s),
    "while": while_loop,
    "vmap": lambda step: vmap(lambda _: step),
    "vmap of while": lambda step: vmap(lambda limit: while_loop(step, limit)),
    "slope": with_slope,
}


def program(nests, product=jnp.matmul, own=lambda w: w):
    step = layer_with(product, own)
    for name in nests:
        step = NESTS[name](step)

    def fn(params, x):
        w, memory, y = step(params["w"], params["memory"], x)
        return y, {"w": own(w), "memory": memory}

    return fn


def reference(nests, rounded, recipe):
    def product(x, pair):
        scale = abs(x).max(-1, keepdims=True) / 127
        return (through(jnp.round(x / scale) * scale, x) if recipe.activations else x) @ pair[1]

    fn = program(nests, product, lambda pair: pair[0])
    return lambda p, x: fn(p | {"w": (p["w"], through(rounded, p["w"]))}, x)


def derivatives(fn, can_reverse):
    """Of the second order: a gradient penalty's gradient, and a Hessian-vector product."""

    def loss(params, x):
        y, new = fn(params, x)
        return jnp.sin(y).sum() + (new["w"] * new["memory"]).sum()

    def along(f):
        return lambda *xs: jax.jvp(f, xs, each(jnp.cos, xs))[1]

    if not can_reverse:
        return along(along(loss))
    penalty = jax.grad(lambda p, x: (jax.grad(loss, 1)(p, x) ** 2).sum())
    return lambda p, x: (penalty(p, x), along(jax.grad(loss, (0, 1)))(p, x))


def check(nests, recipe):
    apply = jq.quantized(program(nests), recipe)
    stored = jq.convert(apply, PARAMS, X)
    assert isinstance(stored["w"], jq.QArray) and stored["memory"] is PARAMS["memory"]
    rounded = jq.dequantize(stored["w"])
    expected = reference(nests, rounded, recipe)
    # Float rounding may move the code of an input by a step.
    tolerance = 0.02 if recipe.activations else 1e-3

    y, new = apply(PARAMS, X)
    assert_close((y, new), jax.jit(expected)(PARAMS, X), tolerance)
    assert (new["w"] == PARAMS["w"]).all()

    y, new = jax.jit(apply)(stored, X)
    assert_close(new["w"], stored["w"], 0)
    assert_close(y, apply(jq.dequantize_tree(stored) | {"w": rounded}, X)[0], tolerance)

    can_reverse = not any("while" in name for name in nests)
    found, wanted = (jax.jit(derivatives(f, can_reverse))(PARAMS, X) for f in (apply, expected))
    assert_close(found, wanted, 3 * tolerance)


def is_followed(nests):
    """`vmap` turns a branch that differs by example into a choice among values, weights too."""
    first_cond = nests.index("cond") if "cond" in nests else len(nests)
    return not any("vmap" in name for name in nests[first_cond:])


PROGRAMS = st.lists(st.sampled_from(list(NESTS)), min_size=2, max_size=3).filter(is_followed)


@pytest.mark.slow
@given(PROGRAMS, st.sampled_from(list(RECIPES)))
@example(["remat", "scan layers"], "inputs too")
@example(["remat", "vmap of while"], "weights")
def test_quantization_changes_products_and_nothing_else(nests, recipe):
    check(nests, RECIPES[recipe])


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("nests", [["slope", "remat", "scan steps"], ["cond", "while"]], ids=str)
def test_with_all_optimizations(nests):
    check(nests, RECIPES["inputs too"])


@pytest.mark.slow_except("w8a8")
@pytest.mark.optimized
@pytest.mark.parametrize("preset", ["w4", "w4a8", "w8a8", "fp8", "w8a8-static"])
def test_the_trained_model_is_the_converted_one(preset):
    def fn(ws, x):
        return lax.scan(jax.checkpoint(lambda x, w: (x + x @ w, None)), x, ws)[0]

    ws, x, apply = normal(0, 2, 256, 256) / 16, normal(1, 5, 256), jq.quantized(fn, preset)
    ranges = jq.calibrate(apply, ws, [x]) if apply.recipe.static else None
    trained, _ = jax.jit(lambda ws: jax.vjp(lambda ws: apply(ws, x, ranges=ranges), ws))(ws)
    converted = jax.jit(apply)(jq.convert(apply, ws, x), x, ranges=ranges)
    assert_close(converted, trained, 1e-4)
