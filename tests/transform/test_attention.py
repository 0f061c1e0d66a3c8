import jax
import jax.numpy as jnp
import pytest

import jaxquant as jq
from tests.helpers import assert_close, normal

BATCH, LENGTH, HEADS, WIDTH = 2, 75, 3, 20


def grouped(q, k, v):
    scores = jnp.einsum("bhgd,bthd->bhgt", q.reshape(BATCH, HEADS, 2, WIDTH), k)
    return jnp.einsum("bhgt,bthd->bhgd", jax.nn.softmax(scores), v)


def repeated(q, k, v):
    k, v = (jnp.repeat(x.swapaxes(1, 2), 2, axis=1) for x in (k, v))
    return jax.nn.softmax(q.reshape(BATCH, -1, 1, WIDTH) @ k.mT) @ v


def builtin(q, k, v):
    return jax.nn.dot_product_attention(q.reshape(BATCH, 1, -1, WIDTH), k, v)


def sliced_with_the_cache_on_the_left(q, k, v):
    k, v = (x[:, 3:, :, 2:].transpose(0, 2, 1, 3) for x in (k, v))
    return v.mT @ jax.nn.softmax(k @ q.reshape(BATCH, HEADS, WIDTH, 2)[:, :, 2:], axis=2)


def step_with(attend, dtype):
    def step(w, x, caches):
        k, v = (cache.read() if isinstance(cache, jq.KVCache) else cache for cache in caches)
        return attend((x @ w).astype(dtype), k, v)

    w, x = normal(0, 8, 2 * HEADS * WIDTH) / 8, normal(1, BATCH, 8)
    caches = [normal(seed, BATCH, LENGTH, HEADS, WIDTH, dtype=dtype) for seed in (2, 3)]
    return step, w, x, caches


@pytest.mark.slow_except("float32-*", "int8-grouped")
@pytest.mark.parametrize("attend", [grouped, repeated, builtin, sliced_with_the_cache_on_the_left])
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8"])
def test_decoding_reads_the_cache_in_place(attend, kind):
    dtype = jnp.bfloat16 if kind == "bfloat16" else jnp.float32
    step, w, x, caches = step_with(attend, dtype)
    if kind == "int8":
        caches = [jq.KVCache.zeros(cache.shape).update(cache, 0, axis=1) for cache in caches]
    apply = jq.quantized(step, "w8")
    stored = jq.convert(apply, w, x, caches)
    expected = jax.jit(step)(jq.dequantize(stored), x, caches)
    assert_close(apply(stored, x, caches), expected, 1e-2 if kind == "bfloat16" else 1e-4)

    call = jax.make_jaxpr(apply)(stored, x, caches).eqns[-1]
    found = [eqn for eqn in call.params["jaxpr"].eqns if eqn.primitive.name == "attention"]
    read = [(eqn.invars[2].aval.dtype.name, eqn.invars[2].aval.shape) for eqn in found]
    assert read == [(kind, caches[0].shape)] * 2


def test_gradients_and_vmap_pass_through():
    step, w, x, caches = step_with(grouped, jnp.float32)
    apply = jq.quantized(step, "w8")
    stored = jq.convert(apply, w, x, caches)

    def gradients(fn, w):
        def loss(x, caches):
            return jnp.sin(fn(w, x, caches)).sum()

        return jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (0, None)))(jnp.stack([x, -x]), caches)

    assert_close(gradients(apply, stored), gradients(step, jq.dequantize(stored)), 1e-4)
