"""Converts a model with the help of data, one matrix at a time, in the order in which they run."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from tqdm import tqdm

from jaxquant._compat import standard_promotion
from jaxquant._errors import unknown
from jaxquant.ranges import Ranges
from jaxquant.transform import Quantized
from jaxquant.transform.keywords import refusing_shared_keywords
from jaxquant.transform.plan import Plan
from jaxquant.transform.quantized import check_quantized, check_stores, store_weights
from jaxquant.transform.sites import ConvolutionSite, LookupSite, Site, Weight
from jaxquant.transform.skeleton import Skeleton
from jaxquant.transform.stepwise import Pause, entered_sites
from jaxquant.transform.views import Piece
from jaxquant.tuning.batches import calls
from jaxquant.tuning.distill import distill
from jaxquant.tuning.draft import Draft
from jaxquant.tuning.lockstep import in_lockstep
from jaxquant.tuning.matrix import Problem
from jaxquant.tuning.moments import Meter, Moments, channel_shift

METHODS = ("gptq", "fit", "scaling", "hadamard", "bias", "distill")
DEFAULT_METHODS = ("gptq", "fit", "hadamard", "bias")
# One batch in this many only tells whether distilling did any good.
HOLD_OUT = 8


@standard_promotion()
@refusing_shared_keywords
def tune(
    apply: Quantized,
    params: Any,
    batches: Iterable[Any],
    /,
    *,
    methods: Collection[str] | str = DEFAULT_METHODS,
    outputs: str = "logits",
    **kwargs: Any,
) -> Any:
    """`convert`, with the codes and scales that keep the outputs on `batches` closest to float.

    The result has the recipe's own formats. `batches` and other keywords are as for `calibrate`.
    Weights that learn their ranges need `ranges=`, and are stored as `convert` stores them.

    Args:
        methods: Any of these.
            `"gptq"` rounds so that the errors of a matrix's rows cancel.
            `"fit"` first fits the matrix, on the inputs it really gets, to its float outputs.
            `"scaling"` balances each input against its row of weights, as AWQ does.
            `"hadamard"` rotates blocks of inputs, which spreads outliers out.
            `"bias"` moves a layer's bias or batch-norm mean by its mean error.
            `"distill"` then trains scales and rounding against the float model's outputs.
        outputs: For `"distill"`, what the function's first output is: `"logits"` or `"values"`.
    """
    methods = (methods,) if isinstance(methods, str) else tuple(methods)
    for method in set(methods) - set(METHODS):
        raise unknown("tuning method", method, METHODS)
    check_quantized(apply)
    kwargs, controls = apply.split_keywords(kwargs)
    plans: dict[Any, Plan] = {}
    planned, split = [], []
    for args in calls(params, batches, "Tuning"):
        skeleton, arrays = Skeleton.split((args, kwargs))
        key = skeleton, tuple((x.shape, x.dtype) for x in arrays)
        plans[key] = plans.get(key) or apply.plan(args, kwargs, controls)
        planned.append((plans[key], arrays))
        split.append((skeleton, arrays))
    held_out = split[::HOLD_OUT]
    if "distill" in methods:
        if len(split) < 2:
            raise ValueError("Distilling needs at least two batches, since it holds some out.")
        del planned[::HOLD_OUT], split[::HOLD_OUT]
    check_stores(planned[0][0])
    tuner = _Tuner(planned, methods, controls.ranges or {})
    if set(methods) - {"distill"}:
        tuner.tune_shared()
        tuner.tune_in_order()
    leaves = tuner.draft.finish()
    if "distill" in methods:
        free = sorted({tuner.draft.owners[i] for i, w in tuner.weights.items() if _is_free(w)})
        settled = list(filter(tuner.draft.has_changed, free)) if "gptq" in methods else []
        leaves = distill(apply.fn, split, held_out, leaves, free, settled, outputs)
    return Skeleton.split(params)[0].fill(leaves)


class _Tuner:
    """`draft` starts as plain rounding, which a weight keeps if no site of it can be tuned."""

    def __init__(
        self, planned: list[tuple[Plan, list[Any]]], methods: Collection[str], ranges: Ranges
    ) -> None:
        self.calls, self.plan, self.methods = planned, planned[0][0], methods
        self.weights, leaves = self.plan.weights, list(self.plan.arrays[: len(self.plan.paths)])
        plain = store_weights(leaves, self.plan.claimed | self.weights, ranges)
        self.floats, self.draft = Draft(leaves), Draft(plain)
        owners = self.draft.owners
        # Fused layers take their inputs as codes, which cannot change their basis.
        fused = [s for s in self.plan.walk.sites if isinstance(s, ConvolutionSite)]
        self.keeps_basis = {
            owners[piece.leaf]
            for site in (*fused, *self.plan.static.inputs)
            for piece in site.view.pieces()
        }
        # A weight that is used again later must be settled before anything is fitted to it.
        uses = Counter(owners[p.leaf] for site in self.plan.walk.sites for p in site.view.pieces())
        self.shared: set[int] = set()
        self.single: set[int] = set()
        self.turns = 0
        for site, scans in entered_sites(self.plan.walk.root):
            leaf, weight = self._leaf(site), self.weights[next(site.view.pieces()).leaf]
            is_single = uses[leaf] == 1 and set(dict(site.view.indexed())) == set(scans)
            if is_single and not isinstance(site, LookupSite) and _is_free(weight):
                self.single.add(leaf)
                self.turns += math.prod(size for _, size in site.view.indexed())
            elif self._tunable(site) is not None:
                self.shared.add(leaf)

    def tune_shared(self) -> None:
        """Tunes the weights that several steps use, on the float model's inputs."""
        totals: dict[tuple[int, int], Moments] = {}
        for call in tqdm(self.calls if self.shared else (), "Measuring", delay=1, leave=False):
            for (pause,), _ in in_lockstep([call], [self.floats]):
                if (leaf := self._tunable(pause.site)) in self.shared:
                    key = self._matrix(leaf, pause)
                    moments = Moments.of(self.weights[leaf], pause)
                    totals[key] = totals[key].merge(moments) if key in totals else moments
        for key, moments in totals.items():
            self._settle(*key, moments)

    def tune_in_order(self) -> None:
        """Runs all batches through the float and the quantized model together, site by site."""
        count, left, meter = len(self.calls), self.turns, Meter()
        with tqdm(desc="Tuning", total=left, delay=1, leave=False) as progress:
            for pauses, results in (
                in_lockstep(self.calls, [self.floats, self.draft]) if left else ()
            ):
                site, exact, actual = pauses[0].site, pauses[:count], pauses[count:]
                if (leaf := self._leaf(site)) not in self.single:
                    continue
                if self._tunable(site) is not None:
                    moments = meter.measure(
                        self.weights[leaf], actual, exact if "fit" in self.methods else None
                    )
                    self._settle(*self._matrix(leaf, pauses[0]), moments)
                found = pauses[0].bias() if "bias" in self.methods else None
                if found and self.draft.owners.count(self.draft.owners[found[0].number]) == 1:
                    (bias, sign), ys = found, results()
                    shift = channel_shift(ys[:count], ys[count:], site.channel_axis())
                    self.draft.shift(bias.number, bias.layers, sign * shift)
                progress.update()
                if (left := left - 1) == 0:
                    break

    def _leaf(self, site: Site) -> int:
        return self.draft.owners[next(site.view.pieces()).leaf]

    def _tunable(self, site: Site) -> Any:
        """The site's leaf, if it multiplies by the whole of one matrix that is still float."""
        if isinstance(site, LookupSite) or not isinstance(site.view, Piece):
            return None
        weight = self.plan.weights[site.view.leaf]
        return self._leaf(site) if _is_free(weight) and site.has_input_rows(weight) else None

    def _matrix(self, leaf: int, pause: Pause) -> tuple[int, int]:
        return leaf, pause.site.matrix(self.weights[leaf], pause.indices)

    def _settle(self, leaf: int, number: int, moments: Moments) -> None:
        if moments.rows == 0:
            raise ValueError(f"No batch gives {self.plan.paths[leaf]!r} a row of finite inputs.")
        draft, spec = self.draft, self.draft[leaf].spec
        problem = Problem.of(draft.float_matrix(leaf, number, self.floats[leaf]), moments)
        if problem is None:
            return
        is_first, present = not draft.has_changed(leaf), draft.matrix(leaf, number)
        may_turn = leaf not in self.keeps_basis if is_first else present.basis is not None
        basis = problem.choose_basis(spec, self.methods) if may_turn and not spec.portable else None
        best = problem.best([present, problem.store(spec, basis, "gptq" in self.methods)])
        if is_first and best.basis:
            draft.set_basis(leaf, best.basis, self.floats[leaf])
        draft.set_matrix(leaf, number, best)


def _is_free(weight: Weight) -> bool:
    has_grid = weight.is_stored or weight.partner is not None
    return weight.spec is not None and not weight.spec.learn and not has_grid
