"""A quantized function means what its Python means."""

import collections
import functools
import gc
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from tests.helpers import assert_close, normal

X, W = normal(0, 4, 32), normal(1, 32, 32) / 6


class Box:
    pass


@pytest.fixture
def compiles():
    """A list that grows with each program that XLA compiles."""
    events = []

    def note(event, *_, **__):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield events
    jax.monitoring.unregister_event_duration_listener(note)


def test_each_call_reads_the_present_values_and_compiles_only_what_is_new(compiles):
    box = Box()
    apply = jq.quantized(lambda w, x: (jax.nn.relu(x @ w) * box.gain + box.shift, box.label), "w8")
    y = np.asarray(jq.quantized(lambda w, x: jax.nn.relu(x @ w), "w8")(W, X))
    counts = []
    for box.gain, shift, box.label in [(1.0, 0, "a"), (1.0, 5, "b"), (2.0, 5, "b"), (1.0, 7, "c")]:
        box.shift, before = np.full(32, shift, "f4"), len(compiles)
        found, label = apply(W, X)
        counts.append(len(compiles) - before)
        assert label == box.label
        assert_close(np.asarray(found), y * box.gain + shift)
    assert counts == [1, 0, 1, 0]


def test_a_gradient_reads_the_present_values_of_a_custom_rule(compiles):
    box = Box()

    def fn(w, x):
        reverse = jax.custom_vjp(lambda y: y)
        reverse.defvjp(lambda y: (y, None), lambda _, g: (-box.strength * g,))
        return reverse(jax.nn.relu(x @ w)).sum()

    gradient, found = jax.grad(jq.quantized(fn, "w8")), []
    for box.strength in (1.0, 3.0, 3.0):
        before = len(compiles)
        found.append(gradient(W, X))
    assert len(compiles) == before
    assert_close(found[1], 3 * found[0])


@pytest.mark.slow
def test_a_call_keeps_no_array_alive():
    box = Box()
    apply = jq.quantized(lambda w, x: x @ w + box.shift, "w8")
    w, box.shift = W + 1, X + 1
    references = weakref.ref(w), weakref.ref(box.shift)
    apply(w, X).block_until_ready()
    del w, box.shift
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.slow
def test_batches_may_be_objects_that_a_loader_fills_again():
    def loader(batch):
        for gain in (9, 1):
            batch.x = gain * X
            yield batch

    def tuned_and_calibrated(batches, read):
        apply = jq.quantized(lambda w, batch: read(batch) @ w, "w8a8-static")
        return jq.tune(apply, W, batches()), jq.calibrate(apply, W, batches())

    expected = tuned_and_calibrated(lambda: [9 * X, X], lambda x: x)
    assert_close(tuned_and_calibrated(lambda: loader(Box()), lambda batch: batch.x), expected)
    mappings = [collections.UserDict(x=9 * X), collections.UserDict(x=X)]
    assert_close(tuned_and_calibrated(lambda: mappings, lambda batch: batch["x"]), expected)


def test_the_function_gets_the_keywords_that_it_names():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, quantize=True, outputs=1):
            y = nn.Dense(8)(x)
            return jnp.sign(y) if quantize else y * outputs

    variables = Model().init(jax.random.key(0), X)
    expected = Model().apply(variables, X, quantize=False)
    apply = jq.quantized(Model().apply, "w8")
    for call in (apply, jq.linen.quantized(Model(), "w8").apply):
        assert_close(call(variables, X, quantize=False), expected, 0.02)
    with pytest.raises(TypeError, match=r"'outputs' is a keyword of both jq.tune and"):
        jq.tune(apply, variables, [X], outputs="values")

    bound = jq.quantized(functools.partial(Model().apply, quantize=False), "w4")
    assert_close(bound(variables, X, quantize=False), expected)


def with_rule(fn):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda w, x: (fn(w, x), (w, x)), lambda s, g: (s[1].T @ g, g @ s[0].T))
    return custom


def in_a_loops_test(fn):
    return lambda w, x: lax.while_loop(lambda x: fn(w, x).max() > 0.1, lambda x: x / 4, x)


@pytest.mark.parametrize(
    ("nest", "differentiate"), [(with_rule, False), (with_rule, True), (in_a_loops_test, False)]
)
def test_callbacks_run_as_often_as_in_float(nest, differentiate):
    calls = []

    def layer(w, x):
        lax.cond(x.sum() < 1e9, lambda: jax.debug.callback(lambda: calls.append(1)), lambda: None)
        return x @ w

    def count(fn):
        calls.clear()
        jax.jit(jax.grad(lambda w, x: fn(w, x).sum()) if differentiate else fn)(W, X)
        jax.effects_barrier()
        return len(calls)

    assert count(jq.quantized(nest(layer), "w8")) == count(nest(layer)) > 0


@pytest.mark.parametrize("index", [jnp.uint8(200), jnp.int8(100), jnp.uint32(2**32 - 1)])
def test_a_narrow_index_picks_its_own_matrix(index):
    def fn(w, x, i):
        return x @ lax.dynamic_index_in_dim(w, i, keepdims=False, allow_negative_indices=False)

    w, apply = normal(0, 300, 32, 4), jq.quantized(fn, "w8")
    assert_close(apply(jq.convert(apply, w, X, index), X, index), fn(w, X, index), 0.02)


@pytest.mark.slow_except("False-w8")
@pytest.mark.parametrize("preset", ["w8", "w8a8", "w8a8-static", "fp8"])
@pytest.mark.parametrize("narrow_weights", [False, True])
def test_fp8_operands(preset, narrow_weights):
    def fn(w, x):
        narrow = (a.astype(jnp.float8_e4m3fn) for a in (x, w))
        return lax.dot(*narrow, preferred_element_type=jnp.float32)

    w, apply = W.astype(jnp.float8_e4m3fn) if narrow_weights else W, jq.quantized(fn, preset)
    ranges = jq.calibrate(apply, w, [X]) if apply.recipe.static else None
    for each in (w, jq.convert(apply, w, X)):
        assert_close(apply(each, X, ranges=ranges), fn(w, X), 0.06)
    assert jax.grad(lambda w: apply(w, X, ranges=ranges).sum())(w).dtype == w.dtype


def network(p, ids):
    x = jax.nn.relu(lax.conv(p["table"][ids], p["filter"], (1,), "SAME"))
    return lax.scan(lambda x, w: (x @ w, None), x, p["layers"])[0]


LEARNED = jq.Spec("int4", symmetric=False, learn="step")
STRICT_RECIPES = {
    "w4a8": "w4a8",
    "nvfp4": "nvfp4",
    "full": "w8a8-full",
    "learned": jq.Recipe(LEARNED, LEARNED, static=True),
    "gradients": jq.Recipe(*[jq.Spec("fp8_e4m3")] * 2, gradients=jq.Spec("fp8_e5m2")),
}


@pytest.fixture
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", STRICT_RECIPES)
def test_strict_promotion_in_the_transform(name, strict):
    shapes = {"table": (9, 32), "filter": (4, 4, 3), "layers": (2, 32, 32)}
    params = {name: normal(0, *shape, dtype=jnp.bfloat16) for name, shape in shapes.items()}
    ids, apply = jnp.arange(8).reshape(2, 4), jq.quantized(network, STRICT_RECIPES[name])
    ranges = jq.calibrate(apply, params, [ids]) if apply.recipe.static else None

    def loss(params):
        y, _ = jq.observe(apply)(params, ids, ranges=ranges, rounding_key=jax.random.key(0))
        return y.sum()

    stored = jq.convert(apply, params, ids, ranges=ranges)
    assert jq.report(apply, stored, ids, ranges=ranges).rows
    results = jax.grad(loss)(params), apply(stored, ids, ranges=ranges)
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(results))


@pytest.mark.slow
def test_strict_promotion_in_the_other_calls(strict, tmp_path):
    w, x, key = W.astype(jnp.bfloat16), X.astype(jnp.bfloat16), jax.random.key(0)
    apply = jq.quantized(lambda p, x: x @ p["kernel"], "w4")
    stored = jq.quantize_tree({"kernel": w}, "w4")
    adapters = jq.lora.init(stored, key)
    jq.save(tmp_path / "w.safetensors", stored)
    bounds = -jnp.ones(32), jnp.ones(32)
    results = [
        jq.dequantize_tree(jq.load(tmp_path / "w.safetensors")),
        jq.dequantize_tree(jq.lora.merge(stored, adapters)),
        jq.dequantize_tree(jq.tune(apply, {"kernel": w}, [x])),
        jq.dequantize(jq.quantize(w, jq.Spec("int3", symmetric=False))),
        jax.grad(lambda a: apply(jq.lora.attach(stored, a), x).sum())(adapters),
        jax.vmap(apply, (None, 0))(stored, x),
        jax.grad(lambda x, *b: jq.fake_quant(x, *b).sum(), (0, 1))(x, *bounds),
        jq.nudge(*bounds),
        jq.KVCache.zeros((4, 32), x.dtype).update(x, 0, 0).read(),
        jq.ops.quantize_max_abs(x, channel_axis=1),
    ]
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(results))
