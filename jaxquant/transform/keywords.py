"""Keeps our keywords apart from those of the user's function."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

CONTROL_KEYWORDS = ("ranges", "quantize", "rounding_key")


def parameter_names(fn: Any, kwargs: Mapping[str, Any]) -> set[str]:
    """The keywords that `fn` asks for by name. For Linen's `apply`, those of its method."""
    if isinstance(fn, functools.partial):
        return parameter_names(fn.func, {**fn.keywords, **kwargs}) - set(fn.keywords)
    module = getattr(fn, "__self__", None)
    if hasattr(module, "init_with_output") and fn.__name__ == "apply":
        method = kwargs.get("method") or "__call__"
        fn = getattr(module, method, None) if isinstance(method, str) else method
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return set()
    return {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def split_controls(
    fn: Any, kwargs: Mapping[str, Any], names: Collection[str] = CONTROL_KEYWORDS
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits keywords into ours and the function's. It gets any of ours that it names itself."""
    given = set(names) & set(kwargs)
    ours = given and given - parameter_names(fn, kwargs)
    return (
        {name: kwargs[name] for name in ours},
        {name: value for name, value in kwargs.items() if name not in ours},
    )


def refusing_shared_keywords[**P, T](tool: Callable[P, T]) -> Callable[P, T]:
    """Makes a tool raise if it is given one of its own options that its function names too.

    It is for tools such as `convert`, which pass their other keywords on to that function.
    """
    parameters = inspect.signature(tool).parameters
    options = {name for name, p in parameters.items() if p.kind == p.KEYWORD_ONLY}
    position = next(i for i, name in enumerate(parameters) if name in ("apply", "fn"))

    @functools.wraps(tool)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        given = options & set(kwargs)
        if given and len(args) > position:
            fn = getattr(args[position], "fn", args[position])
            others = {name: value for name, value in kwargs.items() if name not in options}
            for name in given & parameter_names(fn, others):
                raise TypeError(
                    f"{name!r} is a keyword of both jq.{tool.__name__} and the function. "
                    "Give the function's by position, or bind it with functools.partial."
                )
        return tool(*args, **kwargs)

    return checked
