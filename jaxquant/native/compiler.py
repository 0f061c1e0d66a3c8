"""Compiles modules with LLVM, keeps them on disk, and loads them."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs
from llvmlite import binding as llvm
from llvmlite import ir

from jaxquant._compat import numpy_cpu_features

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.initialize_native_asmparser()

DIGEST_SIZE = hashlib.sha256().digest_size
# The modules that write kernels, and those that hold the formats and constants which they use.
KERNEL_SOURCES = ("_compat.py", "native/*.py", "arrays/*.py", "kernels/**/*.py")

# What LLVM uses along with the features that choose a kernel. A virtual machine may hide any.
_UP_TO_AVX = ("sse3", "ssse3", "sse4.1", "sse4.2", "avx")
IMPLIED_FEATURES = {
    "avx2": _UP_TO_AVX,
    "fma": _UP_TO_AVX,
    "avx512f": (*_UP_TO_AVX, "avx2", "f16c", "fma"),
}


@functools.cache
def host_features() -> frozenset[str]:
    """What both the processor and the operating system offer, and LLVM can use."""
    found = {name for name, present in llvm.get_host_cpu_features().items() if present}
    found -= {name for name, implied in IMPLIED_FEATURES.items() if not found.issuperset(implied)}
    # LLVM does not look for Arm's dot product, but NumPy does.
    return frozenset(found | ({"dotprod"} if numpy_cpu_features().get("ASIMDDP") else set()))


def machine(features: frozenset[str] | None = None, triple: str = "") -> llvm.TargetMachine:
    """This processor, or one with other features."""
    triple, cpu, absent = triple or llvm.get_process_triple(), "", set[str]()
    if features is None:
        features, reported = host_features(), llvm.get_host_cpu_features()
        absent = set(reported) - features
        # A processor's name tunes the code, but also implies features that a kernel or a virtual
        # machine may withhold. Only on x86 does LLVM report all of those, so that they can go.
        cpu = llvm.get_host_cpu_name() if reported and triple.startswith("x86") else ""
    if triple.startswith(("aarch64", "arm64")) and "sve" not in features:
        absent.add("sve")  # Linux may list SVE2 without it, for the streaming mode of SME.
    # A feature turns on those that it builds on, so what is absent must come last.
    flags = [f"+{name}" for name in sorted(features)] + [f"-{name}" for name in sorted(absent)]
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, ",".join(flags), opt=3, jit=True)


def optimize(write: Callable[[ir.Module], None], target: llvm.TargetMachine) -> llvm.ModuleRef:
    source = ir.Module()
    source.triple, source.data_layout = target.triple, str(target.target_data)
    write(source)
    module = llvm.parse_assembly(str(source))
    module.verify()
    # Kernels are vectorized and unrolled by hand.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(target, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def load(name: str, write: Callable[[ir.Module], None]) -> int:
    """The address of the function that `write` emits. Its name must tell it from all others."""
    target = machine()
    code = cached(name, lambda: target.emit_object(optimize(write, target)))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(name)
    llvm.add_symbol(name, address)
    engine.detach()  # XLA's threads may run this code until the process ends.
    return address


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """`build()`, from disk if it is there and whole. The cache is only ever an optimization."""
    folder = Path(os.environ.get("JAXQUANT_CACHE") or platformdirs.user_cache_dir("jaxquant"))
    path = folder / hashlib.sha256(f"{_toolchain()} {key}".encode()).hexdigest()

    def checksum(code: bytes) -> bytes:
        return hashlib.sha256(path.name.encode() + code).digest()

    with contextlib.suppress(OSError):
        saved = path.read_bytes()
        if saved[:DIGEST_SIZE] == checksum(saved[DIGEST_SIZE:]):
            return saved[DIGEST_SIZE:]
    code = build()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(checksum(code) + code)
        os.replace(file.name, path)
    return code


@functools.cache
def _toolchain() -> str:
    """All that compiled code depends on besides its key: LLVM, the processor and our source."""
    package = Path(__file__).parents[1]
    sources = sorted(path for pattern in KERNEL_SOURCES for path in package.glob(pattern))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    processor = llvm.get_process_triple(), llvm.get_host_cpu_name(), sorted(host_features())
    return f"{llvm.llvm_version_info} {processor} {digest}"
