"""Each accelerator's implementations, run on the local devices beside the definitions."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant import Recipe, Spec
from jaxquant.arrays.basis import HADAMARD, HADAMARD_DOWN
from jaxquant.transform import products
from tests.helpers import normal, relative_error
from tests.kernels.platforms import convolve, matmul, run_as, stored, training_step

pytestmark = pytest.mark.parametrize(
    "platform", ["cuda"] if jax.default_backend() == "gpu" else ["cuda", "tpu"]
)
# Four roundings to bfloat16, each of about 2**-9: the inputs, scales, weights and result.
BFLOAT16 = 2**-7.5
ZERO_POINTS = Spec("int8", symmetric=False)
RECIPES = [
    *("w8", "w4", "w8a8", "w4a8", "w8a8-static", "fp8", "nf4", "mxfp8", "nvfp4", "q4_k"),
    pytest.param(Recipe(ZERO_POINTS, ZERO_POINTS), id="zero points"),
    pytest.param(Recipe(Spec("int4", group_size=48, symmetric=False)), id="partial group"),
    pytest.param(Recipe(Spec("int3", per_tensor=True)), id="int3"),
    pytest.param(Recipe(Spec("int16")), id="int16"),
]
half = partial(normal, dtype=jnp.bfloat16)


def with_definition(platform, fn, *args):
    return [run_as(each, fn, *args)[0] for each in (platform, None)]


def check(platform, fn, recipe, w, x, tolerance=BFLOAT16):
    apply, q = stored(fn, recipe, platform, w, x)
    actual, expected = with_definition(platform, apply, q, x)
    assert actual.dtype == expected.dtype and relative_error(actual, expected) < tolerance


@pytest.mark.slow_except("w8-*", "int3-*")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_batch_of_matmuls(platform, recipe):
    check(platform, matmul, recipe, half(0, 2, 256, 24), half(1, 2, 5, 256))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["w4", "w8a8"])
def test_float32_keeps_its_precision_if_asked(platform, recipe):
    def fn(w, x):
        return jnp.matmul(x, w[1], precision="highest")

    check(platform, fn, recipe, normal(0, 2, 64, 24), normal(1, 5, 64), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["w4", "w8a8"])
def test_no_rows(platform, recipe):
    check(platform, matmul, recipe, half(0, 64, 24), half(1, 0, 64))


@pytest.mark.slow_except("w8a8-static-(1, 1, 8)*")
@pytest.mark.parametrize(
    ("recipe", "filters", "options"),
    [
        ("w4", (3, 3, 8), {}),
        ("fp8", (3, 2, 4), {"feature_group_count": 2}),
        ("w8a8-static", (3, 3, 8), {"rhs_dilation": (1, 2)}),
        ("w8a8-static", (1, 1, 8), {"padding": "VALID"}),
    ],
    ids=str,
)
def test_windows(platform, recipe, filters, options):
    check(platform, partial(convolve, **options), recipe, half(0, *filters, 6), half(1, 2, 6, 7, 8))


@pytest.mark.slow_except("w8-2-*")
@pytest.mark.parametrize(("recipe", "rows"), [("w8a8", 12), ("w4", 12), ("w8", 2)])
def test_experts_of_one_layer(platform, recipe, rows):
    def fn(w, x):
        return lax.ragged_dot(x, w[1], jnp.array([1, 0, rows - 2]))

    w = half(0, 2, 3, 64, 24) * jnp.array([1, 2, 0.5], jnp.bfloat16)[:, None, None]
    check(platform, fn, recipe, w, half(1, rows, 64))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["w8", "nf4"])
def test_the_gradient_through_stored_weights(platform, recipe):
    x, g = half(1, 2, 5, 128), half(2, 2, 5, 24)
    apply, q = stored(matmul, recipe, platform, half(0, 2, 128, 24), x)
    step = jax.grad(lambda q, x: (apply(q, x) * g).sum(), 1)
    assert relative_error(*with_definition(platform, step, q, x)) < BFLOAT16


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "gradients"), [("w8a8", "int8"), ("fp8", "fp8_e5m2")])
def test_quantized_gradients(platform, preset, gradients):
    step, operands = training_step(preset, gradients), (normal(0, 64, 32), normal(1, 16, 64))
    assert max(map(relative_error, *with_definition(platform, step, *operands))) < 1e-5


@pytest.mark.slow
def test_rotations_keep_float32_and_the_weights_exact_bits(platform):
    def rotations(w, factors):
        exact = HADAMARD_DOWN(w, factors, block=256)
        return *exact, *HADAMARD_DOWN(w, None, block=64), *HADAMARD(w, block=8)

    # The first column's sums are the largest that there can be.
    w = (normal(0, 2, 512, 24) * jnp.exp(normal(1, 2, 512, 24))).at[..., 0].set(2 - 2.0**-15)
    actual, expected = with_definition(platform, rotations, w, jnp.ones((2, 512, 1)))
    np.testing.assert_array_equal(actual[0], expected[0])
    assert max(map(relative_error, actual, expected)) < 5e-7


def collectives(program):
    """Each one's kind, and the dtype and size of its result."""
    pattern = r"= \(?(\w+)\[([\d,]*)\].* (all-\w+|reduce-scatter|collective-permute)\("
    found = re.findall(pattern, program.as_text())
    return [
        (kind, dtype, np.prod([int(n) for n in shape.split(",") if n]))
        for dtype, shape, kind in found
    ]


def sharded_call(platform, recipe, w_spec, x_spec, differentiate=False):
    """Compiles and checks it for four devices, where weights are split as `w_spec` says."""
    if len(jax.devices()) != 4:
        pytest.skip("needs four devices")
    on = partial(NamedSharding, Mesh(jax.devices(), ("a",)))
    w, x = jax.device_put((half(0, 256, 256), half(1, 512, 256)), (on(w_spec), on(x_spec)))
    apply = jq.quantized(matmul, recipe)
    q = jq.repack(jq.convert(apply, w, x), platform)
    fn = jax.grad(lambda q, x: jnp.tanh(apply(q, x) / 16).sum(), 1) if differentiate else apply
    y, program = run_as(platform, fn, q, x, out_shardings=on(x_spec) if x_spec == P("a") else None)
    expected, _ = run_as(platform, fn, *jax.device_put((q, x), jax.devices()[0]))
    assert relative_error(y, expected) < BFLOAT16
    return program


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "split", "differentiate"),
    [("w8", P("a"), True), ("w8a8", P(None, "a"), False), ("w4", P("a"), True)],
    ids=str,
)
def test_weights_split_as_in_fsdp_travel_as_codes(platform, recipe, split, differentiate):
    program = sharded_call(platform, recipe, split, P("a"), differentiate)
    large = [each for each in collectives(program) if each[2] >= 256 * 256 // 4]
    assert large and all(kind == "all-gather" and dtype[0] in "su" for kind, dtype, _ in large)
    assert all(dtype[1:] in ("4", "8") for _, dtype, _ in large)


@pytest.mark.slow_except("w_spec0-*")
@pytest.mark.parametrize(
    ("w_spec", "x_spec", "kinds"), [(P(None, "a"), P(), []), (P("a"), P(None, "a"), ["all-reduce"])]
)
def test_tensor_parallel_weights_stay_put(platform, w_spec, x_spec, kinds):
    program = sharded_call(platform, Recipe(Spec("int4", group_size=32)), w_spec, x_spec)
    assert [kind for kind, *_ in collectives(program)] == kinds


def test_the_product_that_guides_the_compiler_is_not_computed(platform):
    assert sharded_call(platform, "w8", P("a"), P("a")).as_text().count(" dot(") == 1


@pytest.mark.slow
def test_report_says_where_there_is_no_faster_form(platform, monkeypatch):
    def note(fn, recipe, w, x):
        apply = jq.quantized(fn, recipe)
        return jq.report(apply, jq.repack(jq.convert(apply, w, x), platform), x).rows[0].note

    def experts(w, x):
        return lax.ragged_dot(x, w, jnp.array([100, 28]))

    monkeypatch.setattr(products, "platform_of", lambda x: platform)
    w, x, cost = (
        half(0, 2, 64, 8),
        half(1, 128, 64),
        "float operation, plus one pass over the weight",
    )
    assert note(matmul, "w8", w[0], x) == "matmul (float product on the codes)"
    assert note(matmul, "w8a8", w[0], x) == "matmul (8-bit product)"
    assert cost in note(matmul, "w4", w[0], x) and cost in note(experts, "w8", w, x)
    assert cost in note(convolve, "w8", half(0, 3, 3, 8, 8), half(1, 1, 4, 4, 8))
