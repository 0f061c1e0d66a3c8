"""Converts a model with the help of data, one matrix at a time, in the order in which they run."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from jaxquant._compat import type_of
from jaxquant.arrays import QArray, dequantize
from jaxquant.arrays.matrices import Matrices
from jaxquant.transform import Quantized
from jaxquant.transform.plan import Plan, Skeleton
from jaxquant.transform.quantized import plan_call, store_weights
from jaxquant.transform.sites import Lookup, Site
from jaxquant.transform.sites.base import bind
from jaxquant.transform.stepwise import Pause, entered_sites, steps
from jaxquant.transform.views import Piece
from jaxquant.tree import is_stored
from jaxquant.tuning.batches import calls
from jaxquant.tuning.gptq import round_matrix
from jaxquant.tuning.moments import Moments


def tune(apply: Quantized, params: Any, batches: Iterable[Any], /, **kwargs: Any) -> Any:
    """`convert`, with the codes and scales that keep the outputs on `batches` closest to float.

    Each matrix is fitted, on the inputs it gets in the quantized model, to its outputs in the
    float one, and then rounded so that the errors of its rows cancel. The result has the recipe's
    own formats, and so its size and speed. `batches` and the keywords are as for `calibrate`.
    """
    plans: dict[Any, Plan] = {}
    planned = []
    for args in calls(params, batches, "Tuning"):
        skeleton, arrays = Skeleton.split((args, kwargs))
        key = skeleton, tuple((x.shape, x.dtype) for x in arrays)
        plans[key] = plans.get(key) or plan_call(apply, args, kwargs)
        planned.append((plans[key], arrays))
    tuner = _Tuner(planned)
    tuner.tune_shared()
    tuner.tune_in_order()
    return Skeleton.split(params)[0].fill(tuner.stored)


class _Tuner:
    """`stored` starts as plain rounding, which a weight keeps if no site of it can be tuned."""

    def __init__(self, planned: list[tuple[Plan, list[Any]]]) -> None:
        self.calls, self.plan = planned, planned[0][0]
        self.floats = list(self.plan.arrays[: len(self.plan.paths)])
        self.stored = store_weights(self.floats, self.plan.weights, {})
        self.weights = self.plan.weights
        # A weight that is used again later must be settled before anything is fitted to it.
        uses = Counter(piece.leaf for site in self.plan.walk.sites for piece in site.view.pieces())
        self.shared: set[int] = set()
        self.single: set[int] = set()
        for site, scans in entered_sites(self.plan.walk.root):
            if (leaf := self._tunable(site)) is not None:
                keys = {key for key, _ in site.view.indexed()}
                is_single = uses[leaf] == 1 and keys == set(scans)
                (self.single if is_single else self.shared).add(leaf)

    def tune_shared(self) -> None:
        """Tunes the weights that several steps use, on the float model's inputs."""
        if not self.shared:
            return
        totals: dict[tuple[int, int], Moments] = {}
        for call in tqdm(self.calls, "Measuring", delay=1, leave=False):
            for (pause,) in self._advance([self._start(*call, in_float=True)], 1):
                if (leaf := self._tunable(pause.site)) in self.shared:
                    key = self._matrix(leaf, pause)
                    moments = Moments.of(self.weights[leaf], pause)
                    totals[key] = totals[key].merge(moments) if key in totals else moments
        for key, moments in totals.items():
            self._settle(key, moments)

    def tune_in_order(self) -> None:
        """Runs all batches through the float and the quantized model together, site by site."""
        left = sum(len(self.stored[leaf].matrices().codes) for leaf in self.single)
        in_float = [True] * len(self.calls) + [False] * len(self.calls)
        runs = [self._start(*call, flag) for call, flag in zip(2 * self.calls, in_float)]
        with tqdm(desc="Tuning", total=left, delay=1, leave=False) as progress:
            for pauses in self._advance(runs, len(self.calls)) if left else ():
                if (leaf := self._tunable(pauses[0].site)) in self.single:
                    exact, actual = pauses[: len(self.calls)], pauses[len(self.calls) :]
                    each = map(partial(Moments.of, self.weights[leaf]), actual, exact)
                    self._settle(self._matrix(leaf, pauses[0]), reduce(Moments.merge, each))
                    progress.update()
                    if (left := left - 1) == 0:
                        break

    def _tunable(self, site: Site) -> Any:
        """The site's leaf, if it multiplies by the whole of one matrix that is still float."""
        if isinstance(site, Lookup) or not isinstance(site.view, Piece):
            return None
        weight = self.plan.weights[site.view.leaf]
        is_free = weight.spec and not weight.is_stored and weight.partner is None
        return site.view.leaf if is_free and site.has_input_rows(weight) else None

    def _start(self, plan: Plan, arrays: list[Any], in_float: bool) -> Any:
        def weight(i: int) -> Any:
            leaf = (self.floats if in_float else self.stored)[i]
            return dequantize(leaf) if is_stored(leaf) else jnp.asarray(leaf)

        count = len(self.floats)
        inputs = [*(partial(weight, i) for i in range(count)), *map(jnp.asarray, arrays[count:])]
        return steps(plan.walk.root, inputs, {}, keeps_results=False)

    def _advance(self, runs: list[Any], count: int) -> Iterator[list[Pause]]:
        """Yields the runs' pauses at each site. Each `count` runs in a row share their weights."""
        pauses = [next(run) for run in runs]
        while True:
            if len({self.plan.paths[next(p.site.view.pieces()).leaf] for p in pauses}) > 1:
                raise ValueError("The batches take different ways through the model's weights.")
            yield pauses
            w: Any = None
            try:
                for i, (run, pause) in enumerate(zip(runs, pauses)):
                    site = pause.site
                    is_same = (
                        pause.is_fixed
                        and w is not None
                        and i % count
                        and w.shape == type_of(site.eqn.invars[site.operand]).shape
                    )
                    w = w if is_same else pause.operand(site.operand)
                    numbers = range(len(site.eqn.invars))
                    operands = [w if n == site.operand else pause.operand(n) for n in numbers]
                    pauses[i] = run.send(bind(site.eqn, operands))
            except StopIteration:
                return

    def _matrix(self, leaf: int, pause: Pause) -> tuple[int, int]:
        return leaf, pause.site.matrix(self.weights[leaf], pause.indices)

    def _settle(self, key: tuple[int, int], moments: Moments) -> None:
        (leaf, matrix), q = key, self.stored[key[0]]
        w = q.layout.to_matrices(jnp.asarray(self.floats[leaf], jnp.float32))[matrix]
        tuned = round_matrix(w, moments, q.spec)
        stack: Matrices = jax.tree.map(
            lambda all_, one: all_.at[matrix].set(one[0]), q.matrices(), tuned
        )
        self.stored[leaf] = QArray.of(stack, q.layout, q.dtype)
