"""Finds the bias, inference batch norm, residual add and relu that follow a site.

Each link must be the only reader of the one before. So batch norm in training, which also reads
its input for the statistics, ends a chain.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from jaxquant._compat import open_jaxpr, type_of
from jaxquant.kernels.layer import Window
from jaxquant.transform.control import called_jaxpr
from jaxquant.transform.sites.base import Form
from jaxquant.transform.static.flow import UNBOUNDED, Bounds, Chain, Flow

RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
POOLS = {"reduce_window_max": "max", "reduce_window_sum": "sum"}


def extend(chain: Chain, channel: int | None, flow: Flow, claimed: set[int]) -> None:
    """Grows a chain whose result has its channels on the given axis, as far as it goes."""
    while channel is not None and len(readers := flow.readers[chain.result]) == 1:
        (position,) = readers
        if position is None or position in claimed:
            return
        eqn = flow.jaxpr.eqns[position]
        channel = _absorb(chain, eqn, channel, flow)
        if channel is not None:
            chain.positions.append(position)
            chain.result = eqn.outvars[0]
            claimed.add(position)


def _absorb(chain: Chain, eqn: JaxprEqn, channel: int, flow: Flow) -> int | None:
    """Adds an equation to the epilogue, and returns its result's channel axis; or None."""
    name, shape = eqn.primitive.name, type_of(chain.result).shape
    if len(eqn.outvars) != 1 or not jnp.issubdtype(type_of(eqn.outvars[0]).dtype, jnp.floating):
        return None
    new_shape = type_of(eqn.outvars[0]).shape
    if name in RESHAPES:
        keeps_order = name != "reshape" or eqn.params["dimensions"] is None
        if not keeps_order or [n for n in shape if n != 1] != [n for n in new_shape if n != 1]:
            return None
        before = math.prod(shape[:channel]), shape[channel]
        axes = [i for i, n in enumerate(new_shape) if (math.prod(new_shape[:i]), n) == before]
        return axes[-1] if axes else None
    if new_shape != shape:
        return None
    if name == "convert_element_type":
        return channel
    known = [chain.bounds if var is chain.result else None for var in eqn.invars]
    if bounds := clamp_bounds(eqn, known):
        chain.bounds = bounds
        return channel
    if name not in ("add", "sub", "mul", "div") or chain.residual or chain.bounds != UNBOUNDED:
        return None
    is_left = eqn.invars[1] is chain.result
    other = eqn.invars[0 if is_left else 1]
    if flow.is_data(other):
        if name != "add" or type_of(other).shape != shape:
            return None
        chain.residual = other
    elif all(n == 1 or i == channel for i, n in enumerate(type_of(other).shape)):
        if name == "div" and is_left:
            return None
        chain.affine.append((name, other, is_left))
    else:
        return None
    return channel


def clamp_bounds(eqn: JaxprEqn, inputs: Sequence[Any]) -> Bounds | None:
    """If an equation only clamps its one input that has bounds, as relu does, the new bounds."""
    result = _clamp(eqn, inputs)
    return result if isinstance(result, tuple) else None


def _clamp(eqn: JaxprEqn, inputs: Sequence[Any]) -> Bounds | float | None:
    """Evaluates an equation on bounds, known numbers and None for anything else."""
    values = [_number(var) if x is None else x for var, x in zip(eqn.invars, inputs)]
    name = eqn.primitive.name
    if None in values or len(eqn.outvars) != 1:
        return None
    if name in ("jit", "custom_jvp_call"):
        jaxpr, _ = open_jaxpr(called_jaxpr(eqn))
        known = dict(zip(map(id, jaxpr.invars), values))
        for inner in jaxpr.eqns:
            result = _clamp(inner, [known.get(id(var)) for var in inner.invars])
            known.update((id(var), result) for var in inner.outvars)
        return known.get(id(jaxpr.outvars[0]))
    if name == "convert_element_type" and jnp.issubdtype(eqn.params["new_dtype"], jnp.floating):
        return values[0]
    limits = [value for value in values if isinstance(value, float)]
    if name not in ("max", "min") or len(limits) != 1:
        return None
    lower, upper = next(value for value in values if isinstance(value, tuple))
    choose = max if name == "max" else min
    return choose(lower, limits[0]), choose(upper, limits[0])


def _number(var: Any) -> float | None:
    return float(var.val) if isinstance(var, Literal) and not type_of(var).shape else None


def pool_form(eqn: JaxprEqn) -> Form | None:
    """How a pooling runs on the layer kernel, if it is over one or two axes of images."""
    p, shape = eqn.params, type_of(eqn.invars[0]).shape
    parts = p["window_dimensions"], p["window_strides"], p["window_dilation"], p["padding"]
    still = [i for i, axis in enumerate(zip(*parts)) if axis == (1, 1, 1, (0, 0))]
    is_image = len(shape) in (3, 4) and len(still) >= 2 and still[0] == 0
    if not is_image or set(p["base_dilation"]) != {1}:
        return None
    moving = [i for i in range(1, len(shape)) if i != still[-1]]
    order = (0, *moving, still[-1])
    size, strides, dilation, padding = ([part[i] for i in moving] for part in parts)
    window = Window.over(POOLS[eqn.primitive.name], size, strides, dilation, padding)
    return Form(window, order, order)
