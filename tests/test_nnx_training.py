"""NNX wrappers in a training run: checkpoints, optimizers, and calls that have no ranges."""

import pickle

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import jaxquant as jq
from tests.helpers import assert_close, normal, relative_error

X = normal(0, 6, 16)
SPEC = jq.Spec("int4", learn="step")
LEARNED = jq.Recipe(SPEC, SPEC, static=True)
TRAINED = nnx.Any(nnx.Param, jq.nnx.QuantRanges)
REMEDY = "no ranges yet: call it once"


def float_model():
    return nnx.Sequential(nnx.Linear(16, 4, rngs=nnx.Rngs(0)))


def start(x=None):
    model = jq.nnx.quantized(float_model(), LEARNED)
    if x is not None:
        model(x)
    tx = jq.with_range_optimizer(optax.adamw(1e-2), ranges=optax.adam(1e-1))
    return model, nnx.Optimizer(model, tx, wrt=TRAINED)


@nnx.jit
def step(model, optimizer):
    gradients = nnx.grad(lambda m: (m(X) ** 2).mean(), argnums=nnx.DiffState(0, TRAINED))(model)
    optimizer.update(model, gradients)


@pytest.fixture
def round_trip(tmp_path):
    def save_and_restore(tree, template=None):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "checkpoint", tree, force=True)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / "checkpoint", template)

    return save_and_restore


def test_a_resumed_run_equals_an_unbroken_one(round_trip):
    unbroken, resumed = start(X), start(X * 0)
    step(*unbroken)
    nnx.update(resumed, round_trip(nnx.state(unbroken), nnx.state(resumed)))
    step(*unbroken)
    step(*resumed)
    assert_close(nnx.state(resumed), nnx.state(unbroken), 0)


@pytest.mark.slow
def test_ranges_that_were_restored_without_a_template_go_on_training(round_trip):
    (model, optimizer), (fresh, _) = start(X), start()
    nnx.update(fresh, nnx.restore_int_paths(round_trip(nnx.to_pure_dict(nnx.state(model)))))
    step(fresh, nnx.Optimizer(fresh, optimizer.tx, wrt=TRAINED))
    step(model, optimizer)
    assert_close(nnx.state(fresh), nnx.state(model), 0)


def test_a_wrapper_that_was_never_called_says_so(round_trip):
    with pytest.raises(ValueError, match=REMEDY):
        round_trip(nnx.state(start(X)[0]), nnx.state(start()[0]))
    with pytest.raises(ValueError, match=REMEDY):
        step(*start())


def test_a_wrapper_that_was_never_called_is_saved_as_an_empty_dict(round_trip, tmp_path):
    fresh = nnx.state(start()[0])
    plain = jax.tree.map(lambda x: x, fresh)
    plain["quant_ranges"] = jq.nnx.QuantRanges({})
    jq.save(tmp_path / "state.safetensors", fresh)
    copies = [
        round_trip(plain, fresh),
        round_trip(fresh, plain),
        jq.load(tmp_path / "state.safetensors", like=fresh),
        pickle.loads(pickle.dumps(fresh)),
    ]
    assert serialization.to_bytes(nnx.to_pure_dict(fresh)) == serialization.to_bytes(
        nnx.to_pure_dict(plain)
    )
    for copy in copies:
        assert copy["quant_ranges"].get_value() == {}
        assert_close(copy["layers"], fresh["layers"], 0)


@pytest.mark.slow_except("w8a8-static")
@pytest.mark.parametrize("recipe", ["w8a8-static", "w8a8-full"])
def test_a_static_submodule_that_is_called_directly_finds_its_ranges(recipe):
    model = jq.nnx.quantized(float_model(), recipe)
    for each in (model, jq.nnx.convert(model, X)):
        with pytest.warns(UserWarning, match="finds others in each call"):
            y = each.layers[0](X)
        assert 1e-4 < relative_error(y, float_model()(X)) < 0.03


@pytest.mark.filterwarnings("error")
def test_a_call_that_lacks_learned_ranges_runs_only_in_float():
    model, _ = start()
    model.eval()
    for module, message in (model, "jq.nnx.calibrate"), (model.layers[0], "wrapper around it"):
        assert_close(module(X, quantize=False), float_model()(X))
        with pytest.raises(ValueError, match=message):
            module(X)


def test_calibrate_leaves_out_a_batchs_padding():
    model, is_real = jq.nnx.quantized(float_model(), "w8a8-static"), np.arange(6) < 4
    padded = X.at[4:].set(100)
    jq.nnx.calibrate(model, [jq.Batch(padded, mask=is_real)], method="min_max")
    (kept,) = model.quant_ranges.get_value().values()
    assert kept.upper == X[:4].max()
