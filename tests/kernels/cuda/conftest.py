import importlib
import re
import uuid

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests.kernels.cuda.h100 import compile_for_h100


@pytest.fixture
def interpret():
    """None on a Hopper GPU, and otherwise the parameters of an interpreter in which races raise."""
    if getattr(jax.devices()[0], "compute_capability", None) == "9.0":
        return None
    if jax.default_backend() != "cpu":
        pytest.skip("needs a Hopper GPU, or the Mosaic GPU interpreter on a CPU")
    params = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.params")
    return params.InterpretGPUParams(detect_races=True)


@pytest.fixture
def assemble(monkeypatch, tmp_path):
    """Compiles for an H100, checks what ptxas reports, and gives the bytes of scratch memory."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    # A kernel that was compiled before comes from a cache, with no report, unless it is renamed.
    kernel, name = plgpu.kernel, {"kernel_name": f"kernel_{uuid.uuid4().hex}"}
    monkeypatch.setattr(plgpu, "kernel", lambda body, **options: kernel(body, **options | name))

    def scratch_bytes(function, *types):
        compiled = compile_for_h100(function, *types)
        (report,) = (path.read_text() for path in tmp_path.glob("*.ptxas"))
        assert re.findall(r"(\d+) bytes spill", report) == ["0", "0"]
        # It warns so when it makes each `wgmma` wait, or ignores the sharing out of registers.
        assert "Performance Loss" not in report
        return compiled.memory_analysis().temp_size_in_bytes

    return scratch_bytes
