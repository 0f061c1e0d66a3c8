from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant import Spec
from jaxquant.arrays.basis import Basis
from jaxquant.kernels.cuda import grouped, rotating
from jaxquant.kernels.cuda.products import IMPLEMENTATIONS
from jaxquant.kernels.operands import After, Before, Operands, Settings
from jaxquant.kernels.product import PRODUCT
from jaxquant.recipe import PRESETS
from tests.helpers import normal, relative_error
from tests.kernels.platforms import bfloat16, matmul, stored


@pytest.mark.slow_except("512-256")
@pytest.mark.parametrize(("depth", "block"), [(512, 256), (4608, 256), (1024, 32)])
def test_each_row_gets_its_nearest_levels(interpret, depth, block):
    x, scale = normal(0, 2, 2, depth, dtype=jnp.bfloat16), normal(1, 2, depth, dtype=jnp.bfloat16)
    run = jax.jit(partial(rotating.rotate_and_round, block=block, interpret=interpret))
    (levels, steps), exact = run(x, scale), np.asarray(Basis(scale, block=block).inputs(x))
    np.testing.assert_allclose(steps, abs(exact).max(2) / 127, rtol=1e-6)
    assert abs(levels - exact / steps[..., None]).max() < 0.5001


def test_nan_and_zeros_stay_in_their_rows(interpret):
    x = jnp.ones((1, 3, 512), jnp.bfloat16).at[0, 0, 300].set(jnp.nan).at[0, 1].set(0)
    levels, steps = rotating.rotate_and_round(x, x[:, 2], 256, interpret)
    assert np.isnan(steps[0]).tolist() == [True, False, False] and not levels[0, 1].any()


@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((1, 0, 512), Spec("int8")),
        ((1, 8, 768), Spec("int8")),
        ((1, 8, 32768), Spec("int8")),
        ((1, 8, 512), Spec("int8", symmetric=False)),
        ((1, 8, 512), Spec("fp8_e4m3")),
    ],
    ids=str,
)
def test_other_inputs_are_left_to_xla(shape, spec):
    assert not rotating.takes(shape, spec)


@pytest.mark.parametrize("depth", [2048, 14336])
def test_on_an_h100_nothing_is_copied_or_spilled(assemble, depth):
    run = partial(rotating.rotate_and_round, block=256)
    assert assemble(run, bfloat16(1, 256, depth), bfloat16(1, depth)) < 4096


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "module", "name"),
    [("w8a8", rotating, "rotate_and_round"), ("nf4", grouped, "multiply")],
)
def test_the_switch_puts_a_kernel_in_a_whole_product(monkeypatch, interpret, preset, module, name):
    w, x = normal(0, 512, 128, dtype=jnp.bfloat16), normal(1, 2, 3, 512, dtype=jnp.bfloat16)
    _, q = stored(matmul, preset, "cuda", w, x)
    before, after = Before(basis=q.flat_basis()), After(shift=normal(2, 2, 128))
    operands = Operands(x, q.matrices(), jnp.zeros(2, jnp.int32), before, after)
    settings = Settings(activations=PRESETS[preset].activations, operand_dtype=x.dtype)
    monkeypatch.setenv("JAXQUANT_KERNEL", "mosaic")
    monkeypatch.setattr(module, name, partial(getattr(module, name), interpret=interpret))
    chosen = next(each for each in IMPLEMENTATIONS if each.accepts(operands, settings))
    runs = (jax.jit(run, static_argnums=1) for run in (chosen.run, PRODUCT.definition))
    assert chosen.name.startswith("mosaic")
    assert relative_error(*(run(operands, settings) for run in runs)) < 2**-8
