"""What every CPU kernel shares: from a description to a call inside `jit`."""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from llvmlite import ir

from jaxquant.native import compiler, threads
from jaxquant.native.codegen import Function, pointer
from jaxquant.native.ffi import Call

_registering = threading.Lock()


class Kernel:
    """A frozen dataclass of all that the code is specialized to. Shapes are read when it runs."""

    def write_body(self, call: Call) -> None:
        raise NotImplementedError

    def write(self, module: ir.Module) -> None:
        f = Function(module, "handler", [pointer], pointer)
        call = Call(f.arguments[0])
        call.return_if_asked_for_metadata()
        self.write_body(call)
        f.finish(f.value(None, pointer))

    def call(
        self, results: Sequence[jax.ShapeDtypeStruct], *operands: Array, **options: Any
    ) -> Any:
        with _registering:
            name = _register(self)
        return jax.ffi.ffi_call(name, results, **options)(*operands)


@functools.cache
def _register(kernel: Kernel) -> str:
    threads.link()
    name = (
        f"jaxquant_{type(kernel).__name__}_{hashlib.sha256(repr(kernel).encode()).hexdigest():.16}"
    )
    handler = ctypes.CFUNCTYPE(None)(compiler.load(name, kernel.write, "handler"))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name
