"""Runs a product's norm and basis on one row of inputs, on the way to rounding it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import PyTreeDef

from jaxquant.kernels.cpu.activations import FLOATS, LANES
from jaxquant.kernels.cpu.functions import evaluate
from jaxquant.kernels.cpu.hadamard import LARGEST_BLOCK, write_rotation
from jaxquant.kernels.decoding import load_floats
from jaxquant.kernels.operands import Before, Coded
from jaxquant.kernels.program import Program
from jaxquant.native.codegen import Value, Variable

# A row is prepared on the stack.
LONGEST_ROW = 2**15
FLOAT_DTYPES = (jnp.float32, jnp.bfloat16)

# A `Before` in a kernel, with an address in the place of each array.
Addresses = Any


def fits_prologue(x: Array | Coded, before: Before) -> bool:
    basis = before.basis
    is_simple = basis is None or (basis.order is None and basis.block <= LARGEST_BLOCK)
    are_floats = all(part.dtype in FLOAT_DTYPES for part in jax.tree.leaves(before))
    return is_simple and are_floats and x.shape[-1] <= LONGEST_ROW


@dataclass(frozen=True)
class Prologue:
    """`tree` is the structure of the product's `Before`, and `dtypes` those of its arrays."""

    norm: Program | None
    tree: PyTreeDef
    dtypes: tuple[str, ...]

    @classmethod
    def of(cls, before: Before, norm: Program | None) -> "Prologue":
        leaves, tree = jax.tree.flatten(before)
        return cls(norm, tree, tuple(leaf.dtype.name for leaf in leaves))

    def prepared(
        self,
        before: Addresses,
        x: Value,
        depth: Value,
        batch: Value,
        matrix: Value,
        out: Value,
    ) -> Value:
        """The address of what the row at `x` becomes, which is `out` unless nothing changes."""
        f, basis = x.f, before.basis
        if not (self.norm or basis):
            return x
        sums = dict[int, Value]()
        dtypes = dict(zip(jax.tree.leaves(before), self.dtypes))

        def load(term: Value, row: Value, at: Value, mask: Value | None) -> Value:
            return load_floats(term, row * depth + at, dtypes[term], LANES, mask)

        def value(at: Value, mask: Value | None, result: int = -1) -> Value:
            inputs = [(x + at * 4).load(FLOATS, mask)]
            inputs += [load(term, batch, at, mask) for term in before.by_channel]
            return evaluate(self.norm, inputs, sums, result) if self.norm else inputs[0]

        def total(step: int) -> Value:
            running = Variable(f.value(0, FLOATS))

            def add(at: Value, mask: Value | None) -> None:
                terms = value(at, mask, step)
                running.value += terms if mask is None else f.select(mask, terms, 0)

            f.over_lanes(0, depth, LANES, add)
            return running.value.sum().splat(LANES)

        def store(at: Value, mask: Value | None) -> None:
            y = value(at, mask)
            if basis and basis.scale is not None:
                y *= load(basis.scale, matrix, at, mask)
            (out + at * 4).store(y, mask)

        for position, step in enumerate(self.norm.steps if self.norm else ()):
            if step.operation == "reduce_sum":
                sums[position] = total(*step.operands)
        if self.norm or basis.scale is not None:
            f.over_lanes(0, depth, LANES, store)
            x = out
        if basis and basis.block > 1:
            write_rotation(x, out, f.value(0), depth * 4, basis.block)
            x = out
        return x
