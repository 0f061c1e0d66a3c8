"""Stores one matrix as well as the chosen methods can, given what it multiplies."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant.arrays import QArray, dequantize
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.matrices import Matrices
from jaxquant.tuning import gptq

# Larger rotations gain nothing with groups of 32.
HADAMARD_BLOCK = 32
# What is added to a Hessian's diagonal, as a share of its mean.
LEAST_DAMPING, LEAST_OUTPUT_DAMPING = 0.1, 0.3
# What each column counts for at least, as a share of the mean.
LEAST_COLUMN_WEIGHT = 0.2
# How much of each input's magnitude a scaling tries to move into the weight.
SCALING_POWERS = (0.0, 0.25, 0.5, 0.75)


class Hessian(NamedTuple):
    """The damped Hessian `products * gain + diag(damping)`, which is formed only when needed.

    Attributes:
        products: `[part, size, size]`: the sums of `x.T @ x`.
        gain: `[part, 1, 1]`, which brings the mean of each diagonal to one.
        damping: `[part, size]`.
    """

    products: Array
    gain: Array
    damping: Array

    @classmethod
    def of(cls, products: Array, count: int, least_damping: float) -> "Hessian | None":
        """Damps the sums of `count` rows. It gives None if they are too few, zero or not finite."""
        diagonal = np.asarray(_diagonal(products), np.float64)
        if not (np.isfinite(diagonal).all() and diagonal.any() and count > 1):
            return None
        energy, is_dead = diagonal.mean(1, keepdims=True), diagonal == 0
        # The fewer the samples, the less they are trusted.
        scarcity = diagonal.shape[1] / count
        damping = max(least_damping, 0.2 * scarcity, (scarcity / 2) ** 2)
        # An input that was always zero here may be as large as any other on new data.
        alive = np.maximum(1 - is_dead.mean(1, keepdims=True), 1 / diagonal.shape[1])
        gain = 1 / np.maximum(energy, 1e-36)
        return cls(products, jnp.float32(gain[..., None]), jnp.float32(damping + is_dead / alive))

    def whole(self) -> Array:
        identity = jnp.eye(self.products.shape[-1], dtype=jnp.float32)
        return self.products * self.gain + identity * self.damping[:, None]

    def times(self, x: Array) -> Array:
        return self.products @ x * self.gain + self.damping[..., None] * x


class Problem(NamedTuple):
    """What decides the best rounding of one matrix.

    The best is the one whose outputs are nearest to those of `w`, corrected by `drift`.

    Attributes:
        w: The float matrix, `[depth, column]`.
        inputs: The Hessian of its rows, for each equal run of columns that has its own inputs.
        outputs: The Hessian of its columns in segments, if some errors matter more than others.
        energy: How much each column matters, if that is known.
        drift: What `moments.drift` gives, if the matrix is to be fitted.
    """

    w: Array
    inputs: Hessian
    outputs: Hessian | None
    energy: np.ndarray | None
    drift: Array | None

    def improve(self, present: QArray, methods: Collection[str], may_gain_basis: bool) -> QArray:
        """The better of `present` and what `methods` make of the matrix."""
        start = replace(present, basis=self._choose_basis(present, methods, may_gain_basis))
        target = _unrounded(start, self.w)
        if self.drift is not None or "gptq" in methods:
            rows = gptq.factor_rows(_in_basis(self.inputs, start.basis), start.spec)
        if self.drift is not None:
            target += _join(gptq.solve(rows, _pull(self, start.basis)))
        if "gptq" in methods:
            columns = self.outputs and gptq.factor_columns(_whole(self.outputs))
            matrices = gptq.round_matrix(target, rows, columns, start.spec)
        else:
            matrices = _round(target[None], start.spec)
        return self._best([present, start.with_matrices(matrices)])

    def _best(self, options: list[QArray]) -> QArray:
        losses = [_loss(self, option) for option in options]
        return options[int(np.nan_to_num(losses, nan=np.inf).argmin())]

    def _choose_basis(self, q: QArray, methods: Collection[str], may_gain: bool) -> Basis | None:
        """The basis to round in. One that `q` has keeps its form, with a new scale and mean."""
        basis, block = q.basis, math.gcd(len(self.w), HADAMARD_BLOCK)
        if may_gain and basis is None and "hadamard" in methods and block > 1:
            basis = Basis(block=block)
        if basis and basis.mean is not None and self.energy is not None:
            basis = basis.centred(_mean_column(self, self.w)[None].astype(basis.mean.dtype))
        has_scale = basis is not None and basis.scale is not None
        if "scaling" not in methods or not (may_gain or has_scale):
            return basis
        dtype = jnp.bfloat16 if basis is None or basis.scale is None else basis.scale.dtype
        # GPTQ already protects the rows that meet large inputs, so a weak scaling suits it best.
        powers = SCALING_POWERS[1:2] if "gptq" in methods else SCALING_POWERS
        scales = (_scaling(self, basis or Basis(), power).astype(dtype) for power in powers)
        bases = [replace(basis or Basis(), scale=scale) for scale in scales]
        if len(bases) == 1:
            return bases[0]
        return self._best([round_plainly(replace(q, basis=each), self.w) for each in bases]).basis


@jax.jit
def round_plainly(q: QArray, w: Array) -> QArray:
    """The matrix `w` at the levels nearest to it, in the format and basis of `q`."""
    return q.with_matrices(Matrices.quantize(_unrounded(q, w)[None], q.spec, packing=q.packing))


_round = jax.jit(Matrices.quantize, static_argnums=1)
_whole = jax.jit(Hessian.whole)
_diagonal = jax.jit(lambda products: products.diagonal(0, 1, 2))
_unrounded = jax.jit(lambda q, w: q.unrounded(w)[0])


def _split(w: Array, parts: int) -> Array:
    """Cuts `[depth, column]` into equal runs of columns, `[part, depth, column]`."""
    return w.reshape(len(w), parts, -1).swapaxes(0, 1)


def _join(parts: Array) -> Array:
    return parts.swapaxes(0, 1).reshape(parts.shape[1], -1)


@jax.jit
def _mean_column(problem: Problem, values: Array) -> Array:
    """The mean of the columns, weighted by energy so that an output head's likely tokens count."""
    if problem.energy is None:
        return values.mean(1)
    weights = problem.energy + LEAST_COLUMN_WEIGHT * problem.energy.mean()
    return values @ weights / weights.sum()


@jax.jit
def _scaling(problem: Problem, basis: Basis, power: float) -> Array:
    """SmoothQuant's balance, with root mean squares in the place of maxima."""
    w, inputs = problem.w, problem.inputs
    rows = _mean_column(problem, (w if basis.mean is None else w - basis.mean.T) ** 2)
    rows = rows / jnp.maximum(rows.mean(), 1e-30) + 1e-3
    loudness = (_diagonal(inputs.products) * inputs.gain[..., 0] + inputs.damping).mean(0)
    scale = rows ** ((1 - power) / 2) / loudness ** (power / 2)
    scale = (scale / jnp.exp(jnp.log(scale).mean()))[None]
    return scale if basis.scale is None else jnp.copysign(scale, basis.scale)


def _in_basis(hessian: Hessian, basis: Basis | None) -> Array:
    """The Hessian of inputs in a basis. It turns one side at a time, to reuse its memory."""
    whole = _whole(hessian)
    return whole if basis is None else _turn(_turn(whole, basis), basis)


@jax.jit(donate_argnums=0)
def _turn(hessian: Array, basis: Basis) -> Array:
    return basis.inputs(hessian).mT


@jax.jit
def _pull(problem: Problem, basis: Basis | None) -> Array:
    """The drift in a basis and in the Hessian's units. Solving for it gives the fitted change."""
    assert problem.drift is not None
    pull = _split(problem.drift, len(problem.inputs.gain)) * problem.inputs.gain
    return basis.inputs(pull.mT).mT if basis else pull


@jax.jit
def _loss(problem: Problem, q: QArray) -> Array:
    """The weighted squared error of the outputs of `q`, up to a constant."""
    error = dequantize(q) - problem.w
    slope = problem.inputs.times(_split(error, len(problem.inputs.gain)))
    slope = _join(slope if problem.drift is None else slope - 2 * _pull(problem, None))
    if problem.outputs is None:
        return _mean_column(problem, error * slope).sum()
    segments, width, _ = problem.outputs.products.shape
    padding = [(0, 0), (0, segments * width - error.shape[1])]
    error, slope = (_split(jnp.pad(x, padding), segments).mT for x in (error, slope))
    return jnp.vdot(error, problem.outputs.times(slope))
