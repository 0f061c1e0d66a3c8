"""Stores one matrix as well as the chosen methods can, given what it multiplies."""

import math
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant.arrays import Spec
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.matrices import Matrices
from jaxquant.tuning.gptq import round_matrix
from jaxquant.tuning.moments import Moments

# Larger rotations gain nothing with groups of 32.
HADAMARD_BLOCK = 32
LEAST_DAMPING = 0.03
# How much of each input's magnitude a scaling tries to move into the weight.
SCALING_POWERS = (0.0, 0.25, 0.5, 0.75)


class Stored(NamedTuple):
    matrices: Matrices
    basis: Basis | None


class Problem(NamedTuple):
    """The best matrix is that of least `error.T @ hessian @ error`, measured from `target`."""

    target: Array
    hessian: Array

    @classmethod
    def of(cls, w: Array, moments: Moments) -> "Problem | None":
        """None if the data says nothing, as one row, which may be chance, does."""
        hessian = np.asarray(moments.inputs, np.float64)
        energy = hessian.diagonal().mean()
        if not (np.isfinite(hessian).all() and energy > 0 and moments.rows > 1):
            return None
        # The fewer the samples, the less they are trusted.
        scarcity = len(w) / float(moments.rows)
        damping = max(LEAST_DAMPING, 0.2 * scarcity, (scarcity / 2) ** 2)
        # An input that was never seen may yet be as loud as any.
        is_dead = hessian.diagonal() == 0
        hessian = hessian / energy + np.diag(damping + is_dead / (1 - is_dead.mean()))
        if (drift := moments.drift(w)) is not None and jnp.isfinite(drift).all():
            w += np.linalg.solve(hessian, np.asarray(drift) / energy).astype(np.float32)
        return cls(w, jnp.asarray(hessian, jnp.float32))

    def store(self, spec: Spec, basis: Basis | None, compensates: bool) -> Stored:
        target, hessian = _in_basis(self, basis)
        if compensates:
            return Stored(round_matrix(target, np.asarray(hessian, np.float64), spec), basis)
        return Stored(_round(target[None], spec), basis)

    def best(self, options: list[Stored]) -> Stored:
        losses = [_loss(self, option) for option in options]
        return options[int(np.nan_to_num(losses, nan=np.inf).argmin())]

    def choose_basis(self, spec: Spec, methods: Collection[str]) -> Basis | None:
        block = math.gcd(len(self.target), HADAMARD_BLOCK) if "hadamard" in methods else 1
        if "scaling" not in methods:
            return Basis(block=block) if block > 1 else None
        # Compensation already spares the loud inputs, so it wants little of their magnitude.
        powers = SCALING_POWERS[1:2] if "gptq" in methods else SCALING_POWERS
        bases = [Basis(_scaling(self, power), None, block) for power in powers]
        return self.best([self.store(spec, basis, False) for basis in bases]).basis


_round = jax.jit(Matrices.quantize, static_argnums=1)


@jax.jit
def _scaling(problem: Problem, power: float) -> Array:
    """SmoothQuant's balance, with root mean squares in the place of maxima."""
    rows = (problem.target**2).mean(1)
    rows = rows / jnp.maximum(rows.mean(), 1e-30) + 1e-3
    scale = rows ** ((1 - power) / 2) / problem.hessian.diagonal() ** (power / 2)
    return (scale / jnp.exp(jnp.log(scale).mean())).astype(jnp.bfloat16)[None]


@jax.jit
def _in_basis(problem: Problem, basis: Basis | None) -> Problem:
    if basis is None:
        return problem
    hessian = basis.inputs(basis.inputs(problem.hessian[None]).mT)
    return Problem(basis.to_stored(problem.target[None])[0], hessian[0])


@jax.jit
def _loss(problem: Problem, stored: Stored) -> Array:
    values = stored.matrices.dequantize()
    error = (stored.basis.from_stored(values) if stored.basis else values)[0] - problem.target
    return jnp.vdot(error, problem.hessian @ error)
