"""What every kernel shares: from a description to a call inside `jit`."""

import ctypes
import functools
import hashlib
import mmap
import sys
import threading
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
from jax import Array
from llvmlite import ir

from jaxquant.native import compiler, threads
from jaxquant.native.codegen import Function, i32, i64, pointer
from jaxquant.native.ffi import RECORDABLE, Call

# A pass over fewer elements is better left to XLA, which can fuse it with its neighbours.
SMALLEST_PASS = 2**15
SMALLEST_HUGE_BUFFER = 2**22

_registering = threading.Lock()


class Routine:
    """A frozen dataclass of all that some code is specialized to. Shapes are read when it runs."""

    @property
    def name(self) -> str:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()
        return f"jaxquant_{type(self).__name__}_{digest:.16}"

    def write(self, module: ir.Module) -> None:
        """Emits a function that has its `name`."""
        raise NotImplementedError

    def load(self) -> int:
        """That function's address. Code that is loaded later can call it by name."""
        return _load(self)


class Kernel(Routine):
    """A routine that XLA calls."""

    platform: ClassVar[str] = "cpu"

    def link(self) -> None:
        """Loads what the handler calls."""
        threads.link()

    def write_body(self, call: Call) -> None:
        raise NotImplementedError

    def write(self, module: ir.Module) -> None:
        f = Function(module, self.name, [pointer], pointer)
        call = Call(f.arguments[0])
        call.return_if_asked_for_metadata(0 if self.platform == "cpu" else RECORDABLE)
        if (self.platform, sys.platform) == ("cpu", "linux"):
            _ask_for_huge_pages(call)
        self.write_body(call)
        f.finish(f.value(None, pointer))

    def call(self, results: Sequence[jax.ShapeDtypeStruct], *operands: Any) -> list[Array]:
        """The kernel gets the leaves of the operands, which may be pytrees."""
        with _registering:
            _register(self)
        return list(jax.ffi.ffi_call(self.name, results)(*jax.tree.leaves(operands)))


def _ask_for_huge_pages(call: Call) -> None:
    """XLA maps large results anew in each call, and Linux would fault them in 4 KB at a time."""
    f = call.f
    with call.each_result() as result:
        size, skipped = (
            result.least_bytes(),
            (0 - f.emit("ptrtoint", result.data, i64)) % mmap.PAGESIZE,
        )
        with f.when(size >= SMALLEST_HUGE_BUFFER):
            f.call(
                "madvise",
                i32,
                result.data + skipped,
                size - skipped,
                f.value(mmap.MADV_HUGEPAGE, i32),
            )


@functools.cache
def _load(routine: Routine) -> int:
    return compiler.load(routine.name, routine.write)


@functools.cache
def _register(kernel: Kernel) -> None:
    kernel.link()
    handler = ctypes.CFUNCTYPE(None)(kernel.load())
    jax.ffi.register_ffi_target(kernel.name, jax.ffi.pycapsule(handler), platform=kernel.platform)
