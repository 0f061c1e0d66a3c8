"""Advances many batches through several versions of a model together, one site at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxquant._compat import type_of
from jaxquant.transform.plan import Plan
from jaxquant.transform.sites.base import bind
from jaxquant.transform.stepwise import Leaf, Pause, steps
from jaxquant.tuning.draft import Draft


def in_lockstep(
    calls: Sequence[tuple[Plan, list[Any]]], versions: Sequence[Draft]
) -> Iterator[tuple[list[Pause], Callable[[], list[Array]]]]:
    """At each site, the pauses of each version's calls, and a function that gives their results."""
    paths = calls[0][0].paths

    def start(version: Draft, plan: Plan, arrays: list[Any]) -> Any:
        leaves = (Leaf(version.value, i) for i in range(len(paths)))
        inputs = [*leaves, *map(jnp.asarray, arrays[len(paths) :]), *plan.consts]
        return steps(plan.walk.root, inputs, {}, keeps_results=False)

    runs = [start(version, *call) for version in versions for call in calls]
    pauses = [next(run) for run in runs]
    while True:
        if len({paths[next(pause.site.view.pieces()).leaf] for pause in pauses}) > 1:
            raise ValueError("The batches take different ways through the model's weights.")
        results = cache(partial(_results, pauses, len(calls)))
        yield pauses, results
        try:
            pauses = [run.send(y) for run, y in zip(runs, results())]
        except StopIteration:
            return


def _results(pauses: list[Pause], count: int) -> list[Array]:
    """Each `count` runs in a row share their weights, which are made only once."""
    results, w = [], None
    for i, pause in enumerate(pauses):
        site = pause.site
        shape = type_of(site.eqn.invars[site.operand]).shape
        if w is None or i % count == 0 or not pause.is_fixed or w.shape != shape:
            w = pause.operand(site.operand)
        numbers = range(len(site.eqn.invars))
        results.append(
            bind(site.eqn, [w if n == site.operand else pause.operand(n) for n in numbers])
        )
    return results
