"""Finds static ranges by running the float model over some batches."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import length_hint
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

from jaxquant._compat import standard_promotion
from jaxquant._errors import unknown
from jaxquant.arrays import Spec
from jaxquant.ranges import Range
from jaxquant.ranges.range import SETTLED
from jaxquant.scale_table import ScaleAlgo
from jaxquant.transform import Quantized
from jaxquant.transform.keywords import refusing_shared_keywords
from jaxquant.transform.quantized import check_quantized
from jaxquant.transform.run import run
from jaxquant.transform.skeleton import Skeleton
from jaxquant.transform.static import StaticRange
from jaxquant.transform.tracking import Controls, SeenByRange
from jaxquant.tuning.batches import calls
from jaxquant.tuning.clipping import METHODS, Bounds, Distribution
from jaxquant.tuning.padding import check_mask, without_padding

DEFAULT_METHODS = {None: "mse", ScaleAlgo.KL: "kl"}


class _Total(NamedTuple):
    """The extremes and the histogram of each layer of one range, over all batches so far."""

    lower: np.ndarray
    upper: np.ndarray
    histogram: np.ndarray

    def joined(self, other: "_Total") -> "_Total":
        lower, upper = np.minimum(self.lower, other.lower), np.maximum(self.upper, other.upper)
        return _Total(lower, upper, self.histogram + other.histogram)


@refusing_shared_keywords
def calibrate(
    apply: Quantized,
    params: Any,
    batches: Iterable[Any],
    /,
    *,
    method: str | None = None,
    percentile: float = 99.99,
    **kwargs: Any,
) -> dict[str, Range]:
    """Finds the `ranges` for a static recipe, and the starting ones for weights that learn theirs.

    Memory does not grow with the data, and the result does not depend on how it is batched.

    Args:
        apply: A function from `quantized`.
        params: Its weights.
        batches: Any iterable. A `Batch` in it has keywords or a mask, a tuple is the argument list,
            and anything else the one argument.
        method: `"max_abs"`, `"min_max"`, `"percentile"` of the magnitudes, least squared error
            (`"mse"`) or least KL divergence (`"kl"`). By default the scale table's, if the
            recipe has one, and otherwise `"mse"`.
        percentile: For that method, the share of the magnitudes to keep, in percent.
        **kwargs: Passed to each call.

    Returns:
        A `Range` for each name, to pass to `apply` as `ranges=`.

    Examples:
        >>> import jaxquant as jq
        >>> apply = jq.quantized(lambda w, x: x @ w, "w8a8-static")
        >>> ranges = calibrate(apply, jnp.eye(2), [jnp.array([[-1.0, 3.0]])], method="min_max")
        >>> [round(float(kept.upper), 1) for kept in ranges.values()]
        [3.0]
    """
    check_quantized(apply)
    if method not in (None, *METHODS):
        raise unknown("calibration method", method, METHODS)
    if not 0 < percentile <= 100:
        raise ValueError(f"percentile must be above 0 and at most 100, got {percentile!r}.")

    controls = Controls(quantize=False, calibrating=True)
    statics: dict[str, StaticRange] = {}
    between_layers: set[str] = set()
    conditional: set[StaticRange] = set()

    @partial(jax.jit, static_argnums=0)
    def watch(
        skeleton: Skeleton, arrays: list[Any], mask: Array | None
    ) -> tuple[dict[str, Range], SeenByRange]:
        args, keywords = skeleton.fill(arrays)
        plan = apply.plan(args, keywords, controls)
        check_mask(mask, plan)
        statics.update(plan.static.kept)
        between_layers.update(plan.static.between_layers())
        conditional.update(filter(plan.static.is_conditional, plan.static.kept.values()))
        # Dropping the result lets XLA skip all that follows the last site.
        return run(plan, controls._replace(without_padding=partial(without_padding, mask)))[1:]

    totals: dict[str, _Total] = {}
    arguments, count = calls(params, batches, kwargs, "Calibration"), length_hint(batches) or None
    for call in tqdm(arguments, "Calibrating", count, delay=1, leave=False):
        ranges, seen_by_name = watch(*Skeleton.split((call.args, call.kwargs)), call.mask)
        for name, seen in jax.device_get(seen_by_name).items():
            new = _Total(seen.lower, seen.upper, seen.histogram.astype(np.int64))
            totals[name] = totals[name].joined(new) if name in totals else new
    if not ranges:
        raise ValueError(
            "This recipe has no ranges to calibrate. Use 'w8a8-static' or Recipe(static=True)."
        )

    for name, static in statics.items():
        if (totals[name].upper < 0).all() and static not in conditional:
            raise ValueError(
                f"No calibration batch reached {name!r} with anything but NaN, so its range is "
                "unknown."
            )
        chosen = METHODS[method or DEFAULT_METHODS.get(static.algo, "min_max")]
        choose = partial(chosen, spec=static.spec, percentile=percentile)
        ranges[name] = _choose_range(totals[name], static.spec, choose, name in between_layers)
    return ranges


@standard_promotion()
def _choose_range(
    seen: _Total, spec: Spec, choose: Callable[[Distribution], Bounds], is_optional: bool
) -> Range:
    """Chooses each layer's bounds from its histogram.

    The range is left unset, so that its values stay float, if only zeros were seen. So is one that
    `is_optional`, if it would flatten a cluster of small values.
    """
    bounds = np.zeros((*seen.upper.shape, 2), np.float32)
    has_values = (seen.upper > 0) | (seen.lower < 0)
    is_unset = not has_values.any()
    for layer in np.ndindex(seen.upper.shape):
        # A layer that no batch picked, such as a rare expert, takes the others' values.
        own = layer if has_values[layer] else ()
        histogram = seen.histogram[own].reshape(-1, seen.histogram.shape[-1]).sum(0)
        values = Distribution.of(histogram, np.min(seen.lower[own]), np.max(seen.upper[own]))
        if len(values.counts):
            bounds[layer] = choose(values)
            reach = float(abs(bounds[layer]).max())
            is_unset |= is_optional and values.has_lost_cluster(reach, spec)
    weight = None if is_unset else jnp.full(seen.upper.shape, SETTLED, jnp.float32)
    lower, upper = jnp.unstack(bounds, axis=-1)
    return Range(*Range(lower, upper, weight).bounds(spec), weight)
