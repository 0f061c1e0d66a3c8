import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec

import jaxquant as jq
from jaxquant.kernels.cpu import isa
from tests.helpers import assert_close, normal
from tests.transform.fuse.equations import equations

BATCH, HEADS, GROUP, WIDTH = 2, 3, 2, 20
LOWEST = jnp.finfo(jnp.float32).min

pytestmark = pytest.mark.optimized


# Each takes `[batch, position, head, feature]`, and a mask `[batch, 1, query, key]`.
def grouped(q, k, v, mask):
    scores = jnp.einsum("bqhgd,bthd->bhgqt", q.reshape(*q.shape[:2], HEADS, GROUP, WIDTH), k)
    weights = jax.nn.softmax(jnp.where(mask[:, None], scores * WIDTH**-0.5, -jnp.inf))
    return jnp.einsum("bhgqt,bthd->bqhgd", weights, v)


def repeated(*arrays):
    return (jnp.repeat(x, GROUP, axis=2) for x in arrays)


def with_matmuls(q, k, v, mask):
    q, k, v = (x.swapaxes(1, 2) for x in (q, *repeated(k, v)))
    return jax.nn.softmax(q @ (k.mT / 4) + jnp.where(mask, 0, LOWEST).astype(q.dtype)) @ v


def as_in_pytorch(q, k, v, mask):
    q, k, v = (x.swapaxes(1, 2) for x in (q, *repeated(k, v)))
    scores = (q * 0.5) @ (k.mT * 0.5) + jnp.where(mask, 0, -jnp.inf)
    sees_nothing = ~jnp.any(~(scores == -jnp.inf), -1, keepdims=True)
    return jnp.where(sees_nothing, 0, jax.nn.softmax(scores)) @ v


def jax_own(q, k, v, mask):
    return jax.nn.dot_product_attention(q, k, v, mask=mask)


def flax_own(q, k, v, mask):
    bias = jnp.sin(jnp.arange(HEADS * GROUP * k.shape[1], dtype=q.dtype))
    return nn.dot_product_attention(q, *repeated(k, v), bias.reshape(1, -1, 1, k.shape[1]), mask)


def with_dropout(q, k, v, mask):
    options = {"dropout_rng": jax.random.key(0), "dropout_rate": 0.3}
    return nn.dot_product_attention(q, *repeated(k, v), mask=mask, **options)


def with_a_mask_of_heads(q, k, v, mask):
    k, v = repeated(k, v)
    weights = nn.attention.dot_product_attention_weights(q, k, mask=mask)
    weights = jnp.einsum("...hqk,h->...hqk", weights, jnp.arange(HEADS * GROUP) % 3)
    return jnp.einsum("...hqk,...khd->...qhd", weights, v)


def capped_with_merged_heads(q, k, v, mask):
    q, k, v = (jax.lax.collapse(x.swapaxes(1, 2), 0, 2) for x in (q, *repeated(k, v)))
    scores = (5 * jnp.tanh(q @ k.mT / 5)).reshape(BATCH, -1, *mask.shape[2:])
    return jax.lax.collapse(jax.nn.softmax(scores, where=mask), 0, 2) @ v


def sliced_with_keys_on_the_left(q, k, v, mask):
    k, v = (x[:, 3:, :, 2:].transpose(0, 2, 1, 3) for x in (k, v))
    scores = k @ q[:, :, :HEADS, 2:].transpose(0, 2, 3, 1)
    return v.mT @ jax.nn.softmax(jnp.where(mask[..., 3:].mT, scores, -1e9), axis=2)


def mapped_and_jitted(q, k, v, mask):
    return jax.jit(jax.vmap(lambda q, k, v, mask: jax_own(q, k, v, mask[None])))(q, k, v, mask)


STYLES = [
    *(
        grouped,
        with_matmuls,
        as_in_pytorch,
        jax_own,
        flax_own,
        with_dropout,
        capped_with_merged_heads,
    ),
    *(sliced_with_keys_on_the_left, with_a_mask_of_heads, mapped_and_jitted),
]


def windowed(queries, keys):
    """Each query sees the keys up to its own, but not all of them, nor the same in each example."""
    distance = jnp.arange(keys - queries - 7, keys - 7)[:, None] - jnp.arange(keys)
    return (distance >= 0) & (distance < jnp.array([keys, 70])[:, None, None, None])


def model_with(attend, queries, keys, dtype=jnp.float32):
    def model(w, x, caches, mask):
        k, v = (cache.read() if isinstance(cache, jq.KVCache) else cache for cache in caches)
        return attend((x @ w).astype(dtype).reshape(len(x), queries, -1, WIDTH), k, v, mask)

    w, x = normal(0, 8, GROUP * HEADS * WIDTH) / 8, normal(1, BATCH, queries, 8)
    caches = [normal(seed, BATCH, keys, HEADS, WIDTH, dtype=dtype) for seed in (2, 3)]
    apply = jq.quantized(model, jq.Recipe(jq.Spec("int8")))
    inputs = x, caches, windowed(queries, keys)
    return model, apply, jq.convert(apply, w, *inputs), inputs


def primitives(fn, *args):
    return [eqn.primitive.name for eqn in equations(fn, *args)]


def check(model, apply, stored, inputs, tolerance=1e-4):
    assert_close(apply(stored, *inputs), jax.jit(model)(jq.dequantize(stored), *inputs), tolerance)
    found = primitives(apply, stored, *inputs)
    assert found.count("attention") == 1 and "dot_general" not in found


@pytest.mark.slow_except(
    "1-1100-grouped", "53-150-jax_own", "53-150-with_a_mask*", "1-1100-mapped*"
)
@pytest.mark.parametrize("attend", STYLES)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1100), (53, 150)])
def test_each_style_runs_as_one_kernel(attend, queries, keys):
    model, apply, stored, inputs = model_with(attend, queries, keys)
    check(model, apply, stored, inputs)
    if jax.default_backend() == "cpu":
        assert "jaxquant_Attention" in jax.jit(apply).lower(stored, *inputs).as_text()


@pytest.mark.slow_except("int8-grouped")
@pytest.mark.parametrize("attend", [grouped, with_matmuls])
@pytest.mark.parametrize("kind", ["bfloat16", "int8"])
def test_narrow_caches_are_read_where_they_lie(attend, kind):
    dtype = jnp.bfloat16 if kind == "bfloat16" else jnp.float32
    model, apply, stored, (x, caches, mask) = model_with(attend, 2, 75, dtype)
    if kind == "int8":
        caches = [jq.KVCache.zeros(cache.shape).update(cache, 0, axis=1) for cache in caches]
    check(model, apply, stored, (x, caches, mask), 2e-2 if kind == "bfloat16" else 1e-4)
    eqns = equations(apply, stored, x, caches, mask)
    (eqn,) = (eqn for eqn in eqns if eqn.primitive.name == "attention")
    _, (_, *read, _) = eqn.params["tree"].unflatten([var.aval for var in eqn.invars])
    assert {(each.array.dtype.name, each.array.shape) for each in read[:2]} == {
        (kind, caches[0].shape)
    }


@pytest.mark.slow_except("1-1100-grouped")
@pytest.mark.parametrize("attend", [grouped, with_matmuls, as_in_pytorch, capped_with_merged_heads])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1100), (53, 150)])
def test_rows_that_see_nothing_or_a_nan_give_what_float_gives(attend, queries, keys):
    """That is NaN, the mean of the values, or zero, depending on the style."""
    model, apply, stored, (x, (k, v), mask) = model_with(attend, queries, keys)
    inputs = x, (k.at[0, 0, 1].set(jnp.nan), v), mask.at[1, :, 0].set(False)
    found, expected = apply(stored, *inputs), jax.jit(model)(jq.dequantize(stored), *inputs)
    assert jnp.isnan(expected).any() and (jnp.isnan(found) == jnp.isnan(expected)).all()
    assert_close(jnp.nan_to_num(found), jnp.nan_to_num(expected), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", isa.available())
@pytest.mark.parametrize(("queries", "keys"), [(1, 1100), (53, 150)])
def test_each_instruction_set(name, queries, keys, monkeypatch):
    monkeypatch.setenv("JAXQUANT_KERNEL", name)
    check(*model_with(with_matmuls, queries, keys))


@given(st.data())
def test_any_order_of_axes_and_any_sizes(data):
    sizes = {axis: data.draw(st.sampled_from([3, 1, 2, 17, 70])) for axis in "hgqtdf"}

    def shuffled(axes):
        return "".join(data.draw(st.permutations(axes)))

    q, k, v, scores, result = map(shuffled, ("hgqd", "htd", "htf", "hgqt", "hgqf"))
    shape = [sizes[axis] if data.draw(st.booleans()) else 1 for axis in scores]
    arrays = [normal(i, *map(sizes.get, axes)) for i, axes in enumerate((q, k, v))]

    def model(w, x, bias):
        logits = jnp.einsum(f"{q},{k}->{scores}", *x[:2]) / 4 + bias
        weights = jax.nn.softmax(logits, scores.index("t"))
        return jnp.einsum(f"{scores},{v}->{result}", weights, x[2]), jnp.ones(8) @ w

    inputs = normal(3, 8, 8), arrays, normal(4, *shape)
    assert_close(jq.quantized(model, "w8")(*inputs)[0], jax.jit(model)(*inputs)[0], 1e-4)


def test_inside_shard_map_and_on_a_slice_of_any_length():
    model, _, stored, (x, caches, mask) = model_with(grouped, 3, 75)
    mesh, split = Mesh(jax.devices("cpu")[:2], "batch"), PartitionSpec("batch")
    whole = PartitionSpec()
    sharded = jax.shard_map(
        model, mesh=mesh, in_specs=(whole, split, split, whole), out_specs=split
    )

    def results(fn, w):
        loss = jax.value_and_grad(lambda x: jnp.sin(fn(w, x, caches, mask[:1])).sum())
        return jax.jit(lambda x: (fn(w, x, caches, mask[:1]), loss(x)))(x)

    recipe, floats = jq.Recipe(jq.Spec("int8")), jq.dequantize(stored)
    assert_close(results(jq.quantized(sharded, recipe), stored), results(model, floats), 1e-4)

    def first_keys(caches):
        cut = jq.quantized(lambda w, caches: model(w, x, [c[:, :75] for c in caches], mask), recipe)
        return cut(stored, caches)

    free = jax.export.symbolic_args_specs(caches, "_, more + 75, _, _")
    exported = jax.export.export(jax.jit(first_keys))(free)
    longer = [jnp.tile(cache, (1, 2, 1, 1)) for cache in caches]
    assert_close(exported.call(longer), model(floats, x, caches, mask), 1e-4)


def returns_its_weights(q, k, v, mask):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bthd->bhqt", q[:, :, :HEADS], k))
    return jnp.einsum("bhqt,bthd->bqhd", weights, v), weights


def normalizes_over_queries(q, k, v, mask):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bthd->bhqt", q[:, :, :HEADS], k), axis=2)
    return jnp.einsum("bhqt,bthd->bqhd", weights, v)


def divides_by_other_rows(q, k, v, mask):
    scores = jnp.einsum("bqhd,bthd->bhqt", q[:, :, :HEADS], k)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return jnp.einsum("bhqt,bthd->bqhd", weights / weights.sum(-1)[:, :, None], v)


def shifts_its_weights(q, k, v, mask):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bthd->bhqt", q[:, :, :HEADS], k))
    return jnp.einsum("bhqt,bthd->bqhd", jnp.where(mask, weights, 0.1), v)


@pytest.mark.parametrize(
    "attend",
    [returns_its_weights, normalizes_over_queries, divides_by_other_rows, shifts_its_weights],
)
def test_what_only_looks_like_attention_is_left_alone(attend):
    model, apply, stored, inputs = model_with(attend, 24, 24)
    assert_close(apply(stored, *inputs), jax.jit(model)(jq.dequantize(stored), *inputs), 1e-4)
    assert "attention" not in primitives(apply, stored, *inputs)


def test_vmap_keeps_the_kernel_and_gradients_pass_through():
    model, apply, stored, (x, caches, mask) = model_with(grouped, 3, 75)
    inputs = jnp.stack([x, -x], 1), caches, jnp.stack([mask, mask[::-1]])
    mapped = (jax.jit(jax.vmap(fn, (None, 1, None, 0))) for fn in (model, apply))
    check(*mapped, stored, inputs)

    def gradients(fn, w):
        def loss(x, caches, mask):
            return jnp.sin(fn(w, x, caches, mask)).sum()

        return jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (1, None, 0)))(*inputs)

    assert_close(gradients(apply, stored), gradients(model, jq.dequantize(stored)), 1e-4)
