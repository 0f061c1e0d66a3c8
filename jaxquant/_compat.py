"""What differs between the supported versions of JAX, or depends on how it is set up."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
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


def without_consts(closed: Any) -> tuple[Any, list[Any]]:
    """A jaxpr that takes its closed-over arrays as its last inputs, and those arrays."""
    jaxpr, consts = open_jaxpr(closed)
    return jaxpr.replace(constvars=[], invars=[*jaxpr.invars, *jaxpr.constvars]), list(consts)


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit` or `scan`, rather than run."""
    return isinstance(jax.lax.iota("int32", 0), jax.core.Tracer)


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """For our own arithmetic. Users may have made JAX's promotion rules strict for theirs."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def is_nnx_pytree(cls: Any) -> bool:
    """Whether an NNX class was declared a pytree, which its subclasses do not inherit."""
    return cls._pytree__is_pytree


def running_linen_modules() -> list[Any]:
    """The Linen modules whose methods are running, the outermost first."""
    from flax.linen import module

    return list(module._context.module_stack)
