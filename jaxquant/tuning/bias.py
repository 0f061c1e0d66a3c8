"""The mean error of a layer's channels, which its bias can take back."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant.tuning.padding import without_padding


def channel_shift(
    exact: Sequence[Array], actual: Sequence[Array], masks: Sequence[np.ndarray | None], axis: int
) -> Array:
    """What to add to each channel of `actual` to bring its mean to that of `exact`.

    As in the James-Stein estimator, the shifts shrink by the share of them that may be chance.
    """
    count, total, squares = jax.tree.map(
        lambda *parts: sum(parts), *map(partial(_error_sums, axis=axis), exact, actual, masks)
    )
    mean = total / count
    chance = jnp.where(count > 1, (squares / count - mean**2) / (count - 1), jnp.inf)
    trust = 1 - chance.sum() / (mean**2).sum()
    return jnp.where(trust > 0, trust * mean, 0)


@jax.jit(static_argnames="axis")
def _error_sums(
    exact: Array, actual: Array, mask: Array | None, axis: int
) -> tuple[Array, Array, Array]:
    errors = without_padding(mask, jnp.moveaxis(exact.astype(jnp.float32) - actual, axis, -1))
    errors = errors.reshape(-1, exact.shape[axis])
    is_finite = jnp.isfinite(errors).all(1, keepdims=True)
    errors = jnp.where(is_finite, errors, 0)
    return is_finite.sum(dtype=jnp.float32), errors.sum(0), (errors**2).sum(0)
