"""Runs batches through versions of a model one site at a time: alone, or all side by side."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant._compat import type_of
from jaxquant.transform.plan import Plan
from jaxquant.transform.sites.base import bind
from jaxquant.transform.stepwise import Leaf, Pause, Steps, steps
from jaxquant.tuning.draft import Draft


class PlannedCall(NamedTuple):
    """One batch's call. Its `inputs` are the arrays that follow the weights."""

    plan: Plan
    inputs: list[Any]
    mask: np.ndarray | None

    def start(self, version: Draft, keeps_results: bool, follows_data: bool) -> Steps:
        """Starts an evaluation that reads its weights from `version`, and pauses at each site."""
        leaves = (Leaf(version.value, i) for i in range(len(self.plan.paths)))
        inputs = [*leaves, *map(jnp.asarray, self.inputs), *self.plan.consts]
        return steps(self.plan.walk.root, inputs, {}, keeps_results, follows_data)


def result_of(pause: Pause) -> Array:
    """Runs the equation at which an evaluation has paused, in float."""
    return bind(pause.site.eqn, list(map(pause.operand, range(len(pause.site.eqn.invars)))))


def alone(call: PlannedCall, version: Draft) -> Iterator[Pause]:
    """Runs one call, and yields each site that it reaches, also inside branches and loops."""
    run = call.start(version, keeps_results=False, follows_data=True)
    try:
        pause = next(run)
        while True:
            yield pause
            pause = run.send(result_of(pause))
    except StopIteration:
        return


def in_lockstep(
    calls: Sequence[PlannedCall], versions: Sequence[Draft]
) -> Iterator[tuple[list[Pause], Callable[[], list[Array]]]]:
    """Runs every call on every version of a model, and stops them all at each site in turn.

    It yields their pauses, ordered by version and then by call, and a function that computes their
    results. The caller may change a version's weights before it asks for those.
    """
    runs = [
        call.start(version, keeps_results=False, follows_data=False)
        for version in versions
        for call in calls
    ]
    pauses = [next(run) for run in runs]
    while True:
        if len({pause.site.leaf for pause in pauses}) > 1:
            raise ValueError("The batches take different ways through the model's weights.")
        results = cache(partial(_results, pauses, len(calls)))
        yield pauses, results
        try:
            pauses = [run.send(y) for run, y in zip(runs, results())]
        except StopIteration:
            return


def _results(pauses: list[Pause], count: int) -> list[Array]:
    """Runs each pause's equation. Every `count` in a row share one dequantized weight."""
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
