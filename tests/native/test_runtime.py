"""XLA's structs, the choice of instruction set, and the cache of compiled code."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from jaxquant import _compat
from jaxquant.kernels import registry
from jaxquant.kernels.cpu import isa
from jaxquant.native import compiler, ffi


@pytest.mark.skipif(not shutil.which("c++"), reason="reading jaxlib's header needs a compiler")
def test_struct_fields_lie_where_jaxlibs_header_puts_them():
    structs = [s for s in vars(ffi).values() if isinstance(s, type(ctypes.Structure))]
    checks = [
        f"static_assert(offsetof({s.__name__}, {field}) == {getattr(s, field).offset}"
        f" && sizeof({s.__name__}::{field}) == {getattr(s, field).size});"
        for s in structs
        for field, _ in s._fields_
        if s.__name__.startswith("XLA_FFI") and not field.startswith("_")
    ]
    assert len(checks) > 40
    checks.append(f"static_assert(XLA_FFI_Extension_Metadata == {ffi.METADATA_EXTENSION});")
    checks.append(f"static_assert(XLA_FFI_Error_Code_INTERNAL == {ffi.INTERNAL_ERROR});")
    checks.append(
        f"static_assert(XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE == {ffi.RECORDABLE});"
    )
    source = "\n".join(['#include "xla/ffi/api/c_api.h"', *checks])
    # The header names fields after their types, which GCC accepts only when permissive.
    command = ["c++", "-std=c++17", "-fpermissive", "-w", "-fsyntax-only", "-xc++", "-"]
    subprocess.run([*command, "-I", jax.ffi.include_dir()], input=source, text=True, check=True)


def test_unknown_ffi_version_means_plain_jax_and_a_warning(monkeypatch):
    monkeypatch.delenv("JAXQUANT_KERNEL", raising=False)
    monkeypatch.setattr(_compat, "installed_ffi_version", lambda: (7, 0))
    monkeypatch.setattr(registry, "_can_load_code", registry._can_load_code.__wrapped__)
    with pytest.warns(UserWarning, match="version 7"):
        assert registry.Feature.NATIVE_CODE not in registry.on_one_device()


def test_mistyped_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("JAXQUANT_KERNEL", "portible")
    with pytest.raises(ValueError, match=re.escape("nearest is 'portable'")):
        isa.current()


def test_cache_is_reused_and_a_damaged_entry_is_rebuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXQUANT_CACHE", str(tmp_path))
    assert compiler.cached("key", lambda: b"first") == b"first"
    assert compiler.cached("key", lambda: b"second") == b"first"
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert compiler.cached("key", lambda: b"third") == b"third"


def test_unwritable_cache_does_no_harm(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXQUANT_CACHE", str(tmp_path / "file" / "cache"))
    assert compiler.cached("key", lambda: b"code") == b"code"


def test_writers_at_once_and_another_processors_entries_do_no_harm(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXQUANT_CACHE", str(tmp_path))
    code = bytes(range(256)) * 4096
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: compiler.cached("key", lambda: code), range(32))) == {code}
    monkeypatch.setattr(compiler, "host_features", lambda: frozenset({"another"}))
    monkeypatch.setattr(compiler, "_toolchain", compiler._toolchain.__wrapped__)
    assert compiler.cached("key", lambda: b"ours") == b"ours"


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_threads_on_one_core_finish_and_agree():
    program = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from concurrent.futures import ThreadPoolExecutor
import jax, jaxquant as jq, numpy as np
w = np.random.default_rng(0).standard_normal((512, 512), np.float32)
apply = jq.quantized(lambda w, x: x @ w, "w4a8")
stored = jq.convert(apply, w, w)
inputs = [jax.device_put((stored, w[:9]), device) for device in jax.devices()]
results = ThreadPoolExecutor(8).map(lambda i: np.asarray(apply(*inputs[i % 2])), range(200))
assert len({result.tobytes() for result in results}) == 1
"""
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", program], env=settings, timeout=120, check=True)
