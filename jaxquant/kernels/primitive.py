"""Makes a kernel a JAX primitive, whose tuned form is chosen when lowering."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir


def define(
    name: str,
    plain: Callable[..., Any],
    choose_tuned: Callable[..., Callable[..., Any] | None],
    multiple_results: bool = False,
) -> Primitive:
    """A primitive that means `plain`.

    `choose_tuned` takes the operands' types and the parameters, and returns a CPU kernel with the
    signature of `plain`, or None if none fits.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results

    def lower_on_cpu(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        tuned = _can_call_out(context) and choose_tuned(*context.avals_in, **params)
        return mlir.lower_fun(tuned or plain, multiple_results)(context, *operands, **params)

    def run_eagerly(*operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jax.jit(partial(primitive.bind, **params))(*operands)

    primitive.def_impl(run_eagerly)
    mlir.register_lowering(primitive, mlir.lower_fun(plain, multiple_results))
    mlir.register_lowering(primitive, lower_on_cpu, platform="cpu")
    return primitive


def _can_call_out(context: mlir.LoweringRuleContext) -> bool:
    """An exported program cannot hold our code, and XLA cannot partition a call to it."""
    if context.module_context.lowering_parameters.for_export:
        return False
    devices = context.module_context.axis_context
    if isinstance(devices, mlir.SPMDAxisContext):
        return all(n == 1 or axis in devices.manual_axes for axis, n in devices.mesh.shape.items())
    return devices.num_devices == 1
