"""Two processes on loopback, with two devices each. Run as a script, this is one of them."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq


@pytest.mark.slow
def test_two_processes_match_one_device():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    workers = [subprocess.Popen([sys.executable, __file__, address, n], **options) for n in "01"]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all("matches" in output for output in outputs), outputs


def work(address, number):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        address, 2, number, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,), devices=jax.devices("cpu"))
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((4, 128), (128, 16)))
    apply = jq.quantized(lambda w, x: x @ w, "w8a8")

    def step(stored, w, x):
        return apply(stored, x), jax.grad(lambda w: (apply(w, x) ** 2).sum())(w)

    rows = NamedSharding(mesh, P("d"))
    stored = jq.convert(apply, w, x, sharding=rows)
    assert sum(shard.data.size for shard in stored.codes.addressable_shards) == w.size // 2
    results = jax.jit(step, out_shardings=NamedSharding(mesh, P()))(
        stored, jax.device_put(w, rows), x
    )
    for actual, expected in zip(results, jax.jit(step)(jq.convert(apply, w, x), w, x)):
        assert np.linalg.norm(np.asarray(actual) - expected) <= 1e-5 * np.linalg.norm(expected)
    print("matches")


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]))
