"""Each rule against JAX. A group of cases is one model, since compiling dominates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from jaxquant.ops.numerics import largest_magnitude

X = np.random.default_rng(0).normal(size=(4, 5, 6)).astype(np.float32)
# Two are out of bounds on every axis.
I = np.array([2, -1, 9, -8], np.int32)  # noqa: E741


def arithmetic(x, i):
    unary = "abs ceil floor sign exp exp2 sin cos tan sinh cosh tanh atan asinh cbrt square"
    return {
        **{name: getattr(jnp, name)(x) for name in unary.split()},
        **{name: getattr(jnp, name)(x / 4) for name in ("asin", "acos", "atanh")},
        "positive": [f(abs(x) + 1) for f in (jnp.log2, jnp.sqrt, lax.rsqrt, jnp.acosh)],
        "near zero": [f(abs(x) * s) / s for f in (jnp.log1p, jnp.expm1) for s in (1e-6, 0.01, 1)],
        "activations": [jax.nn.gelu(x, False), jax.nn.silu(x), jax.nn.softplus(x), jax.nn.elu(x)],
        "clamps": [jax.nn.relu(x - X[0]), jax.nn.relu6(x * 9), jnp.minimum(jax.nn.relu(x), -1.0)],
        "powers": [x**3, x**-2, x**0, i**2, abs(x) ** x],
        "remainders": [x % 0.7, i % 3, i // 3, lax.rem(i, -4)],
        "rounding": [jnp.round(i / 2), lax.round(i / 2), (x * 3).astype(jnp.int8)],
        "clamp": lax.clamp(-0.5, x, 0.25),
        "finite": jnp.isfinite(jnp.log(i.astype(float) + 1)),
        "compare": [x > 0, x <= 0, i != 2, (i > 0) == (i < 5), i >= 2],
        "select": [lax.select_n(i % 3, i, -i, i * 5), jnp.where(x > 0, x > 1, x < -1)],
        "short integers": [jnp.maximum(i.astype("i1"), 0), i.astype("u1") * 99, -i.astype("i2")],
        "fake_quant": jq.fake_quant(x, -1.0, 2.0, bits=4),
    }


def bits(x, i):
    every = (jnp.arange(256) + i[0] - 2).astype(jnp.uint8)
    floats = [lax.bitcast_convert_type(every, t) for t in (jnp.float8_e4m3fn, jnp.float8_e5m2)]
    return {
        "logic": [(x > 0) & ~(x > 1) | (x < -1) ^ (x < 0), i & 6 | ~i ^ 3],
        "shifts": [i << 2, i >> 1, lax.shift_right_logical(i, 3), i.astype("u1") >> 2],
        "bitcasts": [lax.bitcast_convert_type(x, jnp.int32), i.view(jnp.uint32)],
        "float8": [x.astype(jnp.float8_e4m3fn).astype(float), *(y.astype(float) for y in floats)],
        "float8 bits": [jnp.where(y == y, y.view(jnp.uint8), 0) for y in floats],
        "magnitude": largest_magnitude(x, (0, 2)),
    }


def shapes(x, i):
    return {
        "reshape": [x.T.reshape(6, -1), lax.reshape(x, (30, 4), (2, 1, 0)), x[:1].squeeze(0)],
        "broadcast": [jnp.broadcast_to(i[:, None], (2, 4, 3)), jnp.tile(x, (1, 2, 1))],
        "iota": lax.broadcasted_iota(jnp.float32, x.shape, 1),
        "join": [jnp.concatenate([x, x[:, :2]], 1), jnp.stack([x, -x], 2)],
        "part": [jnp.split(x, [1, 4], 2), jnp.unstack(x, axis=1), x[1:, ::2, ::-1], x[:0]],
        "pad": lax.pad(x, 7.0, [(1, -1, 0), (-2, 3, 2), (-7, 4, 0)]),
        "an input, twice, and a constant": [x, x, jnp.float32(3)],
    }


def indexing(x, i):
    j = jnp.array([0, 3, 1, 2])
    windows = jax.vmap(lambda row, at: lax.dynamic_slice(row, (at, 1), (2, 3)))
    return {
        "take": [jnp.take(x, i, 1), jnp.take(x, i.reshape(2, 2), 2, mode="clip"), x[i, :, j]],
        "along": [jnp.take_along_axis(x, i[:, None, None], 1), windows(x, i)],
        "slice": [lax.dynamic_slice(x, (i[0], i[2], i[3]), (2, 2, 3)), x[:, i[0]]],
        "update": lax.dynamic_update_slice(x, x[:2, :, :3] + 1, (i[2], 0, i[0])),
        "set": [x.at[:, i].set(1.0), x.at[1:3, i[0]].set(x[:2, 0]), x.at[j, i].mul(2.0)],
        "add": [x.at[i % 2].add(x), x.at[..., i].max(0.5, mode="clip"), x.at[i].min(0.0)],
    }


def reductions(x, i):
    return {
        "plain": [x.sum((0, 2)), x.max(1), x.min(), x.prod(0), i.sum(), x.sum(())],
        "logic": [(x > 1).any(1), (x > -1).all(2)],
        "positions": [x.argmax(1), jnp.round(x).argmin(2), (x > 0).argmax(0)],
        "running": [x.cumsum(1), lax.cumsum(i, reverse=True)],
        "scanned": [x.cumprod(1), lax.cummax(i, reverse=True)],
        "order": [lax.top_k(x, 2), jnp.sort(x, 1), jnp.argsort(jnp.round(x), 2)],
        "search": [jnp.searchsorted(jnp.sort(i), i - 1, side) for side in ("left", "right")],
        "softmax": jax.nn.softmax(jnp.where(x > -1, x, -jnp.inf)),
    }


def products(x, i):
    image, w, last = x[None], x[:3, :2, :, None] * x[0, 0, :4], ("NHWC", "HWIO", "NHWC")
    conv, pool = lax.conv_general_dilated, lax.reduce_window
    return {
        "dots": [jnp.einsum("abc,dbc->bda", x, x[:3]), x[0, 0] @ x[1, 0], jnp.outer(i, i) @ i],
        "ragged": lax.ragged_dot(x[0], x[:3].mT, abs(i[:3]) % 3),
        "strided": conv(image, w, (2, 1), "SAME", None, (1, 2), last),
        "grouped": conv(image, w[:, :, :3], (1, 1), ((-1, 2), (0, 1)), None, None, last, 2),
        "transposed": lax.conv_transpose(image, w, (2, 3), "SAME"),
        "channels first": lax.conv(x, x[:2, :, :3], (2,), "VALID"),
        "max": pool(image, -jnp.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME"),
        "min": pool(x, jnp.inf, lax.min, (1, 2, 2), (1, 1, 1), "SAME"),
        "sum": pool(x, 0.0, lax.add, (2, 1, 3), (1, 1, 2), "SAME", None, (1, 1, 2)),
        "padded": pool(x, -jnp.inf, lax.max, (1, 2, 1), (1, 1, 1), ((1, 0), (2, -1), (0, 0))),
    }


def control(x, i):
    def step(total, row):
        inner = lax.scan(lambda a, b: (a * 0.5 + b, None), total[0], row)[0]
        return total + row * x[0], lax.cond(inner[0] > 0, jnp.sin, jnp.cos, inner)

    return {
        "scan": [lax.scan(step, x[1], x, reverse=reverse) for reverse in (False, True)],
        "empty scan": lax.scan(step, x[1], x[:0]),
        "while": [lax.fori_loop(0, n, lambda k, y: y * x + k, x) for n in (i[0], i[1])],
        "switch": [lax.switch(n, [jnp.sin, lambda y: y, lambda y: x * y], x) for n in i + 2],
        "known branch": lax.cond(jnp.float32(2) > 1, jnp.sin, jnp.cos, x),
        "checkpoint": jax.checkpoint(jnp.tanh)(x),
    }


@pytest.mark.parametrize(
    "cases", [arithmetic, bits, shapes, indexing, reductions, products, control]
)
def test_rules_match_jax(export, cases):
    results = export(lambda _, *args: cases(*args), None, X, I)(X, I)
    expected = jax.tree.leaves_with_path(jax.jit(cases)(X, I))
    for result, (path, value) in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, value, 1e-5, 2e-6, err_msg=str(path), strict=True)
