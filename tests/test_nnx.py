import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxquant as jq
from tests.helpers import assert_close, normal, relative_error
from tests.transform.checks import stored_leaves

X = normal(0, 6, 16)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(16, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, rngs=None, gain=1):
        x = self.project(x)
        self.sow(nnx.Intermediate, "projected", x) if gain == 2 else None
        return self.dropout(self.norm(x), rngs=rngs) * gain

    def project(self, x):
        return self.linear(x)

    def width(self):
        return self.linear.in_features


@pytest.mark.parametrize("mode", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_parameters_masks_and_statistics_are_the_float_models(mode):
    model = Block(nnx.Rngs(0))
    wrapped = jq.nnx.quantized(model, "w8a8")
    assert isinstance(wrapped, Block) and wrapped.width() == 16
    assert_close(nnx.state(wrapped, nnx.Param), nnx.state(model, nnx.Param), 0)
    call = mode(lambda m, x: m(x))
    for _ in range(2):
        assert 1e-4 < relative_error(call(wrapped, X), call(model, X)) < 0.05
    assert_close(nnx.state(wrapped, nnx.BatchStat), nnx.state(model, nnx.BatchStat), 0.05)
    assert relative_error(wrapped.project(X), model.project(X)) > 1e-4
    assert "linear/kernel" in str(jq.nnx.report(wrapped, X))


def test_arguments_that_hold_state_and_sown_values():
    wrapped, rngs = jq.nnx.quantized(Block(nnx.Rngs(0)), "w8a8"), nnx.Rngs(1)
    assert ((wrapped(X, rngs=rngs) == 0) != (wrapped(X, rngs, gain=2) == 0)).any()
    assert rngs.default.count[...] == 2
    assert_close(wrapped.projected.get_value()[0], wrapped.project(X))


@pytest.mark.parametrize(
    "recipe",
    ["w4a8", "w8a8-static", jq.Recipe(jq.Spec("int3", learn="range"))],
    ids=["w4a8", "static", "learned"],
)
def test_a_layer_trains_inside_a_float_parent_and_converts_to_the_same_model(recipe):
    model, target = Block(nnx.Rngs(0)), normal(1, 6, 16)
    model.dropout.rate = 0.0
    model.linear = jq.nnx.quantized(model.linear, recipe)
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(lambda m: ((m(X) - target) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return value

    losses = [step(model, optimizer) for _ in range(30)]
    assert losses[-1] < losses[0] / 4
    model.eval()
    stored = jq.nnx.convert(model, X)
    assert isinstance(stored.linear.kernel.get_value(), jq.QArray)
    assert not stored_leaves(nnx.state(model))
    assert_close(nnx.jit(lambda m: m(X))(stored), model(X), 1e-4)


class Stack(nnx.Module):
    def __init__(self, wrap):
        init = nnx.with_partitioning(
            nnx.initializers.lecun_normal(), (None, None), eager_sharding=False
        )
        self.layers = wrap(
            nnx.vmap(
                lambda key: nnx.Linear(16, 16, kernel_init=init, rngs=nnx.Rngs(key)),
                transform_metadata={nnx.PARTITION_NAME: None},
            )(jax.random.split(jax.random.key(0), 3))
        )

    def __call__(self, x):
        return nnx.scan(
            lambda x, layer: layer(x),
            out_axes=nnx.Carry,
            transform_metadata={nnx.PARTITION_NAME: None},
        )(x, self.layers)


def test_wrapping_inside_or_outside_a_scan_is_the_same():
    inside, outside = (
        Stack(lambda m: jq.nnx.quantized(m, "w4a8")),
        jq.nnx.quantized(Stack(lambda m: m), "w4a8"),
    )
    expected = outside(X)
    for model in (inside, jq.nnx.convert(inside, X), jq.nnx.convert(outside, X)):
        assert_close(model(X), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: jq.nnx.quantized(nnx.Linear(16, 4, rngs=nnx.Rngs(0)), "w8a8-static"),
        jq.nnx.FakeQuant,
    ],
)
def test_ranges_are_frozen_in_evaluation(make):
    def upper(model):
        return max(jax.tree.leaves(model.quant_ranges.get_value())[1:2])

    model = make()
    y = model(X)
    nnx.view(model, use_running_average=True)(X * 9)
    model.eval()
    model(X * 9)
    assert upper(model) == X.max()
    assert_close(model(X), y)
    model.train()
    model(X * 9)
    assert upper(model) > X.max()


def test_calibrate_sets_the_ranges():
    model = jq.nnx.quantized(Block(nnx.Rngs(0)), "w8a8-static")
    model.eval()
    with pytest.raises(ValueError, match="no ranges"):
        model(X)
    assert len(stored_leaves(nnx.state(jq.nnx.convert(model, X)))) == 1
    jq.nnx.calibrate(model, [X, X * 2], method="min_max")
    report = jq.nnx.report(model, X)
    assert report.ranges[0].bounds == (2 * X.min(), 2 * X.max())
    assert not any("quant_ranges" in row.path for row in report.rows)
    assert model.quant_ranges["linear/kernel:matmul"].upper == 2 * X.max()
    assert jnp.isfinite(model(X)).all()


def test_a_method_can_make_the_cache_that_calls_then_update():
    model = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0))
    wrapped = jq.nnx.quantized(model, "w8a8")
    for each in (model, wrapped):
        each.init_cache((1, 6, 16))
    for row in X[:3, None, None]:
        assert_close(wrapped(row), model(row), 0.05)


def test_a_view_sets_both_the_wrappers_mode_and_the_modules_own():
    model = jq.nnx.quantized(nnx.MultiHeadAttention(2, 16, rngs=nnx.Rngs(0)), "w8a8-static")
    view = nnx.view(model, use_running_average=True, deterministic=True)
    assert view.use_running_average and view.deterministic and not model.use_running_average


def test_spectral_norm_does_not_write_rounded_weights_back():
    rngs = nnx.Rngs(0)
    normalized = nnx.SpectralNorm(nnx.Linear(16, 16, rngs=rngs), rngs=rngs)
    model = nnx.Sequential(normalized, nnx.Linear(16, 4, rngs=rngs))
    wrapped = jq.nnx.quantized(model, "w8")
    assert 1e-4 < relative_error(wrapped(X), nnx.jit(lambda m: m(X))(model)) < 0.05
    assert_close(nnx.state(wrapped, nnx.Param), nnx.state(model, nnx.Param))
