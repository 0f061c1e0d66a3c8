"""A report says what really runs."""

import flax.linen as nn
import jax
import pytest

import jaxquant as jq
from tests.helpers import normal

X, INT8 = normal(0, 2, 6, 4), jq.Spec("int8")
FLOAT_INPUT = jq.ScaleTable({("conv2d", "Input"): "NONE"})


@pytest.mark.parametrize(
    ("recipe", "inputs", "is_fused"),
    [
        ("w8a8", INT8, False),
        (jq.Recipe(INT8, INT8, static=True), INT8, True),
        (jq.Recipe(INT8, jq.Spec("int16"), static=True), jq.Spec("int16"), False),
        (jq.Recipe(INT8, INT8, static=True, scale_table=FLOAT_INPUT), None, False),
    ],
)
def test_a_convolutions_inputs_and_fusion(recipe, inputs, is_fused):
    model = nn.Conv(8, (3,), use_bias=False)
    (row,) = jq.report(jq.quantized(model.apply, recipe), model.init(jax.random.key(0), X), X).rows
    assert (row.activations, "fused" in row.note) == (inputs, is_fused)


def test_only_a_weight_that_nothing_reads_is_called_unused():
    apply = jq.quantized(lambda p, x: (x @ p["w"], p["cut"][:2], p["kept"]), "w8")
    params = dict.fromkeys(("w", "cut", "kept"), normal(1, 4, 4))
    notes = {row.path: row.note for row in jq.report(apply, params, X).rows}
    assert "reaches the result" in notes["cut"] and notes["kept"] == "not used in this call"
