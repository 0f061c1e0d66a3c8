"""Takes a model's matrices in turn: measures what each multiplies, and stores it anew."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from jaxquant.arrays import Role
from jaxquant.transform.sites import ConvolutionSite, LookupSite, MatmulSite
from jaxquant.transform.stepwise import Pause
from jaxquant.transform.views import Piece
from jaxquant.tuning.bias import channel_shift
from jaxquant.tuning.draft import Draft
from jaxquant.tuning.journal import Journal
from jaxquant.tuning.lockstep import PlannedCall, alone, in_lockstep
from jaxquant.tuning.matrix import LEAST_DAMPING, LEAST_OUTPUT_DAMPING, Hessian, Problem
from jaxquant.tuning.moments import Moments, Samples, drift
from jaxquant.tuning.reach import Reach
from jaxquant.tuning.reads import MatrixId, Read, have_same_rows, output_rows, reads
from jaxquant.tuning.sensitivity import Sensitivity

# Shared weights are measured together for as long as their Hessians fit in this many bytes.
SHARED_BYTES = 2**31


class Tuner:
    """Improves `draft`, which starts as plain rounding. A matrix changes only for the better."""

    def __init__(
        self,
        calls: Sequence[PlannedCall],
        floats: Draft,
        draft: Draft,
        reach: Reach,
        methods: Collection[str],
        journal: Journal,
        sensitivities: dict[MatrixId, Sensitivity],
    ) -> None:
        self.calls, self.floats, self.draft = calls, floats, draft
        self.reach, self.methods, self.journal = reach, methods, journal
        self.plan, self.sensitivities = calls[0].plan, sensitivities
        # The last inputs that were measured, which queries, keys and values have in common.
        self._last: tuple[Sequence[Pause], Moments] | None = None

    def tune_shared(self) -> None:
        """Tunes the weights that several steps use, on the float model's inputs.

        They come first, since the other weights are fitted to what they compute.
        """
        for leaves in self._shared_turns():
            totals = defaultdict[MatrixId, Moments](Moments)
            wanted = {m for m in self._matrices(leaves) if not self._resume(m)}
            for call in tqdm(self.calls if wanted else (), "Measuring", delay=1, leave=False):
                for pause in alone(call, self.floats):
                    for matrix, rows in self._reads(call, pause, leaves):
                        if matrix in wanted:
                            totals[matrix].add(Samples(rows))
            for matrix in tqdm(sorted(totals), "Tuning", delay=1, leave=False):
                self._settle(matrix, totals.pop(matrix))

    def tune_in_order(self) -> None:
        """Runs all batches through the float and the quantized model together, site by site."""
        left, count = set(self._matrices(self.reach.single)), len(self.calls)
        turns = in_lockstep(self.calls, [self.floats, self.draft]) if left else ()
        with tqdm(desc="Tuning", total=len(left), delay=1, leave=False) as progress:
            for pauses, results in turns:
                exact, actual = pauses[:count], pauses[count:]
                if not (done := self._tune_site(exact, actual)):
                    continue
                if "bias" in self.methods:
                    self._correct_bias(pauses[0], results)
                progress.update(len(done))
                left -= set(done)
                if not left:
                    break

    def _tune_site(self, exact: Sequence[Pause], actual: Sequence[Pause]) -> list[MatrixId]:
        """Tunes the matrices at one site, given each call's pauses there in the two models."""
        site, single = actual[0].site, self.reach.single
        is_one_matrix = isinstance(site, ConvolutionSite) or site.form(self.plan.weights[site.leaf])
        if not (is_one_matrix and isinstance(site.view, Piece)):
            # Routing may send a row to another expert than in the float model, so none is fitted.
            by_matrix = defaultdict[MatrixId, list[np.ndarray]](list)
            for call, pause in zip(self.calls, actual):
                for matrix, rows in self._reads(call, pause, single):
                    by_matrix[matrix].append(rows)
            for matrix in sorted(by_matrix):
                if not self._resume(matrix):
                    self._settle(matrix, Moments(map(Samples, by_matrix[matrix])))
            return list(by_matrix)

        matrices = [read.matrix for read in self._reads(self.calls[0], actual[0], single)]
        for matrix in matrices:
            sensitivity = self.sensitivities.get(matrix)
            if not self._resume(matrix):
                moments = self._measure(actual, self._samples(actual, sensitivity, None))
                fitted = (
                    self._samples(actual, sensitivity, exact) if "fit" in self.methods else None
                )
                self._settle(matrix, moments, fitted)
        return matrices

    def _samples(
        self,
        actual: Sequence[Pause],
        sensitivity: Sensitivity | None,
        exact: Sequence[Pause] | None,
    ) -> Iterator[Samples]:
        """Yields each batch's rows at a site with one matrix, with the float model's if given."""
        for number, (call, pause) in enumerate(zip(self.calls, actual)):
            (read,) = reads(pause, call.plan.weights, call.mask)
            count = read.rows.shape[1]
            rows = Samples(
                read.rows, sensitivity.importance(number, count) if sensitivity else None
            )
            if exact:
                (original,) = reads(exact[number], call.plan.weights, None)
                rows = rows._replace(
                    exact=original.rows, stream_error=_stream_error(call, exact[number], pause)
                )
            yield rows

    def _measure(self, pauses: Sequence[Pause], rows: Iterator[Samples]) -> Moments:
        """Sums the moments of the rows, unless they are those that the last site read."""
        if not (self._last and all(map(have_same_rows, self._last[0], pauses))):
            self._last = None  # The old Hessian goes before the new one comes.
            self._last = pauses, Moments(rows)
        return self._last[1]

    def _settle(
        self, matrix: MatrixId, moments: Moments, fitted: Iterator[Samples] | None = None
    ) -> None:
        """Rounds one matrix as well as its moments allow, and records the result."""
        if (products := moments.total()) is None:
            # An expert may get no rows, but a lone matrix must.
            if self.plan.weights[matrix.leaf].layout.size(Role.STACK) == 1:
                path = self.plan.paths[matrix.leaf]
                raise ValueError(f"No batch gives {path!r} a row of finite inputs.")
            return
        if (inputs := Hessian.of(products, moments.count, LEAST_DAMPING)) is None:
            return
        outputs, sensitivity = None, self.sensitivities.pop(matrix, Sensitivity())
        if sensitivity.count:
            columns = jax.device_put(sensitivity.columns)
            outputs = Hessian.of(columns, sensitivity.count, LEAST_OUTPUT_DAMPING)
        w = self.draft.float_matrix(matrix, self.floats)
        may_gain_basis = matrix.leaf in self.reach.may_gain_basis - self.draft.tuned
        # An accelerator's default precision is too coarse for a Cholesky factor.
        with jax.default_matmul_precision("float32"):
            correction = drift(fitted, w) if fitted else None
            problem = Problem(w, inputs, outputs, sensitivity.energy, correction)
            best = problem.improve(self.draft.matrix(matrix), self.methods, may_gain_basis)
        self.journal.put(matrix, best)
        self.draft.set_matrix(matrix, best, self.floats)

    def _resume(self, matrix: MatrixId) -> bool:
        """Takes a matrix from the journal, if it is there."""
        if (stored := self.journal.get(matrix)) is not None:
            self.draft.set_matrix(matrix, stored, self.floats)
        return stored is not None

    def _correct_bias(self, pause: Pause, results: Callable[[], list[Array]]) -> None:
        """Moves a site's bias by the mean error of its results, if nothing else uses that bias."""
        found, owners, axis = pause.bias(), self.draft.owners, pause.site.channel_axis()
        if found and axis is not None and owners.count(owners[found[0].number]) == 1:
            (bias, sign), count = found, len(self.calls)
            masks = [call.mask for call in self.calls]
            shift = channel_shift(results()[:count], results()[count:], masks, axis)
            self.draft.shift(bias.number, bias.layers, sign * shift)

    def _reads(self, call: PlannedCall, pause: Pause, leaves: Collection[int]) -> Iterator[Read]:
        """Yields the `reads` of some leaves, with tied ones under their owner's position."""
        owners, site = self.draft.owners, pause.site
        is_wanted = any(owners[piece.leaf] in leaves for piece in site.view.pieces())
        if is_wanted and not isinstance(site, LookupSite):
            for (leaf, number), rows in reads(pause, call.plan.weights, call.mask):
                if owners[leaf] in leaves:
                    yield Read(MatrixId(owners[leaf], number), rows)

    def _matrices(self, leaves: Collection[int]) -> Iterator[MatrixId]:
        for leaf in leaves:
            count = self.plan.weights[leaf].layout.size(Role.STACK)
            yield from (MatrixId(leaf, number) for number in range(count))

    def _shared_turns(self) -> Iterator[set[int]]:
        """Yields the shared weights in sets whose Hessians fit in `SHARED_BYTES`."""
        leaves, held = set[int](), 0
        for leaf in sorted(self.reach.shared):
            count, depth, _ = self.plan.weights[leaf].layout.matrices_shape
            if leaves and held + 4 * count * depth**2 > SHARED_BYTES:
                yield leaves
                leaves, held = set(), 0
            leaves.add(leaf)
            held += 4 * count * depth**2
        yield leaves


def _stream_error(call: PlannedCall, exact: Pause, actual: Pause) -> np.ndarray | None:
    """The error of the residual stream that a site's result is added to, if there is one."""
    site = actual.site
    if exact.residual is None or actual.residual is None or not isinstance(site, MatmulSite):
        return None
    rows = output_rows(site, call.plan.weights[site.leaf], exact.residual - actual.residual)
    return None if rows is None else rows[None]
