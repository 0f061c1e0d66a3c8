from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxquant as jq
from tests.helpers import normal
from tests.kernels.products import tuned_and_plain
from tests.ops.cases import in_one_shape, vectors


def with_gradients(x, lower, upper, g, **options):
    y, pull_back = jax.vjp(partial(jq.fake_quant, **options), x, lower, upper)
    return y, *pull_back(g)


@pytest.mark.slow_except("jit")
@pytest.mark.parametrize("traced", [0, 1, 4], ids=["eager", "const", "jit"])
def test_matches_tensorflow_bit_for_bit(traced):
    """`traced` says how many operands are arguments of a jitted call, and not its constants."""
    cases = [
        (name, p, t if traced else in_one_shape(t, -1 if t["min"].ndim else None))
        for name, p, t in vectors("fake_quant")
    ]
    operands = [[t[key] for key in ("x", "min", "max", "g")] for _, _, t in cases]

    def run_all(arguments):
        return [
            with_gradients(
                *given, *own[traced:], bits=p["num_bits"], narrow_range=p["narrow_range"]
            )
            for given, own, (_, p, _) in zip(arguments, operands, cases)
        ]

    each = (jax.jit(run_all) if traced else run_all)([own[:traced] for own in operands])
    for (name, _, t), results in zip(cases, each, strict=True):
        for result, key in zip(results, ("y", "dx", "dmin", "dmax")):
            assert_array_equal(result, t[key], err_msg=f"{name} {key}", strict=True)


@pytest.mark.parametrize(
    ("bounds", "narrow", "expected"),
    [
        ((-0.1, 63.65), False, (0.0, 63.75, 0.25, 0)),
        ((-0.125, 63.625), False, (-0.25, 63.5, 0.25, 1)),
        ((1.0, 255.0), True, (0.0, 254.0, 1.0, 1)),
        ((-256.0, -1.0), False, (-255.0, 0.0, 1.0, 255)),
    ],
)
def test_nudge_makes_zero_a_level(bounds, narrow, expected):
    assert_allclose(jq.nudge(*bounds, narrow_range=narrow), expected, rtol=1e-6)


@pytest.mark.slow_except("False-2")
@pytest.mark.parametrize("bits", [2, 3, 8, 16])
@pytest.mark.parametrize("narrow", [False, True])
def test_rounds_to_the_nearest_of_all_levels(bits, narrow):
    x = jnp.linspace(-2, 3, 300_000)
    lower, upper, scale, _ = jq.nudge(-1.0, 2.0, bits, narrow)
    y = jq.fake_quant(x, -1.0, 2.0, bits, narrow)
    assert len(np.unique(y)) == 2**bits - narrow
    assert abs(y - jnp.clip(x, lower, upper)).max() <= scale / 2 + 1e-6
    assert_array_equal(jq.fake_quant(y, -1.0, 2.0, bits, narrow), y)


def test_gradient_goes_to_the_input_or_the_bound_that_clipped_it():
    x, g = jnp.array([-5.0, 0.0, 1.2, 3.0, 7.0, 8.0]), 2.0 ** jnp.arange(6)
    _, dx, dlower, dupper = with_gradients(x, 0.0, 3.0, g, bits=2)
    assert_array_equal(dx, [0, 2, 4, 8, 0, 0])
    assert (dlower, dupper) == (1, 48)


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_each_channel_has_its_own_range(axis):
    x, g = normal(0, 3, 3, 3), normal(1, 3, 3, 3)
    lower, upper = jnp.array([-0.5, 0.0, -2.0]), jnp.array([1.0, 0.0, 0.25])
    one_by_one = jax.vmap(with_gradients, (axis, 0, 0, axis), (axis, axis, 0, 0))
    together = with_gradients(x, lower, upper, g, channel_axis=axis)
    for a, b in zip(together, one_by_one(x, lower, upper, g)):
        assert_allclose(a, b, atol=1e-6)


def test_zero_range_gives_zeros_and_passes_the_gradient():
    y, dx, dlower, dupper = with_gradients(normal(0, 4), 0.0, 0.0, jnp.ones(4))
    assert not y.any() and dx.all() and dlower == dupper == 0


@pytest.mark.parametrize("bounds", [(1.0, 1.0), (2.0, -1.0), (-3.0, -3.0)])
def test_empty_range_raises_or_if_traced_is_widened(bounds):
    x = normal(0, 9)
    with pytest.raises(ValueError, match=f"lower={bounds[0]:g} and upper={bounds[1]:g}"):
        jq.fake_quant(x, *bounds)
    widened = jq.fake_quant(x, min(*bounds, 0), max(*bounds, 0))
    assert_array_equal(jax.jit(jq.fake_quant)(x, *bounds), widened)


def test_keeps_dtype_and_nan():
    y = jq.fake_quant(jnp.array([jnp.nan, jnp.inf, 1.0], jnp.bfloat16), 0.0, 255.0)
    assert y.dtype == jnp.bfloat16
    assert_array_equal(y.astype(float), [np.nan, 255, 1])


def test_bad_arguments_are_named():
    for bits in (1, 17, 4.0):
        with pytest.raises(ValueError, match=f"bits .* got {bits}"):
            jq.fake_quant(jnp.ones(3), -1.0, 1.0, bits)
    with pytest.raises(ValueError, match=r"shape \(3,\).* got shape \(2,\)"):
        jq.fake_quant(jnp.ones(3), -jnp.ones(2), jnp.ones(2))


@pytest.mark.slow_except("shape0-None")
@pytest.mark.parametrize(
    ("shape", "axis"), [((70_001,), None), ((131, 523), 1), ((3, 7, 3001), 1), ((9001, 3, 5), 1)]
)
def test_tuned_kernels_equal_plain_jax_bit_for_bit(on_cpu, shape, axis):
    upper = 1 + abs(normal(1, *([] if axis is None else [shape[axis]])))
    ties = (jnp.round(normal(0, *shape) * 99) + 0.5) * (upper.ravel()[0] * 1.5 / 255)
    x, g = ties.ravel().at[5].set(jnp.nan).reshape(shape), jnp.round(normal(2, *shape) * 16)
    f = partial(with_gradients, channel_axis=axis or 0)
    for tuned, plain in tuned_and_plain(f, x, -upper / 2, upper, g, kernels=["_Round", "_Route"]):
        assert_array_equal(tuned, plain)
