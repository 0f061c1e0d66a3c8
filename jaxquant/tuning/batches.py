"""Reads the batches that calibration, tuning and search are given."""

from collections.abc import Iterable, Iterator
from typing import Any


def calls(params: Any, batches: Iterable[Any], purpose: str) -> Iterator[tuple]:
    """Each call's arguments. A tuple is the argument list, anything else the one argument."""
    is_empty = True
    for batch in batches:
        is_empty = False
        yield (params, *batch) if isinstance(batch, tuple) else (params, batch)
    if is_empty:
        raise ValueError(f"{purpose} got no batches. A generator may have been used up already.")
