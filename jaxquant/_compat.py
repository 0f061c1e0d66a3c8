"""All that we use of other libraries which is private, or may change between versions.

`tests/test_compat.py` has a test for each assumption.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

# The version of XLA's foreign function interface whose structs `native.ffi` describes.
FFI_VERSION = (0, 3)


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def type_of(var: Any) -> Any:
    """A jaxpr variable's shape, dtype and sharding, which JAX's own annotation does not promise."""
    return var.aval


def without_consts(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr that takes its closed-over arrays as its last inputs, and those arrays."""
    return jaxpr.replace(constvars=[], invars=[*jaxpr.invars, *jaxpr.constvars]), [*jaxpr.consts]


def scope_names(eqn: JaxprEqn) -> str:
    """The named scopes and transformations around an equation, as profilers show them."""
    return str(eqn.source_info.name_stack)


def bind_params(eqn: JaxprEqn) -> dict[str, Any]:
    """The keywords with which an equation's primitive is bound again."""
    return eqn.primitive.get_bind_params(eqn.params)


def expand_equation(eqn: JaxprEqn, *operands: jax.Array) -> Sequence[jax.Array]:
    """Evaluates a `call_hi_primitive` equation with ordinary primitives."""
    return eqn.primitive.to_lojax(*operands, **eqn.params)


def trace_settings(eqn: JaxprEqn) -> Hashable:
    """The settings that were in force when an equation was traced, such as the mesh."""
    return eqn.ctx


def under_trace_settings(eqn: JaxprEqn) -> contextlib.AbstractContextManager[None]:
    """Puts an equation's `trace_settings` in force again."""
    return eqn.ctx.manager


def at_source_of(eqn: JaxprEqn) -> contextlib.AbstractContextManager[None]:
    """Gives the equations that are traced inside it the traceback and named scopes of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=names)


def default_device() -> Any:
    """The device that a program is being traced for, or the name of its platform."""
    target = jax.sharding.get_abstract_mesh().abstract_device
    return target or jax.default_device.value or jax.default_backend()


def size_variables(size: Any) -> set[str]:
    """The names in an axis's size, such as `batch` in `2*batch`."""
    return size._get_vars() if jax.export.is_symbolic_dim(size) else set()


def evaluate_size(size: Any, variables: Mapping[str, Any]) -> Any:
    """A symbolic size, given numbers or arrays for its names."""
    return size._evaluate(variables)


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit` or `scan`, rather than run."""
    return isinstance(jax.lax.iota("int32", 0), jax.core.Tracer)


def vmap_options(axis: Any) -> dict[str, Any]:
    """The keywords of the `jax.vmap` whose axis a batching rule is given."""
    return {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}


def varying_axes(x: jax.Array) -> frozenset[str]:
    """The mesh axes over which `x` differs between devices, inside `shard_map`."""
    return jax.typeof(x).manual_axis_type.varying


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Restores JAX's usual promotion rules for our arithmetic, if a user has made them strict."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def is_exporting(context: mlir.LoweringRuleContext) -> bool:
    """Whether the program is for `jax.export`, and so may run in another process."""
    return context.module_context.lowering_parameters.for_export


def is_for_one_device(context: mlir.LoweringRuleContext) -> bool:
    """Whether the program has one device, or a `shard_map` has given each its own part."""
    devices = context.module_context.axis_context
    if isinstance(devices, mlir.SPMDAxisContext):
        return all(n == 1 or axis in devices.manual_axes for axis, n in devices.mesh.shape.items())
    return devices.num_devices == 1


def can_partition(context: mlir.LoweringRuleContext) -> bool:
    """Whether `custom_partitioning` works here, given `with_devices`."""
    devices, backend = context.module_context.axis_context, context.module_context.backend
    if isinstance(devices, mlir.SPMDAxisContext) or backend is None:
        return False
    return uses_shardy() and devices.num_devices <= backend.device_count()


def uses_shardy() -> bool:
    return jax.config.jax_use_shardy_partitioner


def backward_sharding_barrier(x: Any) -> Any:
    """For a lowering rule: `x`, split as its users want it and not as it was made."""
    backward = mlir.ir.IntegerAttr.get(mlir.ir.IntegerType.get_signless(32), 2)
    return sdy.propagation_barrier(x, backward)


def with_devices(context: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """A context that lists its devices, which `custom_partitioning` needs.

    JAX lists them only if it saw that primitive when tracing. Any devices will do, since shardings
    reach the compiler as positions in the list.
    """
    module: Any = context.module_context
    devices = tuple(module.backend.devices()[: module.axis_context.num_devices])
    listed = dataclasses.replace(module.axis_context, device_assignment=devices)
    return context.replace(module_context=module.replace(axis_context=listed))


def installed_ffi_version() -> tuple[int, ...]:
    """The major and minor version in the header that jaxlib ships."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M[A-Z]+ (\d+)", header)))


def numpy_cpu_features() -> Mapping[str, bool]:
    """What NumPy found that the processor offers."""
    return np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]


def with_launch_bounds(ptx: str, threads: int, blocks: int) -> str:
    """Tells the driver to fit `blocks` blocks on a core. llvmlite has no way to say so."""
    before, after = ptx.split(")\n{", 1)
    return f"{before})\n.maxntid {threads}\n.minnctapersm {blocks}\n{{{after}"


def is_nnx_pytree(cls: Any) -> bool:
    """Whether an NNX class was declared a pytree, which its subclasses do not inherit."""
    return cls._pytree__is_pytree


def running_linen_modules() -> list[Any]:
    """The Linen modules whose methods are running, the outermost first."""
    from flax.linen import module

    return list(module._context.module_stack)


def lift_methods(transform: Callable[..., Any], cls: type, options: Mapping[str, Any]) -> Any:
    """A Linen class whose methods, as functions of scopes, are `transform(method, **options)`."""
    from flax.linen.transforms import lift_transform

    return lift_transform(transform, cls, methods=options)


def call_with_variables(function: Callable[..., Any], scopes: Sequence[Any]) -> Any:
    """Calls `function(make_scopes, changes_of, variables, rngs)` with all that Linen scopes hold.

    It returns its result, and `changes_of` the scopes that it made, which are then written back.
    """
    from flax.core import lift

    return lift.pack(function, (True,), (True,), (True,))(scopes)


def open_gguf(path: Path) -> Any:
    """A `GGUFReader`. The library's own believes any length, and reads on past the file's end."""
    import gguf

    def check(fits: bool) -> None:
        if not fits:
            raise ValueError("it is truncated, or its header claims more than it holds.")

    class Reader(gguf.GGUFReader):
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            check(offset + int(count) * np.dtype(dtype).itemsize <= len(self.data))
            return super()._get(offset, dtype, count, override_order)

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if int(raw_type) == gguf.GGUFValueType.ARRAY:
                check(self._get(orig_offs + 4, np.uint64)[0] <= len(self.data))
            return super()._get_field_parts(orig_offs, raw_type)

    return Reader(path)
