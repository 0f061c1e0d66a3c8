"""Says how a plan's products run, by tracing them and asking what lowering asks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxquant._compat import type_of
from jaxquant.arrays.packing import packing_for, platform_of
from jaxquant.kernels import registry
from jaxquant.kernels.operands import UNBOUNDED
from jaxquant.kernels.product import PRODUCT
from jaxquant.kernels.ragged import RAGGED_PRODUCT
from jaxquant.kernels.siblings import SIBLINGS
from jaxquant.transform.inlining import body_of
from jaxquant.transform.nesting import is_quantized_call
from jaxquant.transform.plan import Plan
from jaxquant.transform.run import run
from jaxquant.transform.sites.base import label_of
from jaxquant.transform.tracking import Controls

# The positions of some products' weights, and whether what follows is fused into them.
Label = tuple[list[int], bool] | None


def describe_products(plan: Plan) -> dict[int, list[str]]:
    """For each leaf, a phrase for each of its products. The plan's weights must be stored."""

    def program(arrays: list[Any], consts: list[Any]) -> Any:
        return run(replace(plan, arrays=arrays, consts=consts), Controls(starts_ranges=True))[0]

    phrases = defaultdict(list)
    for eqn, label in _products(jax.make_jaxpr(program)(plan.arrays, plan.consts).eqns):
        if label:
            (leaf,), is_fused = label
            phrases[leaf].append(_phrase(eqn, is_fused, platform_of(plan.arrays[leaf].codes)))
    return phrases


def _products(eqns: Iterable[JaxprEqn], outer: Label = None) -> Iterator[tuple[JaxprEqn, Label]]:
    """An inlined `jit` stays in the jaxpr, and bears the label of what it holds."""
    for eqn in eqns:
        label = label_of(eqn) or outer
        if eqn.primitive in (PRODUCT.primitive, RAGGED_PRODUCT.primitive):
            yield eqn, label
        elif eqn.primitive is SIBLINGS.primitive and label:
            for leaf, (inner, _) in zip(label[0], _products(body_of(eqn).eqns)):
                yield inner, ([leaf], label[1])
        elif not is_quantized_call(eqn):
            for jaxpr in jaxprs_in_params(eqn.params):
                yield from _products(jaxpr.eqns, label)


def _phrase(eqn: JaxprEqn, is_fused: bool, platform: str) -> str:
    types, settings = list(map(type_of, eqn.invars)), eqn.params["settings"]
    offered = registry.on_one_device()
    if eqn.primitive is RAGGED_PRODUCT.primitive:
        chosen = registry.choose(RAGGED_PRODUCT, platform, offered, *types, **eqn.params)
        if chosen.run is not RAGGED_PRODUCT.definition:
            return f"ragged matmul ({chosen.name})"
        ((inner, _),) = _products(body_of(eqn).eqns)
        return _phrase(inner, is_fused, platform)
    (operands,) = eqn.params["tree"].unflatten(types)
    after, weights = operands.after, operands.weights
    parts = {
        "norm": settings.norm,
        "conv" if settings.window else "matmul": True,
        "scale and shift": after.scale is not None or after.shift is not None,
        "residual": after.residual is not None,
        "clamp": settings.bounds != UNBOUNDED,
        "elementwise": settings.program,
    }
    name = registry.choose(PRODUCT, platform, offered, *types, **eqn.params).name
    phrase = f"{' + '.join(filter(parts.get, parts))}{', fused' * is_fused} ({name})"
    if weights.packing == packing_for(platform, weights.spec):
        return phrase
    return f"{phrase}, slow: packed for another platform, so use jq.repack(params, {platform!r})"
