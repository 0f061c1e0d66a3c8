import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxquant as jq
from tests.helpers import assert_close, normal
from tests.ops.cases import vectors

X, W = normal(0, 8, 32), normal(1, 32, 32)
SYMMETRIC = jq.Recipe(jq.Spec("int8"), jq.Spec("int8"), static=True)
APPLY = jq.quantized(lambda w, x: x @ w, SYMMETRIC)


def uppers(peaks, *method, **options):
    observed, ranges = jq.observe(APPLY, *method, **options), None
    for step, peak in enumerate(peaks):
        _, ranges = observed(W, jnp.zeros((1, 32)).at[0, 3].set(peak * (-1) ** step), ranges=ranges)
        yield float(ranges["weight:matmul"].upper)


@pytest.mark.slow
def test_moving_average_matches_paddle():
    for name, p, t in vectors("observers"):
        assert_allclose(
            list(uppers(t["batch_max_abs"], decay=p["rate"])), t["scale"], 1e-5, err_msg=name
        )


@pytest.mark.parametrize(
    ("method", "expected"),
    [("moving_average", [3, 7, 25 / 7, 2.2]), ("min_max", [3, 9, 9, 9]), ("window", [3, 9, 9, 1])],
)
def test_methods(method, expected):
    assert_allclose(list(uppers([3, 9, 1, 1], method, decay=0.5, window=2)), expected, 1e-6)


def test_a_batch_of_nan_moves_no_range():
    _, ranges = jq.observe(APPLY)(W, X)
    assert_close(jq.observe(APPLY)(W, X * jnp.nan, ranges=ranges)[1], ranges, 0)


def test_the_call_uses_the_ranges_it_returns_and_masks_set_none():
    y, ranges = jq.observe(APPLY)(W, X.at[0, :2].set(jnp.array([-1e9, -jnp.inf])))
    assert ranges["weight:matmul"].upper == abs(X.at[0, :2].set(0)).max()
    assert_close(y[1:], APPLY(jq.convert(APPLY, W, X), X[1:], ranges=ranges))


def test_stacked_layers_get_a_range_each_and_a_reused_one_gets_the_widest():
    def fn(p, x):
        x = lax.scan(lambda x, w: (x * 2, x @ w), x, p["stack"])[0]
        x = lax.while_loop(
            lambda c: (c[1] @ p["test"])[0, 0] * 0 + c[0] < 2,
            lambda c: (c[0] + 1, jax.checkpoint(lambda x: x * 2 + 0 * x @ p["loop"])(c[1])),
            (0, x),
        )[1]
        return lax.cond(x[0, 0] == x[0, 0], lambda: x @ p["taken"], lambda: x @ p["skipped"])

    params = {"stack": jnp.stack([W] * 3)} | dict.fromkeys(["loop", "test", "taken", "skipped"], W)
    params["loop"] = W * 0
    _, ranges = jq.observe(jq.quantized(fn, SYMMETRIC))(params, X)
    found = {
        name.removesuffix(":matmul"): (r.upper / abs(X).max()).tolist()
        for name, r in ranges.items()
    }
    assert found == {"stack": [1, 2, 4], "loop": 0, "test": 32, "taken": 32, "skipped": 0}


@pytest.mark.slow_except("outside")
@pytest.mark.parametrize("where", ["outside", "inside", "vmap"])
def test_devices_agree_with_one(where):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,), devices=jax.devices("cpu"))

    def split(f, out_specs):
        return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=(P(), P("d")), out_specs=out_specs))

    observed = {
        "outside": split(jq.observe(APPLY), (P("d"), P())),
        "inside": jq.observe(jq.quantized(split(APPLY.fn, P("d")), SYMMETRIC)),
        "vmap": jax.vmap(jq.observe(APPLY, axis_name="b"), (None, 0), (0, None), axis_name="b"),
    }[where]
    assert_close(observed(W, X), jq.observe(APPLY)(W, X))
    gradients = [
        jax.grad(lambda w, f=f: (f(w, X)[0] ** 2).sum())(W) for f in (observed, jq.observe(APPLY))
    ]
    assert_close(*gradients)


def test_quantization_turns_on_without_compiling_again():
    @jax.jit
    def step(count):
        return jq.observe(APPLY)(W, X, quantize=count >= 2)

    (off, ranges), (on, _) = step(1), step(2)
    assert step._cache_size() == 1
    assert_close(off, X @ W)
    assert_close(on, APPLY(W, X, ranges=ranges))
    gradient = jax.grad(lambda w: APPLY(w, X, ranges=ranges, quantize=np.False_).sum())(W)
    assert_close(gradient, jax.grad(lambda w: (X @ w).sum())(W))


def test_missing_or_foreign_ranges_are_named():
    _, ranges = jq.observe(APPLY)(W, X)
    with pytest.raises(ValueError, match=r"'weight:matmul'.*no ranges"):
        APPLY(W, X)
    with pytest.raises(ValueError, match=r"no 'weight:matmul'.*another model"):
        jq.observe(APPLY)(W, X, ranges={"other:matmul": ranges["weight:matmul"]})
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        APPLY(W, X, ranges=jax.tree.map(lambda r: jnp.stack([r, r]), ranges))
