import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles():
    """These tests compile many tiny programs, and check their structure, not their last bit."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
