import copy
import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant.arrays import tiles
from jaxquant.arrays.matrices import Matrices
from tests.helpers import normal, relative_error
from tests.kernels.products import tuned_and_plain

BITS = [2, 3, 4, 5, 6, 7, 8, 16]


def round_trip(w, spec, *axes):
    return jq.dequantize(jq.quantize(w, spec, *axes))


@pytest.mark.slow_except("3", "4")
@pytest.mark.parametrize("bits", BITS)
@settings(max_examples=settings().max_examples // 3)
@given(shape=st.tuples(st.integers(1, 3), st.integers(1, 150), st.integers(1, 40)))
def test_unpack_inverts_pack(bits, shape):
    @jax.jit
    def pack_and_unpack(codes):
        packed = tiles.pack(tiles.to_tiles(codes), bits)
        return packed, tiles.from_tiles(tiles.unpack(packed, bits, shape[1]), shape[2])

    codes = np.random.default_rng(bits).integers(0, 2**bits, shape, np.int32)
    packed, unpacked = pack_and_unpack(codes)
    assert (packed.shape, packed.dtype) == (tiles.packed_shape(shape, bits), np.uint8)
    assert_array_equal(unpacked, codes)


@pytest.mark.slow_except("3", "4")
@pytest.mark.parametrize("bits", BITS)
def test_codes_take_no_spare_bits(bits):
    q = jq.quantize(normal(0, 64, 48), jq.Spec(f"int{bits}", group_size=32))
    assert q.codes.dtype == jnp.uint8
    assert q.nbytes == 64 * 48 * bits // 8 + 2 * 48 * 2
    assert (q.shape, q.dtype) == ((64, 48), jnp.float32)


@pytest.mark.slow_except("*-False-5")
@pytest.mark.parametrize("bits", [2, 5, 8, 16])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("sharing", [{}, {"group_size": 10}, {"per_tensor": True}], ids=str)
def test_error_is_at_most_half_of_each_groups_own_step(bits, symmetric, sharing):
    w = np.array(normal(0, 25, 19) + 1) * np.logspace(-3, 3, 19, dtype="f4")
    w[10:] *= 100
    error = abs(round_trip(w, jq.Spec(f"int{bits}", symmetric=symmetric, **sharing)) - w)
    axis = None if sharing.get("per_tensor") else 0
    for start in range(0, 25, size := sharing.get("group_size", 25)):
        part = w[start : start + size]
        width = part.max(axis, initial=0) - part.min(axis, initial=0)
        step = abs(part).max(axis) / (2 ** (bits - 1) - 1) if symmetric else width / (2**bits - 1)
        assert (error[start : start + size] <= 0.51 * step).all()


@pytest.mark.slow_except("axes3")
@pytest.mark.parametrize("axes", [0, 2, (0, 1), (0, 2), (0, 1, 2)])
def test_scales_are_shared_along_the_contracted_axes_only(axes):
    w = normal(0, 6, 5, 7)
    step = abs(w).max(axes, keepdims=True) / 7
    assert relative_error(round_trip(w, jq.Spec("int4"), axes), jnp.round(w / step) * step) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("symmetric", [True, False])
def test_search_lowers_the_error(symmetric):
    w = normal(0, 256, 32)
    plain, searched = (
        relative_error(
            round_trip(w, jq.Spec("int3", group_size=32, symmetric=symmetric, search=s)), w
        )
        for s in (False, True)
    )
    assert searched < 0.95 * plain


@pytest.mark.slow_except("int8-float16")
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(
    "spec", [jq.Spec("int8"), jq.Spec("int8", group_size=16, search=True)], ids=str
)
def test_zero_tiny_and_huge_columns_keep_their_accuracy(dtype, spec):
    largest = float(jnp.finfo(dtype).max)
    w = (jnp.clip(normal(0, 32, 4), -1, 1) * jnp.array([0, 1e-6, 0.02, largest / 1.01])).astype(
        dtype
    )
    back = round_trip(w, spec)
    assert back.dtype == dtype and not back[:, 0].any()
    assert all(relative_error(back[:, i], w[:, i]) < 0.01 for i in (1, 2, 3))


@pytest.mark.slow
def test_leading_axes_can_be_mapped_and_scanned():
    w, spec = normal(0, 3, 40, 20), jq.Spec("int4", group_size=32)
    expected = jnp.stack([round_trip(layer, spec) for layer in w])
    for q in (jax.vmap(lambda w: jq.quantize(w, spec))(w), jq.quantize(w, spec, 1, stack_axes=0)):
        assert q.shape == w.shape
        assert_array_equal(jq.dequantize(q), expected)
        assert_array_equal(jax.lax.map(jq.dequantize, q), expected)


@pytest.mark.slow_except("(8, 3)-options0-*")
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("options", [{}, {"search": True, "group_size": 4}, {"symmetric": False}])
@pytest.mark.parametrize("shape", [(8, 3), (128, 32), (512, 512)], ids=str)
def test_non_finite_weight_raises(value, cause, options, shape):
    with pytest.raises(ValueError, match=cause):
        jq.quantize(normal(0, *shape).at[5, 1].set(value), jq.Spec("int4", **options))


def test_bad_specs_are_named():
    with pytest.raises(ValueError, match=r"'int9'.*Choose from"):
        jq.Spec("int9")
    with pytest.raises(ValueError, match="nearest is 'int4'"):
        jq.Spec("in4")
    with pytest.raises(ValueError, match=r"group_size .* got 0"):
        jq.Spec("int4", group_size=0)


@pytest.mark.slow_except("int8-True")
@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(
    "spec",
    [jq.Spec("int8"), jq.Spec("int3", group_size=64), jq.Spec("int4", symmetric=False)],
    ids=str,
)
def test_tuned_kernel_gives_the_plain_codes_and_values(on_cpu, spec, stochastic):
    def f(w):
        seed = jnp.uint32(4_000_000_000) if stochastic else None
        matrices = Matrices.quantize(w, spec, seed)
        return matrices, matrices.dequantize()

    w = normal(0, 2, 101, 290).at[0, :, 3].set(0)
    kernels = ["Quantize", "Dequantize"] if spec.symmetric else ["Dequantize"]
    for tuned, plain in tuned_and_plain(f, w, kernels=kernels):
        assert_array_equal(tuned, plain, strict=True)


@pytest.mark.slow_except("nf4-17")
@pytest.mark.parametrize(("name", "columns"), [("nvfp4", 290), ("nf4", 17), ("fp8_e5m2", 37)])
def test_tuned_kernel_dequantizes_float_formats(on_cpu, name, columns):
    q = jq.quantize(normal(0, 40_000 // columns, columns) ** 5, jq.Spec(name))
    ((tuned, plain),) = tuned_and_plain(jq.dequantize, q, kernels=["Dequantize"])
    assert_array_equal(tuned, plain)


@pytest.mark.parametrize("spec", [jq.Spec("nf4"), jq.Spec("int4", symmetric=False)], ids=str)
def test_values_near_the_largest_float_are_right_or_refused(spec):
    w = jnp.clip(normal(0, 32, 4), -1, 1)
    assert relative_error(round_trip(w * 2.0**120, spec), round_trip(w, spec) * 2.0**120) < 1e-6
    with pytest.raises(ValueError, match="too near float32's largest"):
        jq.quantize(w * jnp.finfo(w.dtype).max, spec)


def test_a_cast_of_the_whole_tree_is_right_or_refused():
    q, x = jq.quantize(normal(0, 32, 4), jq.Spec("int4", symmetric=False)), np.eye(32, dtype="f4")
    apply, expected = jq.quantized(lambda w, x: x @ w, "w4"), jq.dequantize(q)
    with jax.enable_x64():
        cast = replace(q, scale=q.scale.astype("f8"), zero_point=q.zero_point.astype("f2"))
        assert relative_error(apply(cast, x), expected) < 1e-6
    with pytest.raises(TypeError, match="have become int8"):
        apply(replace(q, codes=q.codes.astype("i1")), x)


def test_a_stored_weight_can_be_copied_but_is_no_array():
    q = jq.quantize(normal(0, 32, 4), jq.Spec("int8"))
    for copied in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q)):
        assert_array_equal(jq.dequantize(copied), jq.dequantize(q))
    for use in (jnp.asarray, lambda q: np.ones(32) @ q, lambda q: jq.quantize(q, q.spec)):
        with pytest.raises(TypeError, match="is a stored weight"):
            use(q)
