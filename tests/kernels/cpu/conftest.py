from dataclasses import dataclass, replace

import pytest

from jaxquant.kernels.cpu import isa
from jaxquant.kernels.cpu.isa.vnni import AVX512_VNNI, Avx512VnniDot
from jaxquant.native.codegen import Function, i8, i32


@dataclass(frozen=True)
class EmulatedVnniDot(Avx512VnniDot):
    """The AVX-512 kernel with `vpdpbusd` spelled out, so that any processor can check the rest."""

    look_up = isa.Dot.look_up

    def add(self, sums, weights, activations):
        # Out of line, or it takes half a minute to compile.
        if "vpdpbusd" not in sums.f.module.globals:
            f = Function(sums.f.module, "vpdpbusd", [sums.type] * 3, sums.type)
            total, unsigned, signed = f.arguments
            products = unsigned.view(i8).to(i32, signed=False) * signed.view(i8).to(i32)
            f.finish(sum((products.pick(range(i, 4 * self.lanes, 4)) for i in range(4)), total))
        return sums.f.call("vpdpbusd", sums.type, sums, weights, activations)


EMULATED = replace(AVX512_VNNI, short_dot=EmulatedVnniDot(), byte_dot=EmulatedVnniDot())


@pytest.fixture(params=[*isa.available(), "emulated-avx512-vnni"])
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(isa, "current", lambda: isa.available().get(request.param, EMULATED))


@pytest.fixture(autouse=True)
def always_on_cpu(on_cpu):
    """These tests are of the CPU's kernels, even on a machine with a GPU."""
