"""The instruction sets that kernels are written for, and which one this process uses."""

import os
import warnings

from jaxquant._errors import unknown
from jaxquant.kernels.cpu import compiler, ffi
from jaxquant.kernels.cpu.isa.avx2 import AVX2
from jaxquant.kernels.cpu.isa.base import Dot, InstructionSet
from jaxquant.kernels.cpu.isa.portable import PORTABLE
from jaxquant.kernels.cpu.isa.vnni import AVX512_VNNI, AVX_VNNI

__all__ = ["ALL", "Dot", "InstructionSet", "available", "current", "instruction_set_name"]

# Fastest first.
ALL = (AVX512_VNNI, AVX_VNNI, AVX2, PORTABLE)


def available() -> dict[str, InstructionSet]:
    return {isa.name: isa for isa in ALL if isa.features <= compiler.host_features()}


def current() -> InstructionSet | None:
    """The fastest here, unless `JAXQUANT_KERNEL` names another. None means plain JAX."""
    choices = {**available(), "plain": None}
    name = os.environ.get("JAXQUANT_KERNEL") or next(iter(choices))
    if name not in choices:
        raise unknown("JAXQUANT_KERNEL for this processor:", name, choices)
    if name != "plain" and (os.name != "posix" or ffi.major_version() != ffi.KNOWN_MAJOR_VERSION):
        warnings.warn(
            f"jaxquant's CPU kernels need POSIX and version {ffi.KNOWN_MAJOR_VERSION} of XLA's "
            f"FFI, but found {os.name!r} and version {ffi.major_version()}. Using plain JAX, "
            "which is slower.",
            stacklevel=1,
        )
        return None
    return choices[name]


def instruction_set_name() -> str:
    return getattr(current(), "name", "plain JAX")
