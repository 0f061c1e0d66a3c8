"""What tuning needs to know of the rows that one matrix multiplies."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant.arrays import Role
from jaxquant.transform.sites import MatmulSite, Weight
from jaxquant.transform.stepwise import Pause

# A row with more than this many times the median energy counts only as much as one with that.
LOUDEST_ROW = 4.0
# The share of a residual stream's error that each layer which adds to it tries to take back.
RESIDUAL_SHARE = 0.5


class Moments(NamedTuple):
    """Sums over the rows `x` that a matrix gets in the quantized model. None stands for zero.

    Rows that hold NaN or an infinity are left out.

    Attributes:
        inputs: Of `x.T @ x`.
        input_drift: Of `x.T @ d`, where `d` is how far `x` is from the float model's.
        output_drift: The same for the residual stream that the result is added to.
    """

    rows: Array
    inputs: Array
    input_drift: Array | None
    output_drift: Array | None

    @classmethod
    def of(cls, weight: Weight, actual: Pause, exact: Pause | None = None) -> "Moments":
        """For one batch, at the same site of the quantized model and of the float one."""
        site, side = actual.site, 1 - actual.site.operand
        x = site.input_rows(weight, actual.operand(side))
        if exact is None:
            return _measure(x, None, None)
        # With the weight on the right, the result's rows are in the order of the input's.
        has_stream = actual.residual is not None and isinstance(site, MatmulSite) and side == 0
        streams = (exact.residual, actual.residual) if has_stream else None
        return _measure(x, site.input_rows(weight, exact.operand(side)), streams)

    def merge(self, other: "Moments") -> "Moments":
        return jax.tree.map(jnp.add, self, other)

    def drift(self, w: Array) -> Array | None:
        """The sum of `x.T @ e`, where `e` is the error that `w`'s outputs should make up for."""
        if self.input_drift is None:
            return None
        return self.input_drift @ w + (0 if self.output_drift is None else self.output_drift)


class Meter:
    """Measures site after site, but not again the inputs that queries, keys and values share."""

    def __init__(self) -> None:
        self._last: tuple[Any, list[Any], Moments] | None = None

    def measure(
        self, weight: Weight, actual: Sequence[Pause], exact: Sequence[Pause] | None
    ) -> Moments:
        """`Moments.of`, over all batches."""
        site = actual[0].site
        contracted = [n for n, role in zip(site.view.shape, site.roles) if role == Role.CONTRACT]
        cut = site.operand, site.eqn.params, contracted
        pauses = (*actual, *(exact or ()))
        inputs = [x for pause in pauses for x in (pause.operand(1 - site.operand), pause.residual)]
        last = self._last
        if last and last[0] == cut and all(map(operator.is_, last[1], inputs)):
            return last[2]
        each = (Moments.of(weight, *pair) for pair in zip_longest(actual, exact or ()))
        moments = reduce(Moments.merge, each)
        self._last = cut, inputs, moments
        return moments


def channel_shift(exact: Sequence[Array], actual: Sequence[Array], axis: Any) -> Array:
    """The mean error of each channel, shrunk by how much of it may be chance."""
    count, total, squares = jax.tree.map(
        lambda *parts: sum(parts), *map(partial(_error_sums, axis=axis), exact, actual)
    )
    mean = total / count
    chance = jnp.where(count > 1, (squares / count - mean**2) / (count - 1), jnp.inf)
    trust = 1 - chance.sum() / (mean**2).sum()
    return jnp.where(trust > 0, trust * mean, 0)


@partial(jax.jit, static_argnames="axis")
def _error_sums(exact: Array, actual: Array, axis: int) -> tuple[Array, Array, Array]:
    errors = jnp.moveaxis(exact.astype(jnp.float32) - actual, axis, -1)
    errors = errors.reshape(-1, exact.shape[axis])
    is_finite = jnp.isfinite(errors).all(1, keepdims=True)
    errors = jnp.where(is_finite, errors, 0)
    return is_finite.sum(dtype=jnp.float32), errors.sum(0), (errors**2).sum(0)


@jax.jit
def _measure(x: Array, exact: Array | None, streams: tuple[Array, Array] | None) -> Moments:
    x = x.astype(jnp.float32)
    drifts = [None if exact is None else exact - x, None]
    if streams is not None:
        difference = (streams[0] - streams[1]).reshape(len(x), -1)
        drifts[1] = RESIDUAL_SHARE * difference
    is_finite = jnp.isfinite(x).all(1, keepdims=True)
    x = jnp.where(is_finite, x, 0)
    energy = (x * x).sum(1, keepdims=True)
    limit = LOUDEST_ROW * jnp.nanmedian(jnp.where(energy > 0, energy, jnp.nan))
    weighted = (x * jnp.where(energy > limit, limit / energy, 1)).T
    input_drift, output_drift = jax.tree.map(
        lambda drift: weighted @ jnp.where(jnp.isfinite(drift), drift, 0), drifts
    )
    return Moments(is_finite.sum(dtype=jnp.float32), weighted @ x, input_drift, output_drift)
