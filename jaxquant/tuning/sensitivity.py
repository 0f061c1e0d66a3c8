"""How much the model's output depends on each layer's results: one backward pass a batch.

The pass is eager and reads each weight again on its way back, so it holds only one at a time.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from tqdm import tqdm

from jaxquant._compat import type_of
from jaxquant.transform.sites import ConvolutionSite, MatmulSite
from jaxquant.transform.sites.base import bind
from jaxquant.transform.stepwise import Pause
from jaxquant.tuning.draft import Draft
from jaxquant.tuning.gptq import STAGES
from jaxquant.tuning.lockstep import PlannedCall, result_of
from jaxquant.tuning.outputs import first_output, guess_kind, probe
from jaxquant.tuning.reach import Reach
from jaxquant.tuning.reads import MatrixId, have_same_rows, output_rows

# Only columns within a segment of at most this many make up for each other's errors.
WIDEST_SEGMENT = 768
# A row that the first output does not depend on may matter to another.
LEAST_IMPORTANCE = 0.1

Record = Callable[[Array], None]


@dataclass
class Sensitivity:
    """What the gradients `g` of one matrix's results say.

    Attributes:
        rows: For each batch's position, the size of `g` in each row, over its mean. Matrices that
            have one input add to one table, so that it is measured only once.
        columns: `[segment, column, column]`: the sum of `g.T @ g`, with rows of unit length.
        count: How many rows that sums.
        energy: Its diagonal, `[column]`. It is all that is kept for a weight with several uses.
    """

    rows: dict[int, np.ndarray] = field(default_factory=dict)
    columns: np.ndarray | None = None
    count: int = 0
    energy: np.ndarray | None = None

    def importance(self, batch: int, count: int) -> np.ndarray:
        """How much each of a batch's `count` rows counts, in the shape `[1, row, 1]`."""
        return LEAST_IMPORTANCE + self.rows.get(batch, np.zeros(count, np.float32))[None, :, None]

    def add(self, batch: int, gradients: np.ndarray, is_single: bool) -> None:
        sizes, energy, products = jax.device_get(_products(gradients, is_single))
        if not sizes.any():
            return
        self.energy = energy if self.energy is None else self.energy + energy
        if is_single:
            self.rows[batch] = self.rows.get(batch, 0) + sizes / sizes[sizes > 0].mean()
            self.columns = products if self.columns is None else self.columns + products
            self.count += int(np.count_nonzero(sizes))


def measure_sensitivities(
    calls: Sequence[PlannedCall],
    floats: Draft,
    owners: Sequence[int],
    reach: Reach,
    kind: str | None,
) -> dict[MatrixId, Sensitivity]:
    """Measures each matrix that can be tuned and that a product uses whole."""
    found, drawn = defaultdict[MatrixId, Sensitivity](Sensitivity), 0
    last: tuple[Pause, Sensitivity] | None = None

    def recorder(number: int, pause: Pause) -> Record | None:
        nonlocal last
        site = pause.site
        weight, leaf = calls[number].plan.weights[site.leaf], owners[site.leaf]
        if leaf in reach.plain or not (form := site.form(weight)) or not form.placement:
            return None
        own = found[MatrixId(leaf, int(form.placement.first_matrix(pause.indices)))]
        if last and have_same_rows(last[0], pause):
            own.rows = last[1].rows
        last = pause, own

        def record(gradients: Array) -> None:
            if (rows := output_rows(site, weight, gradients)) is not None:
                own.add(number, rows, leaf in reach.single)

        return record

    has_output = any(
        jnp.issubdtype(type_of(v).dtype, jnp.floating)
        for v in calls[0].plan.walk.root.jaxpr.outvars
    )
    used = calls if has_output else ()
    for number, call in enumerate(tqdm(used, "Weighing errors", delay=1, leave=False)):
        forward = partial(_forward, call, floats, partial(recorder, number))
        try:
            y, pull_back = jax.vjp(forward, jnp.float32(0))
        except (NotImplementedError, ValueError) as error:
            warnings.warn(f"Tuning without 'fisher', which needs gradients: {error}", stacklevel=2)
            return {}
        if jnp.isfinite(y).any():
            kind = kind or guess_kind(call.plan, y, call.mask)
            pull_back(probe(first_output(y, kind), jax.random.key(drawn), kind, call.mask))
            drawn += 1
        last = None
        del y, pull_back
    return dict(found)


def _forward(
    call: PlannedCall,
    floats: Draft,
    recorder: Callable[[Pause], Record | None],
    anchor: Array,
) -> Array:
    """The float model's first output, as a function whose derivative records the gradients."""
    run = call.start(floats, keeps_results=True, follows_data=True)
    try:
        pause = next(run)
        while True:
            is_lazy = pause.is_fixed and isinstance(pause.site, MatmulSite | ConvolutionSite)
            y = _product(pause, recorder(pause), anchor) if is_lazy else result_of(pause)
            pause = run.send(y)
    except StopIteration as end:
        results = [y() if callable(y) else y for y in end.value]
        return first_output(call.plan.results.fill(results))


def _product(pause: Pause, record: Record | None, anchor: Array) -> Array:
    """Runs a site with a derivative that calls `record`, and keeps no copy of the weight.

    The result depends on `anchor`, so that the backward pass reaches even a site whose inputs are
    the model's own.
    """
    site, side, eqn = pause.site, pause.site.operand, pause.site.eqn
    like = jax.ShapeDtypeStruct(type_of(site.x).shape, type_of(site.x).dtype)

    def multiply(x: Array, anchor: Array) -> Array:
        w = pause.operand(side)
        return bind(eqn, (x, w) if side else (w, x))

    def backward(_: None, g: Array) -> tuple[Array | None, None]:
        if record:
            record(g)
        if not jnp.issubdtype(like.dtype, jnp.floating):
            return None, None
        params = tuple(eqn.params.items())
        return _pull_back(eqn.primitive, params, side, like, pause.operand(side), g), None

    product = jax.custom_vjp(multiply)
    product.defvjp(lambda x, anchor: (multiply(x, anchor), None), backward)
    return product(pause.operand(1 - side), anchor)


@jax.jit(static_argnums=(0, 1, 2, 3))
def _pull_back(
    primitive: Primitive,
    params: tuple[tuple[str, Hashable], ...],
    side: int,
    like: jax.ShapeDtypeStruct,
    w: Array,
    g: Array,
) -> Array:
    def multiply(x: Array) -> Array:
        return primitive.bind(*((x, w) if side else (w, x)), **dict(params))

    return jax.linear_transpose(multiply, like)(g)[0]


@jax.jit(static_argnames="is_single")
def _products(g: Array, is_single: bool) -> tuple[Array, Array, Array | None]:
    """One batch's terms of `rows`, `energy` and `columns`."""
    g = jnp.where(jnp.isfinite(g), g, 0)
    g /= jnp.maximum(abs(g).max(initial=0), 1e-30)
    sizes = jnp.linalg.norm(g, axis=1)
    g /= jnp.where(sizes > 0, sizes, 1)[:, None]
    energy, segments = (g * g).sum(0), math.ceil(g.shape[1] / WIDEST_SEGMENT)
    if not is_single:
        return sizes, energy, None
    g = jnp.pad(g, [(0, 0), (0, -g.shape[1] % (segments * STAGES))])
    g = g.reshape(len(g), segments, g.shape[1] // segments)
    return sizes, energy, jnp.einsum("nsi,nsj->sij", g, g)
