"""Spends a size budget on the weights that matter most."""

import glob
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from tqdm import tqdm

from jaxquant._compat import standard_promotion
from jaxquant.arrays import Spec, dequantize
from jaxquant.arrays.storing import store
from jaxquant.recipe import Recipe, Rule
from jaxquant.transform.keywords import refusing_shared_keywords
from jaxquant.transform.quantized import plan_call, quantized
from jaxquant.transform.skeleton import Skeleton
from jaxquant.tree import is_float
from jaxquant.tuning.batches import Arguments, calls
from jaxquant.tuning.outputs import check_kind, first_output, float_output, guess_kind, probe
from jaxquant.tuning.padding import check_mask

SPECS = (*(Spec(f"int{bits}", group_size=32, search=True) for bits in range(2, 7)), Spec("int8"))
# With this floor, spare bytes still go to weights that get no gradient from the batches.
LEAST_CURVATURE = 1e-30


class _Option(NamedTuple):
    """The bytes that a weight takes in one format, and the predicted error of the outputs."""

    size: int
    harm: float


@standard_promotion()
@refusing_shared_keywords
def search(
    fn: Callable[..., Any],
    params: Any,
    batches: Iterable[Any],
    /,
    *,
    bits_per_weight: float,
    specs: Iterable[Spec] = SPECS,
    activations: Spec | None = None,
    outputs: str | None = None,
    **kwargs: Any,
) -> Recipe:
    """Chooses a format for each weight, so that the model fits a size and changes least.

    One backward pass a batch measures how much each element of each weight moves the function's
    first output. That predicts the harm of each of `specs`, and bytes go where they save the most.

    Args:
        fn: The float function, whose first argument holds the weights.
        params: Those weights.
        batches: Any iterable. A `Batch` in it has keywords or a mask, a tuple is the argument list,
            and anything else the one argument.
        bits_per_weight: The budget, as `report` counts it: with scales, padding and float leaves.
        specs: The formats to choose from. By default int2 to int6 in groups of 32, and int8.
        activations: The format of activations in the recipe that it returns.
        outputs: What the first output is. As for `report`.
        **kwargs: Passed to each call.

    Returns:
        A recipe with a rule for each weight.

    Examples:
        >>> w, x = jax.random.normal(jax.random.key(0), (2, 32, 32))
        >>> recipe = search(lambda p, x: x @ p["w"], {"w": w}, [x], bits_per_weight=4)
        >>> print(recipe.rules[0].weights)
        int3 g32
    """
    check_kind(outputs)
    if not (specs := tuple(specs)):
        raise ValueError("specs holds no format to choose from.")
    arguments = list(calls(params, batches, kwargs, "Searching"))
    plan = plan_call(quantized(fn, "w8"), arguments[0].args, arguments[0].kwargs)
    check_mask(arguments[0].mask, plan)
    leaves = plan.arrays[: len(plan.paths)]
    floats = {i: leaves[i] for i, weight in plan.weights.items() if not weight.is_stored}
    kind = outputs or guess_kind(plan, float_output(plan), arguments[0].mask)
    fisher = _fisher(fn, floats, arguments, kind)

    # Tied leaves share one choice, or `convert` would store them apart.
    ties = defaultdict[Any, list[int]](list)
    for i, w in floats.items():
        ties[id(w), plan.weights[i].layout].append(i)
    options: dict[int, list[_Option]] = {}
    for tied in tqdm(ties.values(), "Trying formats", delay=1, leave=False):
        w, weight = floats[tied[0]], plan.weights[tied[0]]
        options[tied[0]] = []
        for spec in specs:
            q = store(w, spec, weight.layout, f"The weight {weight.path!r}")
            squares = (dequantize(q).astype(jnp.float32) - w) ** 2
            harm = sum(float(jnp.vdot(fisher[i], squares)) for i in tied)
            harm += LEAST_CURVATURE * float(squares.sum())
            options[tied[0]].append(_Option(len(tied) * q.nbytes, harm))

    counted = [i for i, leaf in enumerate(leaves) if is_float(leaf)]
    size = sum(leaves[i].size for i in counted)
    fixed = sum(leaves[i].nbytes for i in counted if i not in floats)
    least = 8 * (fixed + sum(min(each).size for each in options.values())) / size
    if not least <= bits_per_weight:
        raise ValueError(
            f"bits_per_weight={bits_per_weight} is too few: these formats need {least:.3f}."
        )
    chosen = _spend(options, bits_per_weight * size / 8 - fixed)
    formats = {i: specs[chosen[tied[0]]] for tied in ties.values() for i in tied}
    rules = [Rule(glob.escape(plan.paths[i]), formats[i]) for i in sorted(formats)]
    return Recipe(activations=activations, rules=rules)


def _fisher(
    fn: Callable[..., Any], floats: Mapping[int, Array], arguments: list[Arguments], kind: str
) -> dict[int, Array]:
    """The squared gradients of random probes: the diagonal of the outputs' curvature."""

    def add(
        skeleton: Skeleton,
        arrays: list[Any],
        totals: dict[int, Array],
        key: Array,
        mask: Array | None,
    ) -> dict[int, Array]:
        def output(weights: dict[int, Array]) -> Array:
            args, keywords = skeleton.fill([weights.get(i, x) for i, x in enumerate(arrays)])
            return first_output(fn(*args, **keywords), kind)

        y, pull_back = jax.vjp(output, {i: arrays[i] for i in totals})
        (gradients,) = pull_back(probe(y, key, kind, mask))
        return jax.tree.map(lambda total, g: total + g.astype(jnp.float32) ** 2, totals, gradients)

    step = jax.jit(add, static_argnums=0, donate_argnums=2)
    totals = {i: jnp.zeros(w.shape, jnp.float32) for i, w in floats.items()}
    for number, call in enumerate(tqdm(arguments, "Measuring", delay=1, leave=False)):
        skeleton, arrays = Skeleton.split((call.args, call.kwargs))
        totals = step(skeleton, arrays, totals, jax.random.key(number), call.mask)
    if not all(jnp.isfinite(total).all() for total in totals.values()):
        raise ValueError("The gradients on these batches are not finite. Do they hold NaN?")
    return totals


def _spend(options: Mapping[int, Sequence[_Option]], budget: float) -> dict[int, int]:
    """Picks the position of one option for each weight.

    It starts from the smallest, and always takes the upgrade that saves most harm for each byte.
    """
    chosen = {leaf: each.index(min(each)) for leaf, each in options.items()}
    left = budget - sum(options[leaf][number].size for leaf, number in chosen.items())
    upgrades: list[tuple[float, int, int, int]] = []

    def offer_upgrades(leaf: int) -> None:
        present = options[leaf][chosen[leaf]]
        for number, other in enumerate(options[leaf]):
            if other.size > present.size and other.harm < present.harm:
                slope = (other.harm - present.harm) / (other.size - present.size)
                heapq.heappush(upgrades, (slope, leaf, chosen[leaf], number))

    for leaf in options:
        offer_upgrades(leaf)
    while upgrades:
        _, leaf, old, new = heapq.heappop(upgrades)
        price = options[leaf][new].size - options[leaf][old].size
        if chosen[leaf] == old and price <= left:
            chosen[leaf], left = new, left - price
            offer_upgrades(leaf)
    return chosen
