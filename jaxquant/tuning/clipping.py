"""Chooses a range from a histogram: one function for each calibration method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxquant.arrays import Spec
from jaxquant.ops.kl import divergence

Bounds = tuple[float, float]

# The bounds that a search tries, as shares of the largest magnitude.
CANDIDATE_SHARES = 2 ** -np.arange(0, 12, 1 / 16)
KL_BINS_PER_LEVEL = 16
# KL's bound may cost this many times the least squared error.
KL_ERROR_ALLOWANCE = 4
# A rare value is an outlier if it is this many times the next smaller one.
OUTLIER_GAP, OUTLIER_SHARE = 4, 0.01
# Values within one step of zero are a cluster of their own if there are this many times as many as
# in the next step, and more than chance explains.
CLUSTER_RATIO, SMALLEST_CLUSTER = 3, 16


@dataclass(frozen=True)
class Distribution:
    """The non-zero values of one site, as sorted bin centres and counts, and their extremes."""

    values: np.ndarray
    counts: np.ndarray
    lower: float
    upper: float

    @classmethod
    def of(cls, histogram: np.ndarray, lower: float, upper: float) -> "Distribution":
        """Reads a histogram that has a bin for each value of a float32's upper 16 bits."""
        bins = np.flatnonzero(histogram)
        bins = bins[bins & 0x7FFF != 0]  # Zero is exact in any range, so it does not count.
        values = ((bins << 16) + 0x8000).astype(np.uint32).view(np.float32).astype(np.float64)
        order = np.argsort(values)
        counts = histogram[bins][order].astype(np.float64)
        return cls(np.clip(values[order], lower, upper), counts, float(lower), float(upper))

    def magnitudes(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted magnitudes, and how many values are at most each."""
        order = np.argsort(abs(self.values))
        return abs(self.values)[order], np.cumsum(self.counts[order])

    def within(self, limit: Any) -> tuple[Any, Any]:
        """The bounds for a limit on the magnitude, or for each of several."""
        return np.maximum(self.lower, -limit), np.minimum(self.upper, limit)

    def without_outliers(self) -> "Distribution":
        """Drops the few largest values, if a wide gap parts them from the rest."""
        magnitudes, totals = self.magnitudes()
        is_last = magnitudes[1:] > OUTLIER_GAP * magnitudes[:-1]
        is_last &= totals[:-1] >= (1 - OUTLIER_SHARE) * totals[-1]
        limit = magnitudes[:-1][is_last].min(initial=np.inf)
        kept = abs(self.values) <= limit
        return Distribution(self.values[kept], self.counts[kept], *self.within(limit))

    def has_lost_cluster(self, limit: float, spec: Spec) -> bool:
        """Whether a range would flatten a cluster of small values, such as scores beside boxes."""
        step = limit / spec.levels.largest
        first, both = (self.counts[abs(self.values) < n * step].sum() for n in (1, 2))
        return bool(first >= SMALLEST_CLUSTER + CLUSTER_RATIO * (both - first))

    def squared_errors(self, lower: ArrayLike, upper: ArrayLike, spec: Spec) -> np.ndarray:
        """Estimates the total squared error of clipping and rounding, for each pair of bounds."""
        lower, upper = np.reshape(lower, (-1, 1)), np.reshape(upper, (-1, 1))
        step = (upper - lower) / (2**spec.bits - 1)
        step = np.maximum(upper, -lower) / (2 ** (spec.bits - 1) - 1) if spec.symmetric else step
        clipping = (self.values - np.clip(self.values, lower, upper)) ** 2
        return (clipping + np.minimum(step**2 / 12, self.values**2)) @ self.counts


def min_max(seen: Distribution, spec: Spec, percentile: float) -> Bounds:
    return seen.lower, seen.upper


def max_abs(seen: Distribution, spec: Spec, percentile: float) -> Bounds:
    largest = max(seen.upper, -seen.lower)
    return -largest, largest


def at_percentile(seen: Distribution, spec: Spec, percentile: float) -> Bounds:
    magnitudes, totals = seen.magnitudes()
    # Rounding the rank down cuts a lone outlier even from a small sample.
    rank = np.searchsorted(totals, np.floor(totals[-1] * percentile / 100))
    return seen.within(np.inf if percentile == 100 else magnitudes[rank])


def least_squares(seen: Distribution, spec: Spec, percentile: float) -> Bounds:
    lowers, uppers = seen.within(max(seen.upper, -seen.lower) * CANDIDATE_SHARES)
    best = seen.squared_errors(lowers, uppers, spec).argmin()
    lower, upper = lowers[best], uppers[best]
    if not spec.symmetric:
        lower = lowers[seen.squared_errors(lowers, upper, spec).argmin()]
        upper = uppers[seen.squared_errors(lower, uppers, spec).argmin()]
    return lower, upper


def least_divergence(seen: Distribution, spec: Spec, percentile: float) -> Bounds:
    """Minimizes KL divergence as `ops.kl_threshold` does, but over the whole range.

    For as long as the best bound lies in the lower half of the histogram, it searches again with
    finer bins.
    """
    magnitudes, totals = seen.magnitudes()
    is_one_sided = not spec.symmetric and 0 in (seen.lower, seen.upper)
    levels = min(2 ** (spec.bits - (not is_one_sided)) - 1, 255)

    limit = max(seen.upper, -seen.lower)
    while True:
        edges = np.linspace(0, limit, levels * KL_BINS_PER_LEVEL + 1)
        below = np.interp(edges, magnitudes, totals, left=0)
        # A trace in every bin keeps the divergence finite where few values fall near the bound.
        counts = np.diff(below) + 1e-6
        ends = np.arange(len(counts), levels, -levels)
        losses = [divergence(counts[:n], totals[-1] - below[n], levels) for n in ends]
        # A bound that clips most values leaves too little to compare.
        best = edges[ends[np.argmin(np.where(below[ends] > totals[-1] / 2, losses, np.inf))]]
        if best >= limit / 2:
            return seen.within(max(best, _lowest_harmless_bound(seen.without_outliers(), spec)))
        limit = 2 * best


def _lowest_harmless_bound(seen: Distribution, spec: Spec) -> float:
    """The lowest bound whose squared error is within a few times the least.

    KL divergence counts values and ignores their size. Alone, it would clip the few large
    probabilities that carry all of an attention layer's result.
    """
    limits = max(seen.upper, -seen.lower) * CANDIDATE_SHARES
    errors = seen.squared_errors(*seen.within(limits), spec)
    return limits[errors <= KL_ERROR_ALLOWANCE * errors.min()].min()


METHODS: dict[str, Callable[..., Bounds]] = {
    "max_abs": max_abs,
    "min_max": min_max,
    "percentile": at_percentile,
    "mse": least_squares,
    "kl": least_divergence,
}
