"""Runs kernels on NVIDIA GPUs: LLVM writes PTX, the driver compiles it, and a handler starts it."""

import ctypes
import functools
from typing import NamedTuple

import jax
from llvmlite import binding as llvm
from llvmlite import ir

from jaxquant._compat import with_launch_bounds
from jaxquant.native import compiler
from jaxquant.native.codegen import Function, Value, i8, i32, i64, pointer, size_of, void
from jaxquant.native.ffi import Call
from jaxquant.native.kernel import Kernel

# The first with bfloat16 matrix instructions. The driver recompiles PTX for any later one.
OLDEST_ARCHITECTURE = 80
WARP = 32


def is_available() -> bool:
    """Whether all local devices are NVIDIA GPUs that can run our PTX."""
    capabilities = [getattr(device, "compute_capability", "0") for device in jax.local_devices()]
    # AMD's devices are GPUs to JAX too, with names such as "gfx942" here.
    return all(
        each[0].isdigit() and round(10 * float(each)) >= OLDEST_ARCHITECTURE
        for each in capabilities
    )


class Launch[Job](NamedTuple):
    """How many blocks of how many warps to start, and the pytree of values that threads get."""

    blocks: Value
    warps: int
    job: Job


class Thread(NamedTuple):
    """A thread's number in its block, its block's in the launch, and its warp's in the block."""

    number: Value
    block: Value
    warp: Value


class CudaKernel[Job](Kernel):
    """A kernel with a part that runs on the host and starts it, and a part for each thread."""

    platform = "CUDA"

    def describe_launch(self, call: Call) -> Launch[Job]:
        """Writes the host's code, which reads the call's arguments and sizes the launch."""
        raise NotImplementedError

    def write_thread(self, job: Job, thread: Thread) -> None:
        """Writes the code that each thread of the device runs."""
        raise NotImplementedError

    def write_body(self, call: Call) -> None:
        f, (blocks, warps, job) = call.f, self.describe_launch(call)
        arguments = jax.tree.leaves(job)
        values, addresses = (f.allocate(i64, len(arguments)) for _ in range(2))
        for i, argument in enumerate(arguments):
            (values + 8 * i).store(argument)
            (addresses + 8 * i).store(values + 8 * i)
        sizes = [f.value(n, i32) for n in (blocks, 1, 1, warps * WARP, 1, 1, 0)]
        code, nothing = f.symbol(f"{self.name}_on_device"), f.value(None, pointer)
        status = f.call("cuLaunchKernel", i32, code, *sizes, call.stream(), addresses, nothing)
        with f.when(status.differs(0)):
            call.fail(f"The CUDA driver could not start {self!r}.")

    def ptx(self) -> bytes:
        # A draft of the host's part tells the structure and types of the arguments.
        launch = self.describe_launch(Call(Function(ir.Module(), "draft", [pointer]).arguments[0]))
        arguments, tree = jax.tree.flatten(launch.job)

        def write(module: ir.Module) -> None:
            f = Function(module, "thread", [each.type for each in arguments], void)
            module.globals["thread"].calling_convention = "ptx_kernel"
            number, block = (
                f.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", i32) for name in ("tid", "ctaid")
            )
            job = jax.tree.unflatten(tree, f.arguments)
            self.write_thread(job, Thread(number, block, number // WARP))
            f.finish()

        target = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(
            cpu=f"sm_{OLDEST_ARCHITECTURE}", features="+ptx78", opt=3
        )
        text = target.emit_assembly(compiler.optimize(write, target))
        # With these the driver keeps to so few registers that two blocks can run side by side.
        return with_launch_bounds(text, launch.warps * WARP, 2).encode()

    def link(self) -> None:
        library, code = ctypes.c_void_p(), ctypes.c_void_p()
        ptx = compiler.cached(f"{self.name} ptx", self.ptx)
        _call_driver("cuLibraryLoadData", ctypes.byref(library), ptx, None, None, 0, None, None, 0)
        _call_driver("cuLibraryGetKernel", ctypes.byref(code), library, b"thread")
        # The driver may read the text only when a device first needs it.
        _LOADED.append(ptx)
        llvm.add_symbol(f"{self.name}_on_device", code.value)
        llvm.add_symbol("cuLaunchKernel", ctypes.cast(_driver().cuLaunchKernel, type(code)).value)


def shared_memory(f: Function, size: int) -> Value:
    """Bytes that the threads of a block share."""
    memory = ir.GlobalVariable(f.module, ir.ArrayType(i8, size), "shared", addrspace=3)
    memory.initializer = memory.value_type(ir.Undefined)
    memory.align, memory.linkage = 16, "internal"
    return Value(
        f, ir.FormattedConstant(pointer, "addrspacecast (ptr addrspace(3) @shared to ptr)")
    )


def synchronize_block(f: Function) -> None:
    f.call("llvm.nvvm.barrier0", void)


def load(address: Value, kind: ir.Type) -> Value:
    """Loads with one access, so the address must be a multiple of the size, or of 16."""
    return address.f.emit("load", address, align=min(size_of(kind), 16), typ=kind)


def store(address: Value, value: Value) -> None:
    address.f.emit("store", value, address, align=min(size_of(value.type), 16))


_LOADED: list[bytes] = []


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call_driver(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise RuntimeError(
            f"The CUDA driver's {function} gave error {status}. JAXQUANT_KERNEL=plain avoids it."
        )
