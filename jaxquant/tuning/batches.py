"""Reads the batches that calibration, tuning and search are given."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxquant.tree import is_array


def calls(params: Any, batches: Iterable[Any], purpose: str) -> Iterator[tuple]:
    """Each call's arguments. A tuple is the argument list, anything else the one argument."""
    if isinstance(batches, Mapping):
        raise TypeError(f"{purpose} got a dict, whose keys are no batches. Put it in a list.")
    is_empty = True
    for batch in batches:
        sizes = [x.size for x in jax.tree.leaves(batch) if is_array(x) and x.ndim]
        if sizes and not any(sizes):  # A last batch may have no examples left.
            continue
        is_empty = False
        # A loader may fill the same buffer again while this batch is still held.
        batch = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)
        yield (params, *batch) if isinstance(batch, tuple) else (params, batch)
    if is_empty:
        raise ValueError(
            f"{purpose} got no batches with values. A generator may have been used up already."
        )
