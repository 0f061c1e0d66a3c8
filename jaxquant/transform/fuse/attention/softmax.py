"""Reads the equations between attention's two products as a softmax with a program on each side."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from jaxquant._compat import type_of
from jaxquant.kernels.program import Program, Step
from jaxquant.transform.fuse.attention.strides import (
    CAST,
    MOVES,
    Makers,
    Origin,
    Strides,
    as_one_axis,
    find_origin,
    moved,
)
from jaxquant.transform.fuse.capture import is_float
from jaxquant.transform.scope import Atom
from jaxquant.transform.sites.matmul import dims_by_role
from jaxquant.transform.views import Axis, Dim, Piece, Unfollowable

# None of these makes much of a small score, so a mask's effect shows at a score of zero.
ON_SCORES = ("add", "sub", "mul", "div", "neg", "max", "min", "tanh", "select_n")
SOFTMAX_INPUT = 0


class Stage(enum.Enum):
    """What a value is to `exp(score - peak) / total`."""

    SCORE = enum.auto()
    PEAK = enum.auto()
    SHIFTED = enum.auto()
    EXPONENTIAL = enum.auto()
    TOTAL = enum.auto()
    WEIGHT = enum.auto()
    # PyTorch zeroes the weights of a row whose scores are all minus infinity.
    IS_HIDDEN = enum.auto()
    IS_VISIBLE = enum.auto()
    ALL_HIDDEN = enum.auto()
    ANY_VISIBLE = enum.auto()


REDUCTIONS = {
    ("reduce_max", Stage.SCORE): Stage.PEAK,
    ("reduce_sum", Stage.EXPONENTIAL): Stage.TOTAL,
    ("reduce_and", Stage.IS_HIDDEN): Stage.ALL_HIDDEN,
    ("reduce_or", Stage.IS_VISIBLE): Stage.ANY_VISIBLE,
}
UNARY = {
    ("exp", Stage.SHIFTED): Stage.EXPONENTIAL,
    ("not", Stage.IS_HIDDEN): Stage.IS_VISIBLE,
    ("not", Stage.ANY_VISIBLE): Stage.ALL_HIDDEN,
}


class Seen(NamedTuple):
    """A value that depends on the scores.

    Attributes:
        piece: Which score each of its elements belongs to.
        step: The program's step that gives it or, within the softmax, that gives the score.
    """

    stage: Stage
    piece: Piece
    step: int


class Softmax:
    """Takes equations in order, and raises `Unfollowable` at one that does not fit.

    Attributes:
        terms: The other arrays that the programs read, and where their elements lie.
        keys: The axis of the scores that the softmax sums over.
        is_safe: Whether a row that sees no key gives zeros, and not NaN.
    """

    def __init__(self, scores: Var, factors: Sequence[tuple[str, Atom]], makers: Makers) -> None:
        self._makers, self._steps = makers, [Step("input")]
        self._scores: int | None = None
        self.terms: list[tuple[Origin, Strides]] = []
        self.keys: Axis | None = None
        self.is_safe = False
        step, piece = SOFTMAX_INPUT, Piece.whole(0, type_of(scores).shape)
        for operation, factor in factors:
            step = self._add(Step(operation, (step, self._term(factor, piece))))
        self._seen = {scores: Seen(Stage.SCORE, piece, step)}

    def seen(self, atom: Atom) -> Seen | None:
        return None if isinstance(atom, Literal) else self._seen.get(atom)

    def programs(self, weights: Seen) -> tuple[Program, Program]:
        """That before the softmax, and that from it to these weights."""
        if weights.stage != Stage.WEIGHT or self._scores is None:
            raise Unfollowable
        steps = tuple(self._steps)
        return Program(steps[: self._scores + 1]), Program(steps[: weights.step + 1])

    def take(self, eqn: JaxprEqn) -> None:
        given = list(map(self.seen, eqn.invars))
        if len(eqn.outvars) != 1:
            raise Unfollowable
        self._seen[eqn.outvars[0]] = self._result(eqn, given)

    def _result(self, eqn: JaxprEqn, given: Sequence[Seen | None]) -> Seen:
        name, stages = eqn.primitive.name, [each and each.stage for each in given]
        x, shape = next(filter(None, given)), type_of(eqn.outvars[0]).shape
        is_by_row = x.stage in REDUCTIONS.values()
        if name in (CAST, "stop_gradient") and is_float(eqn.invars[0]) and is_float(eqn.outvars[0]):
            return x
        if name in MOVES and (is_by_row or math.prod(shape) == math.prod(x.piece.shape)):
            return x._replace(piece=moved(eqn, x.piece))
        if stage := REDUCTIONS.get((name, x.stage)):
            return self._reduce(x, eqn.params["axes"])._replace(stage=stage)
        if stage := UNARY.get((name, x.stage)):
            return x._replace(stage=stage)
        if (name, stages) == ("select_n", [Stage.ALL_HIDDEN, Stage.WEIGHT, None]):
            return self._zeroed(eqn, *given[:2])
        if name == "dot_general" and is_float(eqn.outvars[0]):
            return self._scaled(eqn, x, side=stages.index(x.stage))
        if shape != x.piece.shape:
            raise Unfollowable
        if name == "max" and x.stage == Stage.PEAK and self._has_constant(eqn, -math.inf):
            return x
        if (name, stages) == ("sub", [Stage.SCORE, Stage.PEAK]):
            return self._with_row(Stage.SHIFTED, *given)
        if (name, x.stage) == ("eq", Stage.SCORE) and self._has_constant(eqn, -math.inf):
            return x._replace(stage=Stage.IS_HIDDEN)
        if (name, stages) == ("div", [Stage.EXPONENTIAL, Stage.TOTAL]) and self._scores is None:
            self._scores = x.step
            return self._with_row(Stage.WEIGHT, *given)._replace(step=SOFTMAX_INPUT)
        if {*stages} - {x.stage, None} or any(each.piece != x.piece for each in given if each):
            raise Unfollowable
        operands = [
            each.step if each else self._term(atom, x.piece)
            for each, atom in zip(given, eqn.invars)
        ]
        step = Step(name, tuple(operands))
        if x.stage == Stage.EXPONENTIAL and self._hides_again(step, x):
            return x
        is_scaled = stages.count(x.stage) == 1 and (name == "mul" or (name == "div" and given[0]))
        is_zeroed = name == "select_n" and self._has_constant(eqn, 0)
        fits_scores = name in ON_SCORES and (is_scaled or name not in ("mul", "div"))
        fits = {Stage.SCORE: fits_scores, Stage.WEIGHT: is_scaled or is_zeroed}.get(x.stage)
        if not fits or (name == "select_n" and type_of(eqn.invars[0]).dtype != jnp.bool_):
            raise Unfollowable
        return x._replace(step=self._add(step))

    def _scaled(self, eqn: JaxprEqn, x: Seen, side: int) -> Seen:
        """An `einsum` that sums nothing, as a mask of whole heads is often written."""
        (stack, summed, free), own = dims_by_role(eqn, side), dims_by_role(eqn, 1 - side)
        factor, piece = eqn.invars[1 - side], x.piece.transpose(stack + free)
        if summed or own[2] or x.stage not in (Stage.SCORE, Stage.WEIGHT) or self.seen(factor):
            raise Unfollowable
        term = self._term(
            factor, piece, lambda found: [found.dims[dim] for dim in own[0]] + [()] * len(free)
        )
        return Seen(x.stage, piece, self._add(Step("mul", (x.step, term))))

    def _reduce(self, x: Seen, dims: Sequence[int]) -> Seen:
        keys = as_one_axis([x.piece.dims[dim] for dim in dims])
        if self.keys not in (None, keys):
            raise Unfollowable
        self.keys = keys
        rows = tuple(dim for i, dim in enumerate(x.piece.dims) if i not in dims)
        return x._replace(piece=replace(x.piece, dims=rows))

    def _zeroed(self, eqn: JaxprEqn, is_hidden: Seen | None, weights: Seen | None) -> Seen:
        assert weights and self._scores is not None
        self._with_row(Stage.WEIGHT, weights._replace(step=self._scores), is_hidden)
        if not self._has_constant(eqn, 0):
            raise Unfollowable
        self.is_safe = True
        return weights

    def _with_row(self, stage: Stage, x: Seen | None, by_row: Seen | None) -> Seen:
        """Checks that each element meets its own row's peak or total, of the same scores."""
        assert x and by_row and self.keys
        first, end = self.keys.stride, self.keys.stride * len(self.keys)
        strides = Strides.of(x.piece.dims, _broadcast(by_row.piece, x.piece), by_row.piece)
        own = {place: 0 if first <= place < end else place for place in strides.by_place}
        if strides != (0, own) or x.step != by_row.step:
            raise Unfollowable
        return x._replace(stage=stage)

    def _hides_again(self, step: Step, x: Seen) -> bool:
        """Whether a step zeroes what the same mask has hidden, as `softmax(where=...)` does."""
        hiding = self._steps[x.step]
        if not (step.operation == hiding.operation == "select_n"):
            return False
        fills = (self._steps[each.operands[1]] for each in (hiding, step))
        is_same_mask = step.operands[0] == hiding.operands[0]
        return is_same_mask and [*fills] == [Step("constant", number=n) for n in (-math.inf, 0)]

    def _has_constant(self, eqn: JaxprEqn, number: float) -> bool:
        """Among its operands but a predicate."""
        inputs = (atom for atom in eqn.invars if is_float(atom))
        return any(_as_number(find_origin(x, self._makers).array) == number for x in inputs)

    def _term(
        self, atom: Atom, scores: Piece, lined_up: Callable[[Piece], Sequence[Dim]] | None = None
    ) -> int:
        """Its step. Unless it simply broadcasts, `lined_up` matches its axes to the scores'."""
        origin = find_origin(atom, self._makers)
        if (number := _as_number(origin.array)) is not None:
            return self._add(Step("constant", number=number))
        if origin.scale or not (
            is_float(origin.array) or type_of(origin.array).dtype in (jnp.bool_, jnp.int32)
        ):
            raise Unfollowable
        dims = lined_up(origin.piece) if lined_up else _broadcast(origin.piece, scores)
        strides = Strides.of(scores.dims, dims, origin.piece)
        known = [(other.array, its_strides) for other, its_strides in self.terms]
        if (origin.array, strides) not in known:
            self.terms.append((origin, strides))
            known.append((origin.array, strides))
        return self._add(Step("input", number=1 + known.index((origin.array, strides))))

    def _add(self, step: Step) -> int:
        self._steps += [step] * (step not in self._steps)
        return self._steps.index(step)


def _broadcast(piece: Piece, scores: Piece) -> Sequence[Dim]:
    return piece.dims if math.prod(piece.shape) > 1 else [()] * len(scores.dims)


def _as_number(atom: Atom) -> float | None:
    is_number = isinstance(atom, Literal) and not type_of(atom).shape and atom.val == atom.val
    return float(atom.val) if is_number else None  # type: ignore[union-attr]
