import functools
import platform
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant import Spec
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.rounding import Grid, grid_for_range
from jaxquant.kernels import matmul
from jaxquant.kernels.cpu import isa
from jaxquant.kernels.cpu.sweep import Sweep
from jaxquant.native import compiler
from jaxquant.native.kernel import Kernel
from tests.helpers import normal, relative_error
from tests.kernels.products import FIRST, by_definition, quantize

A8, W4, W8 = Spec("int8", group_size=32), Spec("int4", group_size=32, search=True), Spec("int8")


def tuned(x, weights, activations, precise=False, index=(0,)):
    """Lowers anew, since the instruction set is no part of a cache's key."""
    operands = x, weights, np.array(index, np.int32)
    lowered = jax.jit(lambda *args: matmul(*args, activations, precise)).lower(*operands)
    assert "Matmul_" in lowered.as_text()
    return lowered.compile()(*operands)


@functools.cache
def case(spec, activations, rows, depth, columns):
    """Inputs, weights and the definition's result, which every instruction set shares."""
    x, weights = normal(0, 3, rows, depth), quantize(normal(1, 2, depth, columns), spec)
    chosen = jax.tree.map(lambda part: np.asarray(part)[[1, 0, 1]], weights)
    return x, weights, by_definition(x, chosen, activations)


@pytest.mark.slow_except("*-int4 g32-int8 g32")
@pytest.mark.parametrize(
    ("spec", "activations"),
    [
        (W4, A8),
        (W8, A8),
        (W4, None),
        (W8, None),
        (Spec("int8", per_tensor=True), Spec("int8")),
        (Spec("int3", group_size=64, symmetric=False), Spec("int4", group_size=96)),
        (Spec("int6", group_size=48), A8),
        (Spec("mxfp4"), A8),
        (Spec("nvfp4"), None),
        (Spec("nf4", group_size=64), None),
    ],
    ids=str,
)
def test_matches_plain_jax(instruction_set, spec, activations):
    for sizes in [(1, 1, 1), (15, 331, 53), (2, 64, 7), (135, 1600, 32)]:
        x, weights, expected = case(spec, activations, *sizes)
        y = tuned(x, weights, activations, index=[1, 0, 1])
        assert relative_error(y, expected) < (1e-6 if activations else 5e-5)


@pytest.mark.slow_except("avx2" if "avx2" in isa.available() else "portable")
def test_neighbouring_large_codes_do_not_saturate(instruction_set):
    rng, depth = np.random.default_rng(0), 520
    # From rows in which every pair is too large for 16 bits, through the limit, to none at all.
    constant = np.repeat([[127], [-127], [65], [-65], [64], [-64], [0]], depth, 1)
    x = np.concatenate([constant, rng.integers(-127, 128, (6, depth))])
    x[:, -1] = 127
    w = np.concatenate([np.full((depth, 2), [127, -127]), rng.integers(-127, 128, (depth, 17))], 1)
    w[0] = 127
    # Rotating twice changes nothing, so the kernel rounds these very codes.
    basis, weights = Basis(block=8), quantize(w[None].astype("f4"), W8)
    y = jax.jit(lambda x: matmul(basis.inputs(x), weights, FIRST, W8, basis=basis))(x[None])
    # Both scales are one, to float32's precision.
    np.testing.assert_allclose(y[0], x @ w, rtol=5e-7)


@pytest.mark.slow_except("fp8*")
@pytest.mark.parametrize(
    ("spec", "activations"),
    [
        (Spec("fp8_e4m3"), Spec("fp8_e4m3")),
        (Spec("int16", symmetric=False), None),
        (Spec("int4", group_size=8), Spec("int8", symmetric=False)),
    ],
    ids=str,
)
def test_other_formats_multiply_as_floats(spec, activations):
    for rows, depth, columns in [(1, 1, 1), (203, 523, 37)]:
        x, weights = normal(0, 2, rows, depth), quantize(normal(1, 2, depth, columns), spec)
        lowered = jax.jit(lambda x, w: matmul(x, w, np.arange(2), activations)).lower(x, weights)
        assert "FloatMatmul" in lowered.as_text()
        expected = by_definition(x, weights.take(np.array([1, 0])), activations, True)
        assert relative_error(tuned(x, weights, activations, index=[1, 0]), expected) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mxfp8", "fp8_e5m2"])
def test_every_finite_8_bit_float_is_exact(name):
    spec = Spec(name)
    levels = spec.levels.decode(jnp.arange(256), 0)
    w = jnp.stack([jnp.nan_to_num(levels, posinf=0, neginf=0), jnp.full(256, spec.levels.largest)])
    weights = quantize(w[None], spec)
    y = tuned(jnp.eye(2)[None], weights, None)
    np.testing.assert_array_equal(y, weights.dequantize())
    assert len(np.unique(y)) > 240


@pytest.mark.slow
def test_float16_scales_and_float_zero_points_of_other_checkpoints():
    ours = quantize(normal(1, 1, 96, 40) / 999, Spec("int4", group_size=32, symmetric=False))
    weights = replace(ours, scale=ours.scale.astype("f2"), zero_point=ours.zero_point + 0.3)
    x = normal(0, 1, 5, 96)
    assert relative_error(tuned(x, weights, A8), by_definition(x, weights, A8, True)) < 1e-6


@pytest.mark.slow_except("portable-int8")
@pytest.mark.parametrize("spec", [W4, W8], ids=str)
def test_precise_keeps_float32s_precision(instruction_set, spec):
    x, weights = normal(0, 1, 5, 200), quantize(normal(1, 1, 200, 20), spec)
    expected = np.asarray(x, "f8") @ np.asarray(weights.dequantize(), "f8")
    assert relative_error(tuned(x, weights, None, precise=True), expected) < 5e-7


@pytest.mark.slow_except("*-int8 g32-int8")
@pytest.mark.parametrize("spec", [W4, W8], ids=str)
@pytest.mark.parametrize("activations", [A8, None], ids=str)
def test_extreme_codes_do_not_saturate_and_bad_rows_stay_apart(instruction_set, spec, activations):
    weights = quantize(jnp.ones((1, 256, 2)).at[..., 1].set(-1).at[:, ::32].multiply(-1.1), spec)
    x = jnp.ones((1, 5, 256)) * jnp.array([1, -1, 0, 1, 1.0])[:, None]
    x = x.at[0, 3, 7].set(jnp.nan).at[0, 4, 250].set(jnp.inf)
    y = tuned(x, weights, activations)[0]
    assert relative_error(y[:3], (x @ weights.dequantize())[0, :3]) < 1e-5
    assert jnp.isnan(y[3]).all() and not jnp.isfinite(y[4]).any()


@pytest.mark.slow_except("neon-*")
@pytest.mark.parametrize(
    ("name", "architecture", "multiply", "look_up"),
    [
        ("avx512-vnni", "x86_64", "vpdpbusd\t%zmm", "vpshufb"),
        ("avx-vnni", "x86_64", "{vex}\tvpdpbusd", "vpshufb"),
        ("avx2", "x86_64", "vpmaddubsw", "vpshufb"),
        ("neon", "aarch64", "sdot", "tbl"),
    ],
)
def test_each_instruction_set_compiles(monkeypatch, name, architecture, multiply, look_up):
    if architecture == "x86_64" != platform.machine():
        pytest.skip("only an x86 build of LLVM reads x86 assembly")
    (chosen,) = (each for each in isa.ALL if each.name == name)
    monkeypatch.setattr(isa, "current", lambda: chosen)
    called = []

    def record(kernel, results, *operands):
        called.append(kernel)
        return [jnp.zeros(result.shape, result.dtype) for result in results]

    monkeypatch.setattr(Kernel, "call", record)
    machine = compiler.machine(chosen.features, f"{architecture}-unknown-linux-gnu")
    for spec, expected in ((W4, multiply), (Spec("mxfp4"), look_up)):
        f = jax.jit(lambda x, weights: matmul(x, weights, FIRST, A8))
        f.lower(normal(0, 1, 1, 64), quantize(normal(0, 1, 64, 16), spec))
        assert expected in machine.emit_assembly(
            compiler.optimize(Sweep(called.pop().product).write, machine)
        )


@pytest.mark.slow_except("portable-int8 asym-int8")
@pytest.mark.parametrize("spec", [W8, Spec("int4", group_size=32, symmetric=False)], ids=str)
@pytest.mark.parametrize("activations", [Spec("int8", symmetric=False), Spec("int4")], ids=str)
def test_static_grids_clip_and_keep_their_zero_point(instruction_set, spec, activations):
    x, weights = (
        normal(0, 2, 7, 300).at[1, 2, 280].set(jnp.nan),
        quantize(normal(1, 2, 300, 37), spec),
    )
    grid = grid_for_range(jnp.array([-0.5, 0.0]), jnp.array([2.0, 1.0]), activations)
    table = jnp.stack(jnp.broadcast_arrays(*grid), axis=1)
    expected = (
        jax.vmap(lambda x, row: Grid(*row).round(x, activations))(x, table) @ weights.dequantize()
    )
    y = jax.jit(lambda x: matmul(x, weights, np.arange(2), activations, grid=Grid(*table.T)))(x)
    for result in (y, by_definition(x, weights, activations, False, Grid(*table.T))):
        assert (jnp.isnan(result) == jnp.isnan(expected)).all()
        assert relative_error(jnp.nan_to_num(result), jnp.nan_to_num(expected)) < 1e-5
