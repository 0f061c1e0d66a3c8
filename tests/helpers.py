import jax
import jax.numpy as jnp
import numpy as np


def normal(seed, *shape, dtype=jnp.float32):
    # `jnp.asarray` would compile a program for each shape.
    return jax.device_put(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def relative_error(actual, expected):
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-300)


def assert_close(actual, expected, tolerance=1e-5):
    """Each leaf has the expected dtype and is within `tolerance` of it, relative to its norm."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert a.dtype == e.dtype
        assert relative_error(a, e) <= tolerance, relative_error(a, e)


def rounded_rows(x, group=32):
    """Int8 activations in groups, written apart from the library."""
    x = np.asarray(x, np.float32)
    parts = np.split(x, range(group, x.shape[-1], group), axis=-1)
    scales = [np.maximum(abs(p).max(-1, keepdims=True) * np.float32(1 / 127), 1e-37) for p in parts]
    return np.concatenate([np.round(p * (1 / s)) * s for p, s in zip(parts, scales)], axis=-1)
