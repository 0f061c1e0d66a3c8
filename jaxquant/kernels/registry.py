"""Which implementation of an operation runs on which platform. Lowering and `report` both ask."""

import enum
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax import Array
from jax.interpreters import mlir

from jaxquant import _compat
from jaxquant.arrays.basis import HADAMARD, HADAMARD_DOWN, ROUND_IN_BASIS
from jaxquant.arrays.matrices import DEQUANTIZE, QUANTIZE
from jaxquant.kernels.attention import ATTENTION
from jaxquant.kernels.backward import ROUNDED_PRODUCT, TRANSPOSE
from jaxquant.kernels.norm import NORM
from jaxquant.kernels.product import PRODUCT, TRANSPOSED_PRODUCT
from jaxquant.kernels.ragged import RAGGED_PRODUCT
from jaxquant.kernels.siblings import SIBLINGS
from jaxquant.native.primitive import Operation, on_leaves
from jaxquant.ops.fake_quant import ROUND, ROUTE
from jaxquant.ops.numerics import DIVIDE, LARGEST_MAGNITUDE

# Each platform's folder, which has `implementations()`. It loads when a program first needs it.
FOLDERS = {"cpu": "cpu", "cuda": "cuda", "rocm": "cuda", "tpu": "tpu"}


class Feature(enum.Flag):
    """What an implementation may need of the program around it."""

    NONE = 0
    # It runs on one device, or on each by itself, so XLA need not partition a call.
    ONE_DEVICE = enum.auto()
    # It also runs in this process, so it can call code that we have loaded.
    NATIVE_CODE = enum.auto()
    # XLA spreads it over devices, as Shardy decides.
    SHARDY = enum.auto()
    # XLA spreads it over devices, and can ask us how while it compiles.
    PARTITIONING = enum.auto()


class Implementation(NamedTuple):
    """One way to run an operation.

    Attributes:
        name: What `report` calls it.
        accepts: Whether it suits a call, given the operands' types and the settings.
        run: Computes the results, given the operands and the settings.
        needs: What the program must offer.
    """

    name: str
    accepts: Callable[..., object]
    run: Callable[..., Sequence[Array]]
    needs: Feature = Feature.NONE


# For each operation, the implementations to try in turn.
Implementations = Mapping[Operation, Sequence[Implementation]]


def choose(
    operation: Operation, platform: str, offered: Feature, *types: Any, **params: Any
) -> Implementation:
    """The first that accepts an equation with these inputs and parameters, or the definition."""
    folder = FOLDERS.get(platform)
    listed = importlib.import_module(f"{__package__}.{folder}").implementations() if folder else {}
    for each in listed.get(operation, ()):
        if each.needs in offered and on_leaves(each.accepts)(*types, **params):
            return each
    return Implementation("plain JAX", always, operation.definition)


def always(*operands: Any, **settings: Any) -> bool:
    return True


def on_one_device() -> Feature:
    """What a program offers that runs in this process, on one device."""
    if os.environ.get("JAXQUANT_KERNEL") == "plain" or not _can_load_code():
        return Feature.ONE_DEVICE
    return Feature.ONE_DEVICE | Feature.NATIVE_CODE


@functools.cache
def _can_load_code() -> bool:
    found, (needed, _) = _compat.installed_ffi_version()[0], _compat.FFI_VERSION
    if os.name != "posix" or found != needed:
        warnings.warn(
            f"jaxquant's kernels need POSIX and version {needed} of XLA's FFI, but found "
            f"{os.name!r} and version {found}. Using slower plain JAX.",
            stacklevel=1,
        )
    return os.name == "posix" and found == needed


def _offered(context: mlir.LoweringRuleContext) -> Feature:
    if _compat.is_for_one_device(context):
        return Feature.NONE if _compat.is_exporting(context) else on_one_device()
    can_ask = _compat.can_partition(context) and not _compat.is_exporting(context)
    offered = Feature.SHARDY if _compat.uses_shardy() else Feature.NONE
    return offered | Feature.PARTITIONING if can_ask else offered


def _lower(
    operation: Operation, platform: str, context: mlir.LoweringRuleContext, *xs: Any, **params: Any
) -> Sequence[Any]:
    chosen = choose(operation, platform, _offered(context), *context.avals_in, **params)
    context = _compat.with_devices(context) if Feature.PARTITIONING in chosen.needs else context
    return mlir.lower_fun(on_leaves(chosen.run))(context, *xs, **params)


for _operation in (
    *(
        PRODUCT,
        SIBLINGS,
        TRANSPOSED_PRODUCT,
        RAGGED_PRODUCT,
        ROUNDED_PRODUCT,
        ATTENTION,
        NORM,
        TRANSPOSE,
    ),
    *(QUANTIZE, DEQUANTIZE, HADAMARD, HADAMARD_DOWN, ROUND_IN_BASIS, ROUND, ROUTE),
    *(DIVIDE, LARGEST_MAGNITUDE),
):
    for _platform in FOLDERS:
        mlir.register_lowering(
            _operation.primitive, partial(_lower, _operation, _platform), _platform
        )
