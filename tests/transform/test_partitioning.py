"""Programs that XLA spreads over devices, from the shardings of their arguments."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from tests.helpers import assert_close, normal

# The specs of the two weights, and of the batch.
PLANS = {
    "tensor": ({"up": P(None, ("d", "m")), "down": P(("m", "d"))}, P()),
    "full": ({"up": P(("d", "m")), "down": P(None, ("d", "m"))}, P(("d", "m"))),
    "mixed": ({"up": P("d", "m"), "down": P("m", "d")}, P("d")),
}
# A GPU's last bits could round an activation to another code than the mesh does.
pytestmark = pytest.mark.usefixtures("on_cpu")


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("d", "m"), axis_types=(kind,) * 2, devices=jax.devices("cpu"))


def host(seed, *shape):
    return np.asarray(normal(seed, *shape)) / 8


def mlp(params, x):
    spec = jax.typeof(x).sharding.spec
    options = {"out_sharding": spec} if jax.sharding.get_abstract_mesh().explicit_axes else {}
    return jnp.matmul(jnp.tanh(x @ params["up"]), params["down"], **options)


def moved(compiled):
    """The most elements of each dtype that one collective returns."""
    sizes, operations = {}, "all-gather|all-to-all|all-reduce|collective-permute"
    for result in re.findall(rf"= (.*?) (?:{operations})(?:-start)?\(", compiled.as_text()):
        for dtype, shape in re.findall(r"(\w+)\[([\d,]+)\]", result):
            sizes[dtype] = max(sizes.get(dtype, 0), math.prod(map(int, shape.split(","))))
    return sizes


def assert_same(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, e)


def share(x):
    """How much of an array each device holds."""
    return x.addressable_shards[0].data.size / x.size


def with_gradient(apply, argnums):
    def run(params, x):
        def loss(params, x):
            y = apply(params, x)
            return (y**2).sum(), y

        return jax.grad(loss, argnums, has_aux=True)(params, x)

    return jax.jit(run)


X, PARAMS = host(0, 4, 128), {"up": host(1, 128, 256), "down": host(2, 256, 128)}
# As `w4a8`, without the search for scales, which is slow to compile.
APPLY = jq.quantized(mlp, jq.Recipe(jq.Spec("int4", group_size=32), jq.Spec("int8", group_size=32)))
INFER, TRAIN = with_gradient(APPLY, 1), with_gradient(APPLY, 0)


@pytest.mark.slow_except("*-tensor")
@pytest.mark.parametrize(
    ("kind", "plan"),
    [(AxisType.Auto, "tensor"), (AxisType.Auto, "full"), (AxisType.Explicit, "mixed")],
)
def test_each_device_runs_the_kernel_on_codes_and_matches_one_device(kind, plan):
    single = jq.convert(APPLY, PARAMS, X)
    with jax.set_mesh(make_mesh(kind)):
        params, x = jax.device_put((PARAMS, X), PLANS[plan])
        stored = jq.convert(APPLY, params, x)
        compiled = INFER.lower(stored, x).compile()
        results = compiled(stored, x)
    assert_same(stored, single)
    for name, q in stored.items():
        assert share(q.codes) == share(q.scale) == share(params[name])
    assert_close(results, INFER(single, X))
    assert "jaxquant_Matmul" in compiled.as_text()
    # Activations and scales are far smaller than a quarter of a weight.
    assert moved(compiled).get("f32", 0) <= 128 * 256 // 32
    assert ("u8" in moved(compiled)) == (plan != "tensor")


@pytest.mark.slow_except("*-mixed")
@pytest.mark.parametrize(
    ("kind", "plan"),
    [(AxisType.Auto, "full"), (AxisType.Explicit, "mixed")],
)
def test_training_matches_one_device(kind, plan):
    with jax.set_mesh(make_mesh(kind)):
        results = TRAIN(*jax.device_put((PARAMS, X), PLANS[plan]))
    assert_close(results, TRAIN(PARAMS, X))


@pytest.mark.slow_except("rows")
@pytest.mark.parametrize(
    ("recipe", "depth", "gathers_codes"),
    [
        (jq.Recipe(jq.Spec("int4", group_size=32)), 160, True),
        (jq.Recipe(jq.Spec("int8"), jq.Spec("int8", group_size=32)), 160, True),
        ("w8a8", 100, True),
        ("w8a8", 160, False),
        (jq.Recipe(jq.Spec("int8"), jq.Spec("int8", symmetric=False)), 160, True),
        ("w8a8-static", 160, False),
    ],
    ids=["weights", "inputs", "quads", "rows", "lopsided rows", "static"],
)
def test_a_boundary_among_values_that_share_a_scale(recipe, depth, gathers_codes):
    apply, w, x = jq.quantized(lambda w, x: x @ w, recipe), host(1, depth, 24), host(0, 4, depth)
    ranges = None
    if apply.recipe.static:
        ranges = {name: jq.Range(-0.3, 0.4, 1.0) for name in jq.observe(apply)(w, x)[1]}
    expected = apply(jq.convert(apply, w, x), x, ranges=ranges)
    with jax.set_mesh(make_mesh()):
        w, x = jax.device_put((w, x), (P(("d", "m")), P(None, ("d", "m"))))
        stored = jq.convert(apply, w, x)
        compiled = jax.jit(apply).lower(stored, x, ranges=ranges).compile()
        assert_close(compiled(stored, x, ranges=ranges), expected)
    is_split = share(stored.codes) < 1
    assert ("u8" in moved(compiled)) == (gathers_codes and is_split)
    assert is_split == (depth == 160)


def test_experts_stay_on_their_devices():
    apply = jq.quantized(lambda w, x: jnp.einsum("emk,ekn->emn", x, w), "w8a8")
    w, x = host(1, 8, 32, 16), host(0, 8, 2, 32)
    sharding = NamedSharding(make_mesh(), P(("d", "m")))
    operands = jq.convert(apply, w, x, sharding=sharding), jax.device_put(x, sharding)
    compiled = jax.jit(apply).lower(*operands).compile()
    assert_close(compiled(*operands), apply(w, x))
    assert not moved(compiled)


# Otherwise a kernel keeps 16 bits of its inputs, and a last bit of `tanh` moves those.
@pytest.mark.slow
@jax.default_matmul_precision("highest")
def test_a_scan_gathers_one_layers_codes_at_a_time_and_a_lookup_only_rows():
    def model(params, tokens):
        spec = P("d") if jax.sharding.get_abstract_mesh().explicit_axes else None
        x = params["table"].at[tokens].get(out_sharding=spec)
        return lax.scan(lambda x, layer: (x + mlp(layer, x), None), x, params["layers"])[0]

    layers = {"up": host(1, 3, 64, 64), "down": host(2, 3, 64, 64)}
    params, tokens = {"table": host(0, 256, 64), "layers": layers}, np.array([3, 250, 77, 128])
    apply, mesh = jq.quantized(model, "w8"), make_mesh(AxisType.Explicit)
    shardings = {"table": NamedSharding(mesh, P("m")), "layers": NamedSharding(mesh, P(None, "d"))}
    expected = apply(jq.convert(apply, params, tokens), tokens)
    with jax.set_mesh(mesh):
        split = jax.device_put(tokens, P("d"))
        stored = jq.convert(apply, params, split, sharding=shardings)
        compiled = jax.jit(apply).lower(stored, split).compile()
        assert_close(compiled(stored, split), expected)
        assert_close(apply(jax.device_put(params, shardings), split), expected, 3e-4)
    assert moved(compiled)["u8"] == 64 * 64
    assert moved(compiled).get("f32", 0) <= 256


@pytest.mark.slow
def test_static_and_learned_ranges_over_explicit_axes():
    weights = jq.Spec("int4", group_size=32, learn="step")
    recipe = jq.Recipe(weights, jq.Spec("int8"), static=True)
    apply = jq.quantized(lambda w, x: x @ w, recipe)

    def journey(w, x):
        ranges = jq.calibrate(apply, w, [x])
        return ranges, jax.tree.leaves(jq.convert(apply, w, x, ranges=ranges))

    expected = journey(PARAMS["up"], X)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        ranges, parts = journey(*jax.device_put((PARAMS["up"], X), (P(None, "m"), P("d"))))
    assert_close((ranges, parts), expected)
    assert {share(part) for part in parts} == {1 / 2}


@pytest.mark.slow
def test_quantize_tree_takes_shardings_for_float_and_stored_trees():
    mesh = make_mesh(AxisType.Explicit)
    columns, channels = NamedSharding(mesh, P(None, "m")), NamedSharding(mesh, P(None, None, "d"))
    params = {
        "conv": {"kernel": host(0, 3, 3, 8, 32)},
        "dense": {"kernel": host(1, 8, 32), "bias": host(2, 32), "name": "text"},
        "odd": {"kernel": host(3, 8, 40)},
    }
    shardings = {"conv": channels, "dense": columns, "odd": {"kernel": columns}}
    single = jq.quantize_tree(params, "w8")
    for given in params, single:
        stored = jq.quantize_tree(given, "w8", sharding=shardings)
        assert_same(stored, single)
        assert stored["dense"]["bias"].sharding == NamedSharding(mesh, P())
        kernels = {name: layer["kernel"] for name, layer in stored.items()}
        # Three tiles cannot be halved.
        assert [share(q.codes) for q in kernels.values()] == [1 / 2, 1 / 2, 1]
    for name, wanted in ("conv", channels), ("dense", columns), ("odd", columns):
        assert jq.dequantize(kernels[name]).sharding.is_equivalent_to(wanted, kernels[name].ndim)


def test_a_sharding_holds_under_jit():
    rows = NamedSharding(make_mesh(), P("d"))
    assert share(jax.jit(lambda w: jq.quantize_tree(w, "w8", sharding=rows))(X.T).codes) == 1 / 2


def test_wrong_shardings_are_refused():
    with pytest.raises(TypeError, match="must hold NamedSharding"):
        jq.quantize_tree(PARAMS, "w8", sharding=P("d"))
    with pytest.raises(ValueError, match="more axes"):
        too_long = NamedSharding(make_mesh(), P(None, None, "d"))
        jq.quantize_tree(jq.quantize_tree(X, "w8"), "w8", sharding=too_long)
