import platform
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant import Spec
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.rounding import Grid, grid_for_range
from jaxquant.kernels import plain
from jaxquant.kernels.cpu import choose_matmul, isa
from jaxquant.native import compiler
from tests.helpers import normal, relative_error

A8, W4, W8 = Spec("int8", group_size=32), Spec("int4", group_size=32, search=True), Spec("int8")

quantize = jax.jit(Matrices.quantize, static_argnums=1)
reference = jax.jit(plain.matmul, static_argnums=(2, 3))


def tuned(x, weights, activations, precise=False, index=(0,)):
    kernel = choose_matmul(weights, activations, precise)
    return jax.jit(kernel)(x, weights, np.array(index, np.int32), np.zeros((len(index), 0), "f4"))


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
        (Spec("fp8_e4m3"), Spec("fp8_e4m3")),
        (W8, Spec("int8", symmetric=False)),
    ],
    ids=str,
)
def test_matches_plain_jax(instruction_set, spec, activations):
    if spec.format == "fp8_e4m3" and not isa.current().float_dot:
        pytest.skip("this instruction set leaves 8-bit floats to XLA")
    for rows, depth, columns in [(1, 1, 1), (15, 331, 53), (2, 64, 7), (135, 1600, 32)]:
        x, weights = normal(0, 3, rows, depth), quantize(normal(1, 2, depth, columns), spec)
        index = np.array([1, 0, 1])
        expected = reference(x, weights.take(index), activations, False)
        y = tuned(x, weights, activations, index=index)
        assert relative_error(y, expected) < (1e-6 if activations else 5e-5)


@pytest.mark.parametrize("name", ["mxfp8", "fp8_e5m2"])
def test_every_finite_8_bit_float_is_exact(name):
    spec = Spec(name)
    levels = spec.levels.decode(jnp.arange(256), 0)
    w = jnp.stack([jnp.nan_to_num(levels, posinf=0, neginf=0), jnp.full(256, spec.levels.largest)])
    weights = quantize(w[None], spec)
    y = tuned(jnp.eye(2)[None], weights, None)
    np.testing.assert_array_equal(y, weights.dequantize())
    assert len(np.unique(y)) > 240


def test_float16_scales_and_float_zero_points_of_other_checkpoints():
    ours = quantize(normal(1, 1, 96, 40) / 999, Spec("int4", group_size=32, symmetric=False))
    weights = replace(ours, scale=ours.scale.astype("f2"), zero_point=ours.zero_point + 0.3)
    x = normal(0, 1, 5, 96)
    assert relative_error(tuned(x, weights, A8), reference(x, weights, A8, True)) < 1e-6


@pytest.mark.parametrize("spec", [W4, W8], ids=str)
def test_precise_keeps_float32s_precision(instruction_set, spec):
    x, weights = normal(0, 1, 5, 200), quantize(normal(1, 1, 200, 20), spec)
    expected = np.asarray(x, "f8") @ np.asarray(weights.dequantize(), "f8")
    assert relative_error(tuned(x, weights, None, precise=True), expected) < 5e-7


@pytest.mark.parametrize("spec", [W4, W8], ids=str)
@pytest.mark.parametrize("activations", [A8, None], ids=str)
def test_extreme_codes_do_not_saturate_and_bad_rows_stay_apart(instruction_set, spec, activations):
    weights = quantize(jnp.ones((1, 256, 2)).at[..., 1].set(-1).at[:, ::32].multiply(-1.1), spec)
    x = jnp.ones((1, 5, 256)) * jnp.array([1, -1, 0, 1, 1.0])[:, None]
    x = x.at[0, 3, 7].set(jnp.nan).at[0, 4, 250].set(jnp.inf)
    y = tuned(x, weights, activations)[0]
    assert relative_error(y[:3], (x @ weights.dequantize())[0, :3]) < 1e-5
    assert jnp.isnan(y[3]).all() and not jnp.isfinite(y[4]).any()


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
    machine = compiler.machine(chosen.features, f"{architecture}-unknown-linux-gnu")
    for spec, expected in ((W4, multiply), (Spec("mxfp4"), look_up)):
        kernel = choose_matmul(quantize(normal(0, 1, 64, 16), spec), A8, False)
        assert expected in machine.emit_assembly(compiler.optimize(kernel.write, machine))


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
    y = jax.jit(choose_matmul(weights, activations, False, True))(x, weights, jnp.arange(2), table)
    for result in (y, reference(x, weights, activations, False, Grid(*table.T))):
        assert (jnp.isnan(result) == jnp.isnan(expected)).all()
        assert relative_error(jnp.nan_to_num(result), jnp.nan_to_num(expected)) < 1e-5
