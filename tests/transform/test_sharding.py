import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from tests.helpers import assert_close, normal

X, W = normal(0, 8, 80), normal(1, 80, 24)
GROUPED = jq.Recipe(jq.Spec("int4", group_size=32), jq.Spec("int8", group_size=32))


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


@pytest.mark.slow_except("w8a8-depth")
@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.parametrize("preset", ["w4a8", "w8", "w8a8"])
def test_shard_map_inside_gives_the_single_device_answer(name, preset):
    body, in_specs, out_specs = SPLITS[name]
    fn = jax.shard_map(body, mesh=make_mesh(), in_specs=in_specs, out_specs=out_specs)
    apply, single = jq.quantized(fn, preset), jq.quantized(product, preset)
    assert_close(apply(jq.convert(apply, W, X), X), single(W, X), 1e-4)
    gradients = [jax.grad(lambda w, f=f: (f(w, X) ** 2).sum())(W) for f in (apply, single)]
    assert_close(*gradients)


@pytest.mark.slow_except("gathered")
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


def specs_of(tree):
    return jax.tree.map(lambda part: part.sharding.spec, tree)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "recipe"),
    [(AxisType.Auto, GROUPED), (AxisType.Explicit, GROUPED), (AxisType.Auto, "w4a8")],
)
def test_a_stored_tree_enters_shard_map_by_its_own_specs(kind, recipe):
    def mlp(p, x):
        return x @ p["up"] @ p["down"].T

    apply, mesh = jq.quantized(mlp, recipe), make_mesh(kind)
    params = {"up": normal(2, 80, 256) / 9, "down": normal(3, 24, 256)}
    stored = jq.convert(apply, params, X, sharding=NamedSharding(mesh, P(None, "d")))
    on_device = jax.shard_map(
        lambda p, x: lax.psum(apply(p, x), "d"),
        mesh=mesh,
        in_specs=(specs_of(stored), P()),
        out_specs=P(),
    )
    single = jax.device_put((params, X), mesh.devices[0])
    assert_close(jax.jit(on_device)(stored, np.asarray(X)), apply(*single))
    assert "jaxquant_" in jax.jit(on_device).lower(stored, np.asarray(X)).as_text()


def test_shard_map_outside_can_gather_the_codes():
    apply, mesh, w = jq.quantized(product, "w8a8"), make_mesh(), normal(2, 80, 64)
    stored = jq.convert(apply, w, X, sharding=NamedSharding(mesh, P(None, "d")))

    def on_device(q, x):
        def gather(part):
            is_split = "d" in jax.typeof(part).manual_axis_type.varying
            return lax.all_gather(part, "d", axis=1, tiled=True) if is_split else part

        return apply(jax.tree.map(gather, q), x)

    f = jax.shard_map(on_device, mesh=mesh, in_specs=(specs_of(stored), P("d")), out_specs=P("d"))
    assert_close(jax.jit(f)(stored, np.asarray(X)), apply(w, X))


@pytest.mark.parametrize(
    ("preset", "shape", "spec", "rank", "message"),
    [
        (GROUPED, (64, 16), P("d"), 0, "no block of the weight"),
        ("w8", (16, 56), P(None, "d"), 0, "no block of the weight"),
        ("w8", (64, 16), P("d"), 2, "no block of the weight"),
        (jq.Recipe(jq.Spec("int8"), GROUPED.activations), (64, 16), P("d"), 0, "32 of them share"),
        ("w8a8", (64, 16), P("d"), 0, "whole groups and blocks"),
    ],
    ids=["cut group", "cut tile", "whole adapter", "cut group of inputs", "cut rotation"],
)
def test_shard_map_outside_refuses_what_one_device_would_not_compute(
    preset, shape, spec, rank, message
):
    apply, mesh, x = jq.quantized(product, preset), make_mesh(), normal(0, 2, shape[0])
    stored = jq.convert(apply, normal(1, *shape), x, sharding=NamedSharding(mesh, spec))
    if rank:
        stored = jq.lora.attach(stored, jq.lora.init(stored, jax.random.key(0), rank))
    specs = (
        jax.tree.map(lambda a: a.sharding.spec if a.ndim == 4 else P(), stored),
        P(None, spec[0]),
    )
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jax.shard_map(apply, mesh=mesh, in_specs=specs, out_specs=P("d")), stored, x)


def test_an_inner_jit_keeps_its_shardings():
    sharding = NamedSharding(make_mesh(), P("d"))
    y = jq.quantized(jax.jit(product, out_shardings=sharding), "w8a8")(W, X)
    assert y.sharding.is_equivalent_to(sharding, 2)
