"""The instruction sets that kernels are written for, and which one this process uses."""

import os

from jaxquant._errors import unknown
from jaxquant.kernels.cpu.isa.avx2 import AVX2
from jaxquant.kernels.cpu.isa.base import Dot, InstructionSet
from jaxquant.kernels.cpu.isa.neon import NEON
from jaxquant.kernels.cpu.isa.portable import PORTABLE
from jaxquant.kernels.cpu.isa.vnni import AVX512_VNNI, AVX_VNNI
from jaxquant.native import compiler

__all__ = ["ALL", "Dot", "InstructionSet", "available", "current"]

# Fastest first.
ALL = (AVX512_VNNI, AVX_VNNI, AVX2, NEON, PORTABLE)
# The values of `JAXQUANT_KERNEL` that name no instruction set.
OTHER_CHOICES = ("plain", "mosaic")


def available() -> dict[str, InstructionSet]:
    return {isa.name: isa for isa in ALL if isa.features <= compiler.host_features()}


def current() -> InstructionSet:
    """The fastest here, unless `JAXQUANT_KERNEL` names another."""
    choices = available()
    name, fastest = os.environ.get("JAXQUANT_KERNEL"), next(iter(choices.values()))
    if name and name not in (*choices, *OTHER_CHOICES):
        raise unknown("JAXQUANT_KERNEL for this processor:", name, [*choices, *OTHER_CHOICES])
    return choices.get(name or "", fastest)
