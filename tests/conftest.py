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


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """Most tests compile many tiny programs, and check their structure, not their last bit."""
    checks_bits = {"ops", "arrays", "kernels"} & set(request.path.parent.parts[-2:])
    is_optimized = checks_bits or request.node.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", not is_optimized)
