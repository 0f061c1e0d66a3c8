import fnmatch
import gc
from pathlib import Path

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# On a GPU, float32 products would otherwise run at a lower precision than the tests expect.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")

# Shrinking a failure would compile hundreds of programs.
for name, count in (("thorough", 200), ("quick", 6)):
    hypothesis.settings.register_profile(
        name, max_examples=count, deadline=None, derandomize=True, phases=["generate"]
    )
hypothesis.settings.load_profile("quick")

# JAX's caches keep millions of objects alive, which each full collection has to visit.
gc.set_threshold(100_000, 10, 100)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests too")


def pytest_configure(config):
    # The slow tests are left out unless an option or a path chooses what to run.
    has_paths = config.args_source is pytest.Config.ArgsSource.ARGS
    if not (has_paths or config.option.slow or config.option.markexpr):
        config.option.markexpr = "not slow"
    # Compiling is most of the work, so workers and later runs share even the smallest programs.
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Turns a test's `slow_except` into `slow` on each of its other cases."""
    cases = yield
    if isinstance(cases, list) and (marker := cases[0].get_closest_marker("slow_except")):
        ids = [case.callspec.id for case in cases]
        found = {pattern: fnmatch.filter(ids, pattern) for pattern in marker.args}
        assert all(found.values()), f"{cases[0].originalname} lacks a case: {found}"
        for case in cases:
            if not any(case.callspec.id in quick for quick in found.values()):
                case.add_marker(pytest.mark.slow)
    return cases


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """Most tests compile many tiny programs, and check their structure, not their last bit."""
    checks_bits = {"ops", "arrays", "kernels"} & set(request.path.parent.parts[-2:])
    is_optimized = checks_bits or request.node.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", not is_optimized)


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Each compiled program maps some memory, and Linux allows a process 65,530 maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield
