"""Converts a model with the help of data."""

import os
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from jaxquant._compat import standard_promotion
from jaxquant._errors import unknown
from jaxquant.transform import Quantized
from jaxquant.transform.keywords import refusing_shared_keywords
from jaxquant.transform.plan import Plan
from jaxquant.transform.quantized import check_quantized, check_stores, store_weights
from jaxquant.transform.skeleton import Skeleton
from jaxquant.tuning.batches import Arguments, calls
from jaxquant.tuning.draft import Draft
from jaxquant.tuning.journal import Journal
from jaxquant.tuning.lockstep import PlannedCall
from jaxquant.tuning.outputs import check_kind
from jaxquant.tuning.padding import check_mask
from jaxquant.tuning.reach import Reach
from jaxquant.tuning.sensitivity import measure_sensitivities
from jaxquant.tuning.tuner import Tuner

METHODS = ("gptq", "fisher", "fit", "scaling", "hadamard", "bias")


@standard_promotion()
@refusing_shared_keywords
def tune(
    apply: Quantized,
    params: Any,
    batches: Iterable[Any],
    /,
    *,
    methods: Collection[str] | str = METHODS,
    outputs: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Any:
    """Stores the weights with the codes and scales that keep the outputs closest to float.

    It is `convert` with data, and the result has the recipe's own formats. `report` with `stored=`
    tells which weights kept plain rounding, and why.

    Args:
        apply: A function from `quantized`.
        params: Its float weights. NumPy arrays, mapped from disk or not, stay where they are, and
            each is read only when it is used.
        batches: Any iterable. A `Batch` in it has keywords or a mask, a tuple is the argument list,
            and anything else the one argument.
        methods: By default all of these.
            `"gptq"` rounds so that the errors of a matrix's rows cancel.
            `"fisher"` has `"gptq"` weigh errors by their effect on the function's first output.
            `"fit"` first fits the matrix, on the inputs it really gets, to its float outputs.
            `"scaling"` balances each input against its row of weights, as AWQ does.
            `"hadamard"` rotates blocks of inputs, which spreads outliers out.
            `"bias"` moves a layer's bias or batch-norm mean by its mean error.
        outputs: For `"fisher"`, what the first output is. As for `report`.
        checkpoint: A folder in which to keep each finished matrix. The same call resumes from it.
        **kwargs: Passed to each call. Weights that learn their ranges need `ranges=`.

    Returns:
        `params` with each weight stored as a `QArray`, and with the corrected biases.

    Raises:
        ValueError: If data can improve none of the weights, or `checkpoint` is another run's.

    Examples:
        >>> import jax
        >>> import jaxquant as jq
        >>> w, x = jax.random.normal(jax.random.key(0), (2, 32, 32))
        >>> tune(jq.quantized(lambda w, x: x @ w, "w4"), w, [x])
        QArray(int4 g32, shape=(32, 32), dtype=float32)
    """
    methods = (methods,) if isinstance(methods, str) else tuple(methods)
    for method in set(methods) - set(METHODS):
        raise unknown("tuning method", method, METHODS)
    if "fisher" in methods and "gptq" not in methods:
        raise ValueError("The method 'fisher' guides 'gptq', so methods must hold that too.")
    check_kind(outputs)
    check_quantized(apply)
    planned = _plan_calls(apply, calls(params, batches, kwargs, "Tuning"))
    plan, ranges = planned[0].plan, apply.split_keywords(kwargs)[1].ranges or {}
    check_stores(plan)
    skeleton, leaves = Skeleton.split(params)
    floats, draft = Draft(leaves), Draft(store_weights(leaves, plan.claimed | plan.weights, ranges))
    reach = Reach.of(plan, draft.owners)
    reach.check(plan.paths)

    settings = repr((apply.recipe, sorted(methods), outputs, plan.paths))
    data = [(call.inputs, call.plan.consts, call.mask) for call in planned]
    journal = Journal(checkpoint, settings, [leaves, ranges, data])
    sensitivities = {}
    if "fisher" in methods:
        sensitivities = measure_sensitivities(planned, floats, draft.owners, reach, outputs)
    tuner = Tuner(planned, floats, draft, reach, methods, journal, sensitivities)
    tuner.tune_shared()
    tuner.tune_in_order()
    return skeleton.fill(draft.finish())


def _plan_calls(apply: Quantized, given: Iterable[Arguments]) -> list[PlannedCall]:
    """Plans each call. Calls with the same structure, shapes and dtypes share a plan."""
    plans: dict[Hashable, Plan] = {}
    planned = []
    for call in given:
        kwargs, controls = apply.split_keywords(call.kwargs)
        skeleton, arrays = Skeleton.split((call.args, kwargs))
        key = skeleton, tuple((x.shape, x.dtype) for x in arrays)
        plan = plans[key] = plans.get(key) or apply.plan(call.args, kwargs, controls)
        check_mask(call.mask, plan)
        planned.append(PlannedCall(plan, arrays[len(plan.paths) :], call.mask))
    return planned
