"""Makes a kernel a JAX primitive, whose tuned form is chosen when lowering."""

import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxquant._compat import standard_promotion

FFI_MAJOR_VERSION = 0

# A pass over fewer elements is better left to XLA, which can fuse it with its neighbours.
SMALLEST_TUNED_PASS = 2**15


Chooser = Callable[..., Callable[..., Any] | None]

_DEFINITIONS: dict[Primitive, Callable[..., Any]] = {}


def define(
    name: str,
    plain: Callable[..., Any],
    choose_tuned: Chooser | None,
    choose_for_cuda: Chooser | None = None,
    by_shard: Callable[..., Any] | None = None,
) -> Primitive:
    """A primitive that means `plain`, which returns a sequence of arrays.

    `choose_tuned` takes the operands' types and the parameters, and returns a CPU kernel that
    takes the operands, or None if none fits. `choose_for_cuda` takes the lowering's context first,
    since it may also answer with JAX code. `by_shard` takes the place of all three in a program
    that XLA partitions, and may use `custom_partitioning`. Transformations use `plain` unless given
    own rules.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    plain = _DEFINITIONS[primitive] = standard_promotion()(plain)

    def choose_for_cpu(context: mlir.LoweringRuleContext, *avals: Any, **params: Any) -> Any:
        return choose_tuned and can_call_out(context) and choose_tuned(*avals, **params)

    @standard_promotion()
    def lower(
        choose: Chooser | None, context: mlir.LoweringRuleContext, *operands: Any, **params: Any
    ) -> Any:
        if by_shard and _can_partition(context):
            return mlir.lower_fun(partial(by_shard, **params))(_with_devices(context), *operands)
        tuned = choose and choose(context, *context.avals_in, **params)
        return mlir.lower_fun(tuned or partial(plain, **params))(context, *operands)

    @functools.cache
    def jitted(**params: Any) -> Any:
        return jax.jit(partial(primitive.bind, **params))

    def run_eagerly(*operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(**params)(*operands)

    def result_types(*avals: Any, **params: Any) -> Any:
        return jax.make_jaxpr(partial(plain, **params))(*avals).out_avals

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        _, tangents = jax.jvp(partial(plain, **params), tuple(primals), tangents)
        return primitive.bind(*primals, **params), tangents

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(result_types)
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch_by(plain)
    mlir.register_lowering(primitive, partial(lower, None))
    mlir.register_lowering(primitive, partial(lower, choose_for_cpu), platform="cpu")
    mlir.register_lowering(primitive, partial(lower, choose_for_cuda), platform="cuda")
    return primitive


def in_plain_jax(eqn: JaxprEqn) -> Callable[..., Any]:
    """What an equation of one of these primitives means, as a function of its operands."""
    return partial(_DEFINITIONS[eqn.primitive], **eqn.params)


def batched_in_front(operands: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """For a batching rule: each operand with the mapped axis first, repeated if it had none."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    return [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes)]


def batch_by(plain: Callable[..., Any]) -> Callable[..., Any]:
    def rule(operands: Any, axes: Any, **params: Any) -> Any:
        results = jax.vmap(partial(plain, **params), tuple(axes))(*operands)
        return results, [0] * len(results)

    return rule


def is_enabled() -> bool:
    """Whether this process runs tuned kernels."""
    if os.environ.get("JAXQUANT_KERNEL") == "plain":
        return False
    if os.name != "posix" or ffi_major_version() != FFI_MAJOR_VERSION:
        warnings.warn(
            f"jaxquant's kernels need POSIX and version {FFI_MAJOR_VERSION} of XLA's FFI, but "
            f"found {os.name!r} and version {ffi_major_version()}. Using slower plain JAX.",
            stacklevel=1,
        )
        return False
    return True


@functools.cache
def ffi_major_version() -> int:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return int(re.findall(r"#define XLA_FFI_API_MAJOR (\d+)", header)[0])


def is_exporting(context: mlir.LoweringRuleContext) -> bool:
    return context.module_context.lowering_parameters.for_export


def can_call_out(context: mlir.LoweringRuleContext) -> bool:
    """An exported program cannot hold our code, and XLA cannot partition a call to it."""
    if is_exporting(context) or not is_enabled():
        return False
    devices = context.module_context.axis_context
    if isinstance(devices, mlir.SPMDAxisContext):
        return all(n == 1 or axis in devices.manual_axes for axis, n in devices.mesh.shape.items())
    return devices.num_devices == 1


def _can_partition(context: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will spread the program over devices, and can call us back while it does."""
    devices, backend = context.module_context.axis_context, context.module_context.backend
    if is_exporting(context) or isinstance(devices, mlir.SPMDAxisContext) or backend is None:
        return False
    # A TPU's compiler runs apart from Python, and rejects a program that asks for such a call.
    if "tpu" in context.module_context.platforms:
        return False
    has_rules = getattr(jax.config, "jax_use_shardy_partitioner", True)
    return has_rules and 1 < devices.num_devices <= backend.device_count()


def _with_devices(context: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """JAX lists the devices only if it saw `custom_partitioning` when tracing.

    Any will do, since shardings reach the compiler as positions in the list.
    """
    module: Any = context.module_context
    devices = tuple(module.backend.devices()[: module.axis_context.num_devices])
    listed = dataclasses.replace(module.axis_context, device_assignment=devices)
    return context.replace(module_context=module.replace(axis_context=listed))
