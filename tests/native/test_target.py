"""Code for this processor holds only instructions that it offers, whatever LLVM reports."""

import re

import pytest
from llvmlite import binding as llvm
from llvmlite import ir
from llvmlite.binding.targets import FeatureMap

from jaxquant.kernels.cpu import isa
from jaxquant.native import compiler

ARM, X86 = "aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"
SVE, AVX, AVX512 = r"\bz\d+\.", r"%ymm", r"%zmm"
UP_TO_AVX2 = "+64bit +sse +sse2 +sse3 +ssse3 +sse4.1 +sse4.2 +avx +avx2 +fma"
VNNI = "+avx512f +avx512bw +avx512vl +avx512vnni"


@pytest.fixture
def pretend(monkeypatch):
    def host(triple, cpu, flags):
        features = FeatureMap({flag[1:]: flag[0] == "+" for flag in flags.split()})
        monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
        monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
        monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)

    monkeypatch.setattr(compiler, "host_features", compiler.host_features.__wrapped__)
    monkeypatch.setattr(compiler, "numpy_cpu_features", dict)
    return host


def square_longs(module):
    """Each wider instruction set has a better way to do this, which LLVM takes."""
    vector = ir.VectorType(ir.IntType(64), 8)
    function = ir.Function(module, ir.FunctionType(vector, [vector]), "square")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(builder.mul(*function.args * 2))


@pytest.mark.parametrize(
    ("triple", "cpu", "flags", "registers", "is_offered"),
    [
        (ARM, "neoverse-v2", "+neon +sve +sve2", SVE, True),
        (ARM, "neoverse-v2", "+neon -sve", SVE, False),
        (ARM, "neoverse-v2", "+neon", SVE, False),  # Before LLVM 22.
        (ARM, "generic", "+neon -sve +sve2", SVE, False),
        (ARM, "generic", "+neon +sve2", SVE, False),
        (X86, "znver4", f"{UP_TO_AVX2} +f16c {VNNI}", AVX512, True),
        (X86, "znver4", f"{UP_TO_AVX2} +f16c -avx512f +avx512vnni", AVX512, False),
        (X86, "znver4", "+64bit +sse2 -avx +vaes +f16c", AVX, False),
        (X86, "znver4", "", AVX, False),
    ],
)
def test_only_offered_registers_are_used(pretend, triple, cpu, flags, registers, is_offered):
    pretend(triple, cpu, flags)
    target = compiler.machine()
    assembly = target.emit_assembly(compiler.optimize(square_longs, target))
    assert bool(re.search(registers, assembly)) == is_offered


@pytest.mark.parametrize(
    ("flags", "fastest"),
    [
        (f"{UP_TO_AVX2} +f16c {VNNI}", "avx512-vnni"),
        (f"{UP_TO_AVX2} -f16c {VNNI}", "avx2"),
        (f"{UP_TO_AVX2} -sse4.2", "portable"),
    ],
)
def test_a_kernel_is_chosen_only_if_all_that_it_builds_on_is_offered(pretend, flags, fastest):
    pretend(X86, "znver4", flags)
    assert next(iter(isa.available())) == fastest
