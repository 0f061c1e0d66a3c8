"""Finds a batch's padding in the values that a model computes from it."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant._compat import type_of
from jaxquant.transform.plan import Plan
from jaxquant.transform.sites import LookupSite


def real_rows[Mask: (Array, np.ndarray)](mask: Mask | None, rows: tuple[int, ...]) -> Mask | None:
    """Reshapes a mask to broadcast to the shape `rows`, or gives None if that lacks its axes.

    `rows` may start with the mask's axes as they are, reversed or flattened. It may also have only
    the axis of examples, as after pooling.
    """
    if mask is None:
        return None
    for form in (mask, mask.T, mask.ravel()):
        if rows[: form.ndim] == form.shape:
            return form.reshape(form.shape + (1,) * (len(rows) - form.ndim))
    if rows[:1] == mask.shape[:1]:
        return mask.reshape(len(mask), -1).any(1).reshape(-1, *[1] * (len(rows) - 1))
    return None


def without_padding(mask: Array | np.ndarray | None, x: Array, fill: float = math.nan) -> Array:
    """`x`, whose last axis holds features, with `fill` in the place of its padding."""
    is_real = None if mask is None else real_rows(jnp.asarray(mask), x.shape[:-1] or x.shape)
    if is_real is None:
        return x
    return jnp.where(is_real[..., None] if x.ndim > 1 else is_real, x, fill)


def check_mask(mask: Array | np.ndarray | None, plan: Plan) -> None:
    """Raises if a mask would leave nothing out, since no layer's inputs have all of its axes."""
    if mask is None:
        return
    products = (site for site in plan.walk.sites if not isinstance(site, LookupSite))
    shapes = list(dict.fromkeys(type_of(site.x).shape for site in products))
    forms = mask.shape, mask.shape[::-1], (mask.size,)
    if shapes and not any(shape[:-1][: len(form)] == form for shape in shapes for form in forms):
        raise ValueError(
            f"A batch's mask has shape {mask.shape}, but no layer's inputs start with those axes. "
            f"They have shapes such as {', '.join(map(str, shapes[:3]))}."
        )
