"""Wording that error messages share."""

import difflib
from collections.abc import Iterable


def unknown(kind: str, name: object, known: Iterable[str]) -> ValueError:
    """An error for a mistyped name, which offers the nearest known one."""
    known = list(known)
    return ValueError(
        f"Unknown {kind} {name!r}.{suggestion(str(name), known)} Choose from: {', '.join(known)}."
    )


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a space before it."""
    by_lower_case = {own.lower(): own for own in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0)
    return f" The nearest is {by_lower_case[nearest[0]]!r}." if nearest else ""
