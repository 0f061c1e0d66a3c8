"""Finds the weights that `tune` left as plain rounding, for a report."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from jax import Array

from jaxquant.arrays import QArray, dequantize
from jaxquant.arrays.matrices import Matrices
from jaxquant.transform import Report
from jaxquant.transform.plan import Plan
from jaxquant.tuning.draft import Weights, find_owners
from jaxquant.tuning.reach import UNREACHED, Reach


def with_plain_rounding(
    report: Report, plan: Plan, stored: Sequence[Weights], converted: Sequence[Weights]
) -> Report:
    """Notes in a report which of the `stored` weights are plainly rounded, and why.

    `plan` is that of the float weights, and `converted` is what `convert` makes of them.
    """
    owners = find_owners(converted)
    causes, notes = Reach.of(plan, owners).plain, {}
    for i, (q, plain) in enumerate(zip(stored, converted)):
        if isinstance(q, QArray) and isinstance(plain, QArray) and q.layout == plain.layout:
            is_plain = np.asarray(_is_plain(q, plain, plan.arrays[i]))
            if count := is_plain.sum():
                share = "" if is_plain.all() else f" in {count} of {is_plain.size} matrices"
                notes[plan.paths[i]] = f"plain rounding{share}: {causes.get(owners[i], UNREACHED)}"
    rows = tuple(replace(row, plain=notes.get(row.path)) for row in report.rows)
    return replace(report, rows=rows)


@jax.jit
def _is_plain(q: QArray, converted: QArray, w: Array | QArray) -> Array:
    """Whether each matrix is plainly rounded: as `convert` does it, or in the basis of `q`.

    The second happens to a matrix whose leaf gained a basis when another one was tuned.
    """
    values = [q.layout.to_matrices(dequantize(each)) for each in (q, converted)]
    is_converted = (values[0] == values[1]).all((1, 2))
    if isinstance(w, QArray) or q.basis is None or len(is_converted) == 1:
        return is_converted
    nearest = Matrices.quantize(q.unrounded(w), q.spec, packing=q.packing)
    # A rotation's last bits depend on how it is compiled, and may move a code that lies on an edge.
    return is_converted | ((nearest.unpack()[0] == q.matrices().unpack()[0]).mean((1, 2)) > 0.999)
