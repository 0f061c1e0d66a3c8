import jax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from tests.helpers import assert_close, normal

X, W = normal(0, 8, 80), normal(1, 80, 24)


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,), devices=jax.devices("cpu"))


def product(w, x):
    return x @ w


SPLITS = {
    "rows": (product, (P(), P("d")), P("d")),
    "columns": (product, (P(None, "d"), P()), P(None, "d")),
    "depth": (lambda w, x: lax.psum(x @ w, "d"), (P("d"), P(None, "d")), P()),
    "gathered": (lambda w, x: x @ lax.all_gather(w, "d", tiled=True), (P("d"), P("d")), P("d")),
}


@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.parametrize("preset", ["w4a8", "w8"])
def test_shard_map_inside_gives_the_single_device_answer(name, preset):
    body, in_specs, out_specs = SPLITS[name]
    fn = jax.shard_map(body, mesh=make_mesh(), in_specs=in_specs, out_specs=out_specs)
    apply, single = jq.quantized(fn, preset), jq.quantized(product, preset)
    assert_close(apply(jq.convert(apply, W, X), X), single(W, X), 1e-4)
    gradients = [jax.grad(lambda w, f=f: (f(w, X) ** 2).sum())(W) for f in (apply, single)]
    assert_close(*gradients)


@pytest.mark.parametrize("name", SPLITS)
def test_shard_map_over_explicit_axes_with_static_ranges(name):
    body, in_specs, out_specs = SPLITS[name]
    single = jq.quantized(product, "w8a8-static")
    expected = single(W, X, ranges=jq.calibrate(single, W, [X]))
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        apply = jq.quantized(
            jax.shard_map(body, in_specs=in_specs, out_specs=out_specs), single.recipe
        )
        w, x = jax.device_put((W, X), in_specs)
        ranges = jq.calibrate(apply, w, [x])
        assert_close(apply(jq.convert(apply, w, x), x, ranges=ranges), expected)


def test_shard_map_outside_runs_the_tuned_kernel():
    apply = jq.quantized(product, "w4a8")
    stored = jq.convert(apply, W, X)
    f = jax.jit(jax.shard_map(apply, mesh=make_mesh(), in_specs=(P(), P("d")), out_specs=P("d")))
    assert_close(f(stored, X), apply(stored, X))
    assert_close(f(W, X), apply(stored, X))
    assert "jaxquant_" in f.lower(stored, X).as_text()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("specs", [(P(), P("d")), (P(None, "d"), P())], ids=["data", "model"])
def test_sharded_arguments(kind, specs):
    apply = jq.quantized(product, "w4a8")
    expected = apply(W, X)
    with jax.set_mesh(make_mesh(kind)):
        w, x = jax.device_put((W, X), specs)
        assert_close(apply(w, x), expected)
        assert_close(apply(jq.convert(apply, w, x), x), expected)


def test_an_inner_jit_keeps_its_shardings():
    sharding = NamedSharding(make_mesh(), P("d"))
    y = jq.quantized(jax.jit(product, out_shardings=sharding), "w8a8")(W, X)
    assert y.sharding.is_equivalent_to(sharding, 2)
