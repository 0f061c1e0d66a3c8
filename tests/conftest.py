import json
from pathlib import Path

import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# On a GPU, float32 products would otherwise run at a lower precision than the tests expect.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")

VECTORS = Path(__file__).parents[2] / "shared" / "vectors"


@pytest.fixture
def vectors():
    """Loads one operator's reference cases, each as (name, params, tensors)."""

    def load(operator):
        if not VECTORS.is_dir():
            pytest.skip("TensorFlow's and Paddle's reference outputs are not in ../shared/vectors")
        for line in (VECTORS / f"{operator}.jsonl").read_text().splitlines():
            case = json.loads(line)
            tensors = {
                name: np.array(t["data"], t["dtype"]).reshape(t["shape"])
                for name, t in {**case["inputs"], **case["outputs"]}.items()
            }
            yield case["name"], case["params"], tensors

    return load


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """Most tests compile many tiny programs, and check their structure, not their last bit."""
    checks_bits = {"ops", "arrays", "kernels"} & set(request.path.parent.parts[-2:])
    jax.config.update("jax_disable_most_optimizations", not checks_bits)
