"""Each format version has a file in `data`, which must load for good. Never write one again."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax.core import FrozenDict

import jaxquant as jq
from jaxquant.io.files import VERSION
from tests.helpers import assert_close
from tests.io.trees import RECIPE, assert_identical


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_each_version_loads(version):
    tree = jq.load(Path(__file__).parent / "data" / f"version{version}.safetensors")
    assert len(tree["weights"]) == 10
    assert_close(jax.jit(jq.dequantize_tree)(tree["weights"]), tree["values"], 1e-6)
    assert tree["recipe"] == RECIPE
    assert_identical(tree["ranges"], {"site": jq.Range(*jnp.array([-1.0, 2, 3]))})
    other = FrozenDict({1: (None, [float("inf"), "text"], jax.random.key(7))})
    assert_identical(tree["other"], other)
