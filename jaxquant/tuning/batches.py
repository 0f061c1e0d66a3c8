"""Reads the batches that calibration, tuning, search and reports are given."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxquant.transform.skeleton import hides_arrays, with_open_mappings
from jaxquant.tree import is_array


@dataclass(frozen=True, eq=False)
class Batch:
    """One call's inputs, for a function that takes keywords or data that is padded.

    Attributes:
        args: What follows the weights. A tuple is the argument list, anything else the one
            argument.
        kwargs: This call's own keywords.
        mask: True or one where the data is real, with the leading axes of the model's activations,
            such as `[batch, length]`. The function does not get it.

    Examples:
        >>> tokens = np.array([[5, 9, 2], [7, 0, 0]])
        >>> batch = Batch(tokens, {"attention_mask": tokens > 0}, mask=tokens > 0)
    """

    args: Any = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    mask: ArrayLike | None = None


class Arguments(NamedTuple):
    """All arguments of one call, with the weights first."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mask: np.ndarray | None


def calls(
    params: Any, batches: Iterable[Any], kwargs: Mapping[str, Any], purpose: str
) -> Iterator[Arguments]:
    """Yields the arguments of a call for each batch that is not empty.

    Every call gets `params` and `kwargs`. Errors start with `purpose`, such as "Calibration".
    """
    if isinstance(batches, Mapping):
        raise TypeError(f"{purpose} got a dict, whose keys are no batches. Put it in a list.")
    if isinstance(batches, Batch):
        raise TypeError(f"{purpose} got one Batch. Put it in a list.")
    is_empty = True
    for given in batches:
        batch = given if isinstance(given, Batch) else Batch(given)
        for name in batch.kwargs.keys() & kwargs.keys():
            raise TypeError(f"{purpose} got the keyword {name!r} both for a batch and for all.")
        inputs, mask = with_open_mappings((batch.args, dict(batch.kwargs))), _as_mask(batch.mask)
        sizes = [x.size for x in jax.tree.leaves(inputs) if is_array(x) and x.ndim]
        # A last batch may have no examples left.
        if (sizes and not any(sizes)) or (mask is not None and not mask.any()):
            continue
        is_empty = False
        args, keywords = jax.tree.map(_own_copy, inputs)
        args = args if isinstance(args, tuple) else (args,)
        yield Arguments((params, *args), {**keywords, **kwargs}, mask)
    if is_empty:
        raise ValueError(
            f"{purpose} got no batches with values. A generator may have been used up already."
        )


def _as_mask(mask: ArrayLike | None) -> np.ndarray | None:
    if mask is None:
        return None
    values = np.asarray(mask)
    if not values.ndim or not np.isin(values, (0, 1)).all():
        raise ValueError("A batch's mask must be an array of booleans, or of zeros and ones.")
    return values.astype(bool)


def _own_copy(leaf: Any) -> Any:
    """Copies what is mutable, since a loader may fill the same buffer again for its next batch."""
    return copy.deepcopy(leaf) if isinstance(leaf, np.ndarray) or hides_arrays(leaf) else leaf
