"""`jq.io.transpose` of weights that a model reshapes before it uses them."""

import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxquant as jq
from tests.helpers import normal


def test_a_matrix_of_flattened_filters_keeps_its_values():
    def convolve(w, x):
        return lax.conv(x, w.reshape(8, 4, 3, 3), (1, 1), "SAME")

    q = jq.convert(jq.quantized(convolve, "w8"), normal(0, 8, 36), normal(1, 1, 4, 5, 5))
    assert_array_equal(jq.dequantize(jq.io.transpose(q)), jq.dequantize(q).T)


def test_a_matrix_that_is_read_in_another_shape_is_refused():
    apply = jq.quantized(lambda w, x: x @ w.reshape(32, 64), "w8")
    q = jq.convert(apply, normal(0, 64, 32), normal(1, 2, 32))
    with pytest.raises(ValueError, match="a product that reshapes it"):
        jq.io.transpose(q)
