"""Every rule against JAX, on edge values of every dtype, in ONNX Runtime's default session."""

import zlib

import hypothesis
import jax
import numpy as np
import onnxruntime
import pytest

import jaxquant as jq
from jaxquant.export.listing import CALLS, FUSED, MARKERS
from jaxquant.export.onnx.graph import carrier
from jaxquant.export.onnx.translate import RULES
from tests.export.onnx.edge_values import assert_same
from tests.export.onnx.rule_cases import CASES, SAME_RULE

INLINED = {*CALLS, *FUSED, *MARKERS}


@pytest.fixture
def applied(monkeypatch):
    """The names of the rules that have run."""
    names = set()

    def watched(rule):
        return lambda eqn, *operands: (names.add(eqn.primitive.name), rule(eqn, *operands))[1]

    for name, rule in RULES.items():
        monkeypatch.setitem(RULES, name, watched(rule))
    return names


def compare(path, calls, rng):
    """Exports all `calls`, each a case and a dtype, as one model, since compiling dominates."""

    def draw():
        return [
            [np.asarray(x.draw(rng, x.dtype or dtype, x.shape)) for x in case.operands]
            for case, dtype in calls
        ]

    def run_all(weights, operands):
        return [case(w, xs) for (case, _), w, xs in zip(calls, weights, operands)]

    weights = [case.weights for case, _ in calls]
    jq.export_onnx(path, run_all, weights, draw())
    session, in_jax = onnxruntime.InferenceSession(path), jax.jit(run_all)
    for _ in range(2 * hypothesis.settings().max_examples):
        operands = draw()
        inputs = [x.astype(carrier(x.dtype)) for x in jax.tree.leaves(operands)]
        results = session.run(None, {f"input_{i}": x for i, x in enumerate(inputs)})
        expected = jax.tree.leaves_with_path(in_jax(weights, operands))
        for result, (where, value) in zip(results, expected, strict=True):
            case, dtype = calls[where[0].idx]
            label = f"{dtype} {jax.tree_util.keystr(where[1:])}"
            assert_same(result, value, case.ulps, case.signed_zeros, label)


@pytest.mark.slow_except("add", "gather", "reduce_max", "sort")
@pytest.mark.parametrize("name", CASES)
def test_a_rule_gives_jaxs_values(name, applied, tmp_path):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    calls = [(case, dtype) for case in CASES[name] for dtype in case.dtypes]
    for x64 in (False, True):
        if chosen := [(case, dtype) for case, dtype in calls if (dtype.itemsize == 8) == x64]:
            with jax.enable_x64(x64):
                compare(tmp_path / "model.onnx", chosen, rng)
    assert name in applied or name in INLINED


def test_every_rule_has_a_case():
    assert (
        set(RULES) == {*CASES, *SAME_RULE, "dim_as_value"} - INLINED
    )  # That needs symbolic sizes.
    assert all(RULES[name] is RULES[covered] for name, covered in SAME_RULE.items())
