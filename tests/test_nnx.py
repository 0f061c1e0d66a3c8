import pickle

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
        if gain == 2:
            self.sow(nnx.Intermediate, "projected", x)
        return self.dropout(self.norm(x), rngs=rngs) * gain

    def project(self, x):
        return self.linear(x)

    def width(self):
        return self.linear.in_features


@pytest.mark.slow_except("jit")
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


@pytest.mark.slow
def test_arguments_that_hold_state_and_sown_values():
    wrapped, rngs = jq.nnx.quantized(Block(nnx.Rngs(0)), "w8a8"), nnx.Rngs(1)
    assert ((wrapped(X, rngs=rngs) == 0) != (wrapped(X, rngs, gain=2) == 0)).any()
    assert rngs.default.count[...] == 2
    assert_close(wrapped.projected.get_value()[0], wrapped.project(X))


@pytest.mark.slow_except("static")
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


@pytest.mark.slow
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


@pytest.mark.slow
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


class Remembering(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
        self.total, self.calls, self.temperature = jnp.zeros((6, 16)), 0, 1.0

    def __call__(self, x):
        self.total, self.calls = self.total + self.linear(x), self.calls + 1
        return self.total / self.temperature

    def with_temperature(self, temperature):
        self.temperature, self.head = temperature, nnx.Linear(16, 2, rngs=nnx.Rngs(1))
        return self


@pytest.mark.slow_except("jit")
@pytest.mark.parametrize("mode", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_plain_attributes_change_as_the_float_models_do(mode):
    model = Remembering()
    wrapped, call = jq.nnx.quantized(model, "w8a8"), mode(lambda m: m(X))
    kernel = wrapped.linear.kernel
    for each in (model, wrapped):
        call(each)
        assert each.with_temperature(2.0) is each
    assert_close(call(wrapped), call(model), 0.02)
    assert (wrapped.calls, wrapped.head.out_features) == (2, 2)
    assert wrapped.linear.kernel is kernel


@pytest.mark.slow
def test_a_model_that_jit_or_grad_closes_over_is_not_written():
    wrapped = jq.nnx.quantized(Block(nnx.Rngs(0)), "w8a8")
    wrapped.norm.use_running_average = True
    slope = jax.jit(jax.grad(lambda x, key: wrapped(x, rngs=nnx.Rngs(key)).sum()))
    with jax.checking_leaks():
        assert slope(X, jax.random.key(0)).any()
    assert not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(nnx.state(wrapped)))


def test_a_submodule_that_is_called_directly_follows_its_rule():
    model = nnx.Sequential(*(nnx.Linear(16, 16, rngs=nnx.Rngs(i)) for i in range(3)))
    rules = [("layers/1/*", jq.Spec("int3")), ("layers/2/*", None)]
    wrapped = jq.nnx.quantized(model, jq.Recipe(jq.Spec("int8"), rules=rules))
    stored = jq.nnx.convert(wrapped, X)
    for each in (wrapped, stored):
        errors = [relative_error(q(X), own(X)) for q, own in zip(each.layers, model.layers)]
        assert errors[2] < 1e-6 < errors[0] < 0.02 < errors[1]
        assert_close(nnx.Sequential(*each.layers)(X), stored(X), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(nnx.Carry, 0), (nnx.Carry, None)], ids=["stacked", "shared"])
def test_scan_of_remat_leaves_the_weights_as_they_were(axes):
    class Deep(nnx.Module):
        def __init__(self):
            self.layers = Stack(lambda m: m).layers if axes[1] == 0 else Block(nnx.Rngs(0)).linear

        def __call__(self, x):
            options = {"length": 3, "transform_metadata": {nnx.PARTITION_NAME: None}}
            step = nnx.remat(lambda x, layer: layer(x))
            return nnx.scan(step, in_axes=axes, out_axes=nnx.Carry, **options)(x, self.layers)

    wrapped = jq.nnx.quantized(Deep(), "w4")
    stored = jq.nnx.convert(wrapped, X)
    assert_close(stored(X), wrapped(X), 1e-4)
    assert_close(nnx.state(wrapped), nnx.state(Deep()), 0)
    assert len(stored_leaves(nnx.state(stored))) == 1


def test_only_parameters_that_the_call_leaves_alone_are_stored():
    class Model(nnx.Module):
        def __init__(self):
            self.linear = nnx.LoRALinear(16, 16, lora_rank=2, rngs=nnx.Rngs(0))
            self.keys, self.book = nnx.Cache(normal(1, 16, 16)), nnx.Param(normal(2, 16, 16))
            self.filters = normal(3, 16, 16)

        def __call__(self, x):
            y = self.linear(x @ self.filters) @ self.keys[...] @ self.book[...]
            self.book[...] *= 0.5
            return y

    stored = jq.nnx.convert(jq.nnx.quantized(Model(), "w8"), X)
    assert len(stored_leaves(nnx.state(stored))) == len(stored_leaves(stored.linear.kernel)) == 1
    assert_close(stored(X), Model()(X), 0.02)
    assert_close(stored.book[...], normal(2, 16, 16) / 2, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["w4a8", "w8a8-static", jq.Recipe(jq.Spec("int3", learn="step"))]
)
def test_a_wrapper_inside_a_wrapper_keeps_its_recipe(recipe):
    inner = jq.nnx.quantized(nnx.Linear(16, 16, rngs=nnx.Rngs(0)), recipe)
    head = nnx.Linear(16, 4, rngs=nnx.Rngs(1))
    outer = jq.nnx.quantized(nnx.Sequential(inner, head), "w8")
    expected = jq.nnx.quantized(head, "w8")(inner(X))
    assert_close(outer(X), expected, 1e-4)
    outer.eval()
    stored = jq.nnx.convert(outer, X)
    assert len(stored_leaves(nnx.state(stored))) == 2
    assert_close(stored(X), expected, 1e-4)


@pytest.mark.parametrize("norm", [nnx.WeightNorm, nnx.SpectralNorm])
def test_a_wrapper_inside_a_norm_stays_unstored_and_right(norm):
    first, second = (
        jq.nnx.quantized(nnx.Linear(16, 16, rngs=nnx.Rngs(i)), "w8a8-static") for i in range(2)
    )
    model = nnx.Sequential(norm(first, rngs=nnx.Rngs(0)), second)
    model(X)
    model.eval()
    stored = jq.nnx.convert(model, X)
    assert len(stored_leaves(nnx.state(stored))) == 1
    assert_close(stored(X), model(X), 1e-4)


@pytest.mark.slow
def test_learned_ranges_train_in_flaxs_optimizer():
    spec, wrt = jq.Spec("int3", learn="step"), nnx.Any(nnx.Param, jq.nnx.QuantRanges)
    layer = jq.nnx.quantized(
        nnx.Linear(16, 4, rngs=nnx.Rngs(0)), jq.Recipe(spec, spec, static=True)
    )
    model = nnx.Sequential(jq.nnx.FakeQuant(spec), layer)
    model(X)
    before = jax.tree.map(jnp.array, layer.quant_ranges.get_value())
    tx = jq.with_range_optimizer(optax.adamw(1e-2), ranges=optax.adam(1e-2))
    optimizer = nnx.Optimizer(model, tx, wrt=wrt)

    @nnx.jit
    def step(model, optimizer):
        loss = nnx.value_and_grad(lambda m: (m(X) ** 2).mean(), argnums=nnx.DiffState(0, wrt))
        value, gradients = loss(model)
        optimizer.update(model, gradients)
        return value

    losses = [step(model, optimizer) for _ in range(10)]
    assert losses[-1] < 0.8 * losses[0]
    for name, kept in layer.quant_ranges.get_value().items():
        assert (kept.upper != before[name].upper).all() and (
            kept.weight == before[name].weight
        ).all()


def test_a_wrapper_and_its_graph_can_be_pickled():
    stored = jq.nnx.convert(jq.nnx.quantized(Tiny(), "w4a8"), X)
    for copy in (
        pickle.loads(pickle.dumps(stored)),
        nnx.merge(*pickle.loads(pickle.dumps(nnx.split(stored)))),
    ):
        assert type(copy) is type(stored)
        assert_close(copy(X), stored(X), 0)


class Tiny(nnx.Module):
    """Flax's own layers hold initializers, which cannot be pickled."""

    def __init__(self):
        self.w = nnx.Param(normal(1, 16, 4))

    def __call__(self, x):
        return x @ self.w[...]
