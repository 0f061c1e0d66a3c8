"""Reads the batches that calibration, tuning and search are given."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxquant.transform.skeleton import hides_arrays, with_open_mappings
from jaxquant.tree import is_array


def calls(params: Any, batches: Iterable[Any], purpose: str) -> Iterator[tuple]:
    """Each call's arguments. A tuple is the argument list, anything else the one argument."""
    if isinstance(batches, Mapping):
        raise TypeError(f"{purpose} got a dict, whose keys are no batches. Put it in a list.")
    is_empty = True
    for batch in map(with_open_mappings, batches):
        sizes = [x.size for x in jax.tree.leaves(batch) if is_array(x) and x.ndim]
        if sizes and not any(sizes):  # A last batch may have no examples left.
            continue
        is_empty = False
        batch = jax.tree.map(_own_copy, batch)
        yield (params, *batch) if isinstance(batch, tuple) else (params, batch)
    if is_empty:
        raise ValueError(
            f"{purpose} got no batches with values. A generator may have been used up already."
        )


def _own_copy(leaf: Any) -> Any:
    """A loader may fill the same buffer or object again while this batch is still held."""
    return copy.deepcopy(leaf) if isinstance(leaf, np.ndarray) or hides_arrays(leaf) else leaf
