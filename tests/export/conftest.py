import jax
import pytest


@pytest.fixture(autouse=True)
def plain_kernels(monkeypatch):
    """They are the definition that an export must match, and the quickest to compile."""
    monkeypatch.setenv("JAXQUANT_KERNEL", "plain")
    # A GPU drops some casts, and the precision that tests ask of it rules out fused kernels.
    with jax.default_device(jax.devices("cpu")[0]), jax.default_matmul_precision(None):
        yield
