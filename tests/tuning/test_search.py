import pytest

import jaxquant as jq
from jaxquant.tuning.search import SPECS
from tests.helpers import normal

X, PARAMS = (
    normal(0, 4, 16, 64),
    {"loud[0]": normal(1, 64, 32), "quiet": normal(2, 64, 32), "bias": normal(3, 32)},
)


def model(p, x):
    return x @ p["loud[0]"] / 8 + x @ p["quiet"] / 200 + p["bias"]


@pytest.mark.slow_except("5-*-logits")
@pytest.mark.parametrize("outputs", ["logits", "values"])
@pytest.mark.parametrize(
    ("budget", "formats"), [(3.3, ["int3", "int2"]), (5, ["int6", "int2"]), (16, ["int8", "int8"])]
)
def test_bits_go_where_they_matter_and_stay_within_the_budget(outputs, budget, formats):
    recipe = jq.search(model, PARAMS, X, bits_per_weight=budget, outputs=outputs)
    report = jq.report(jq.quantized(model, recipe), PARAMS, X[0])
    assert [row.weights.format for row in report.rows if row.weights] == formats
    assert report.bits_per_weight <= budget


def test_a_budget_that_is_too_small_is_named():
    with pytest.raises(ValueError, match=r"bits_per_weight=2 is too few.*2\.7"):
        jq.search(model, PARAMS, X, bits_per_weight=2)


def test_spare_bits_go_to_weights_that_the_batches_do_not_reach():
    recipe = jq.search(model, PARAMS, X * 0, bits_per_weight=16, specs=iter(SPECS))
    assert [rule.weights.format for rule in recipe.rules] == ["int8", "int8"]


def test_tied_leaves_get_one_format():
    tied = PARAMS | {"quiet": PARAMS["loud[0]"]}
    recipe = jq.search(model, tied, X, bits_per_weight=5)
    assert [rule.weights.format for rule in recipe.rules] == ["int4", "int4"]
