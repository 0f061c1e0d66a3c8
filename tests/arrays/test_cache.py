import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant import KVCache
from tests.helpers import normal, rounded_rows


def test_reads_back_each_vector_rounded_and_zeros_elsewhere():
    new = normal(0, 2, 3, 5, 24) * jnp.array([1e-6, 0, 1e6])[:, None, None]
    cache = jax.jit(lambda c, i: c.update(new, i, axis=1))(KVCache.zeros((2, 9, 5, 24)), 4)
    expected = np.zeros(cache.shape, "f4")
    expected[:, 4:7] = rounded_rows(new)
    np.testing.assert_allclose(cache.read(), expected, rtol=1e-6)
    assert cache.nbytes == 2 * 9 * 5 * (24 + 4)


def test_nan_stays_in_its_vector_and_the_dtype_is_kept():
    new = normal(0, 2, 8, dtype=jnp.bfloat16).at[0, 3].set(jnp.nan)
    values = KVCache.zeros((3, 8), jnp.bfloat16).update(new, 0, axis=0).read()
    assert values.dtype == jnp.bfloat16
    assert jnp.isnan(values).all(1).tolist() == jnp.isnan(values).any(1).tolist() == [1, 0, 0]


def test_refuses_parts_of_vectors_and_integer_dtypes():
    with pytest.raises(ValueError, match="whole vectors of 8"):
        KVCache.zeros((3, 8)).update(jnp.ones((3, 1)), 0, axis=-1)
    with pytest.raises(ValueError, match="float dtype"):
        KVCache.zeros((3, 8), jnp.int8)
