import numpy as np
import pytest

import jaxquant as jq
from jaxquant.recipe import as_recipe, matches

INT4, INT8 = jq.Spec("int4"), jq.Spec("int8")


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("**/head/*", "params/head/kernel", True),
        ("**/head/*", "head/kernel", True),
        ("**/head/*", "params/lm_head/kernel", False),
        ("**/head/*", "params/head/dense/kernel", False),
        ("params/layer_[0-1]/**", "params/layer_1/q/kernel", True),
        ("params/layer_1/**", "params/layer_10/q/kernel", False),
        ("*", "params/kernel", False),
        ("other/**", "params/kernel", False),
    ],
)
def test_patterns_match_whole_segments(pattern, path, expected):
    assert matches(pattern, path) == expected


def test_the_first_matching_rule_wins():
    rules = [("a/*", None), jq.Rule("*/x", INT8, activations=None), ("**/y", INT8)]
    recipe = jq.Recipe(INT4, INT8, rules=rules)
    formats = [recipe.formats(path) for path in ("a/x", "b/x", "b/y", "b/z")]
    assert formats == [(None, None), (INT8, None), (INT8, INT8), (INT4, INT8)]


def test_bad_recipes_are_named():
    with pytest.raises(ValueError, match=r"'w4a88'.*nearest is 'w4a8'"):
        as_recipe("w4a88")
    with pytest.raises(TypeError, match=r"weights .* got 'int8'"):
        jq.Recipe(weights="int8")
    with pytest.raises(TypeError, match="Each rule"):
        jq.Recipe(INT8, rules=("**/head/*", None))
    with pytest.raises(ValueError, match="nearest is 'int4'"):
        jq.Spec("INT4")
    with pytest.raises(ValueError, match=r"'conv2D'.*nearest is 'conv2d'"):
        jq.ScaleTable({("conv2D", "Input"): "NONE"})
    with pytest.raises(ValueError, match=r"'Output'.*nearest is 'Out'"):
        jq.ScaleTable({("fc", "Output"): "NONE"})


def test_rules_may_be_generated_and_sizes_be_numpys():
    rules = ((name, jq.Spec("int4", group_size=np.int64(8))) for name in "ab")
    spec, _ = jq.Recipe(INT8, rules=rules).formats("b")
    assert repr(spec) == repr(jq.Spec("int4", group_size=8))
