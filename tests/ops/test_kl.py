import jax
import numpy as np
import pytest

from jaxquant import ops
from tests.ops.cases import vectors


def test_matches_paddle():
    for name, p, t in vectors("kl_threshold"):
        threshold = ops.kl_threshold(t["histogram"], p["bin_width"], p["num_bits"])
        assert threshold == pytest.approx(t["threshold"], rel=1e-6), name


def test_a_thin_tail_is_cut_under_jit_and_vmap_too():
    histogram = np.zeros((2, 64), np.int32)
    histogram[0, :42], histogram[0, -1], histogram[1, :9] = 1000, 1, 5
    assert jax.jit(jax.vmap(lambda h: ops.kl_threshold(h, 2.0, bits=4)))(histogram).tolist() == [
        85,
        17,
    ]


def test_a_histogram_of_nan_is_refused():
    with pytest.raises(ValueError, match="must be finite"):
        ops.kl_threshold(np.full(2048, np.nan), 1.0)
