"""The clipping threshold that loses the least information, as Paddle finds it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxquant.ops.arguments import largest_code


def kl_threshold(histogram: ArrayLike, bin_width: ArrayLike, bits: int = 8) -> ArrayLike:
    """Finds the clipping threshold of least KL divergence for a histogram of magnitudes.

    It is computed on the host in float64. Since it never clips below half the range, one far
    outlier defeats it; `calibrate` searches the whole range instead.

    Args:
        histogram: The counts of `|x|` in equal bins from zero. It needs at least `2^bits - 1` bins.
        bin_width: The width of one bin.
        bits: The width of a code, from 2 to 16.

    Returns:
        The bound on `|x|`, which is the middle of a bin.

    Examples:
        >>> import jaxquant as jq
        >>> jq.ops.kl_threshold([9, 5, 2, 1, 0, 0, 0, 0], bin_width=1.0, bits=2)
        3.5
    """
    levels = largest_code(bits)
    if np.ndim(histogram) != 1 or (np.shape(histogram)[0] - 1) // 2 < levels:
        raise ValueError(
            f"A histogram for {bits} bits must be a vector of at least {2 * levels + 1} bins, "
            f"got shape {np.shape(histogram)}."
        )
    best = partial(_best_bin, levels=levels)
    if isinstance(histogram, jax.core.Tracer):
        bin_type = jax.ShapeDtypeStruct((), jnp.int32)
        best_bin = jax.pure_callback(best, bin_type, histogram, vmap_method="sequential")
        return (best_bin + 0.5) * bin_width
    return (float(best(histogram)) + 0.5) * bin_width


def divergence(counts: np.ndarray, clipped: float, levels: int) -> float:
    """The KL divergence between a clipped histogram and its quantized form.

    The first is `counts`, with the `clipped` values added to its last bin. The second is `counts`
    spread evenly within each of `levels` groups of bins.
    """
    groups = np.minimum(np.arange(len(counts)) // (len(counts) // levels), levels - 1)
    p = np.append(counts[:-1], counts[-1] + clipped)
    used = p != 0
    q = (np.bincount(groups, counts) / np.maximum(np.bincount(groups, used), 1))[groups][used]
    p = p[used] / p.sum()
    return float(np.sum(p * np.log(p * q.sum() / q)))


def _best_bin(histogram: ArrayLike, levels: int) -> np.int32:
    counts = np.asarray(histogram, np.float64)
    if not (np.isfinite(counts) & (counts >= 0)).all():
        raise ValueError("A histogram's counts must be finite, and not negative.")
    middle = (len(counts) - 1) // 2
    ends = [end for end in range(middle, len(counts)) if counts[end - 1]]
    if not ends:
        return np.int32(np.flatnonzero(counts[: middle + 1]).max(initial=0))
    return np.int32(min(ends, key=lambda end: divergence(counts[:end], counts[end:].sum(), levels)))
