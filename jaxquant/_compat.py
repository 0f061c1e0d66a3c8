"""What differs between the supported versions of JAX."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and the values of its `constvars`. Before JAX 0.12 a wrapper holds those."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in eqn.params:
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return len(consts), len(carry)
    return eqn.params["num_consts"], eqn.params["num_carry"]


def type_of(var: Any) -> Any:
    """A jaxpr variable's shape, dtype and sharding, which JAX's own annotation does not promise."""
    return var.aval
