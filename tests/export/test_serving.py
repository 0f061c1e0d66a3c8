"""`jax.export` of quantized calls: symbolic shapes, and serialized programs."""

import dataclasses
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.recipe import PRESETS
from tests.export.models import random_params
from tests.helpers import assert_close, normal


class Model(nn.Module):
    @nn.compact
    def __call__(self, ids):
        table = nn.Embed(40, 64)
        x = nn.relu(nn.Conv(64, (3,))(table(ids)))
        x = nn.max_pool(x + nn.Dense(64)(x), (2,), padding="SAME")
        x = nn.relu(nn.Conv(32, (1,), feature_group_count=2)(x))
        x = nn.Dense(64)(nn.gelu(nn.Dense(32)(nn.RMSNorm()(x))))
        return table.attend(x)


IDS = jnp.arange(15).reshape(3, 5)


def restored_program(apply, stored, ranges):
    any_ids = jax.export.symbolic_args_specs(IDS, "batch, length")
    program = jax.export.export(jax.jit(apply))(stored, any_ids, ranges=ranges)
    return jax.export.deserialize(program.serialize())


@pytest.mark.slow_except("w4a8", "fp8")
@pytest.mark.parametrize("recipe", [name for name in PRESETS if not PRESETS[name].static])
def test_every_preset_serializes_with_symbolic_shapes(recipe):
    apply, params = jq.quantized(Model().apply, recipe), random_params(Model(), IDS)
    stored = jax.eval_shape(lambda params: jq.convert(apply, params, IDS), params)
    program = restored_program(apply, stored, None)
    assert str(program.out_avals[0].shape) == "(batch, length, 40)"
    assert program.in_tree == jax.tree.structure(((stored, IDS), {"ranges": None}))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["w8a8", "w8a8-static", "w8a8-full"])
def test_a_serialized_program_takes_any_batch_and_length(recipe):
    apply, params = jq.quantized(Model().apply, recipe), random_params(Model(), IDS)
    ranges = jq.calibrate(apply, params, [IDS], method="min_max") if apply.recipe.static else None
    stored = jq.convert(apply, params, IDS)
    y = restored_program(apply, stored, ranges).call(stored, IDS, ranges=ranges)
    assert_close(y, apply(stored, IDS, ranges=ranges))


@pytest.mark.slow
def test_rows_that_one_product_splits_or_joins_for_the_next():
    def model(p, x):
        y = jax.nn.relu(x @ p["a"]).reshape(x.shape[0], -1)
        return jax.nn.relu(y @ p["b"]).reshape(-1, 8) @ p["c"]

    params, x = (
        {"a": normal(0, 8, 8), "b": normal(1, 24, 16), "c": normal(2, 8, 8)},
        normal(3, 2, 3, 8),
    )
    apply = jq.quantized(model, "w8a8-full")
    stored, ranges = jq.convert(apply, params, x), jq.calibrate(apply, params, [x])
    serve = jax.jit(lambda x: apply(stored, x, ranges=ranges))
    program = jax.export.export(serve)(jax.export.symbolic_args_specs(x, "b, ..."))
    assert_close(program.call(x[:1]), serve(x[:1]))


@pytest.mark.slow
def test_a_new_process_runs_it_on_loaded_weights(tmp_path):
    apply, x = jq.quantized(lambda p, x: x @ p["w"], "w4a8"), normal(1, 2, 64)
    q = jq.convert(apply, {"w": normal(0, 64, 16)}, x)["w"]
    adapter = jq.lora.Adapter(normal(2, 1, 64, 4), normal(3, 1, 4, 16))
    stored = {"w": dataclasses.replace(q, adapter=adapter)}
    jq.save(tmp_path / "weights.safetensors", stored)
    (tmp_path / "program").write_bytes(jax.export.export(jax.jit(apply))(stored, x).serialize())
    np.save(tmp_path / "x.npy", x)
    script = """
import pathlib, sys, jax, jaxquant as jq, numpy as np
folder = pathlib.Path(sys.argv[1])
program = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
y = program.call(jq.load(folder / "weights.safetensors"), np.load(folder / "x.npy"))
np.save(folder / "y.npy", y)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert_close(np.load(tmp_path / "y.npy"), apply(stored, x))


def test_a_cache_is_an_input_and_an_output():
    cache, new = jq.KVCache.zeros((2, 8, 32)), normal(0, 2, 1, 32)
    update = jax.jit(lambda cache, new: cache.update(new, 3, axis=1))
    restored = jax.export.deserialize(jax.export.export(update)(cache, new).serialize())
    assert_close(restored.call(cache, new), update(cache, new))
