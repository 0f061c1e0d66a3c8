"""Compiles programs for an H100 on a machine that has none. It needs the `cuda` group."""

import functools
import importlib.util

import jax
import pytest
from jax.experimental import topologies

# What XLA would otherwise ask the driver, as a `GpuTargetConfigProto`.
TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 84942979072 memory_bandwidth: 3352320000000
}
"""


@functools.cache
def device():
    """An H100 that can be compiled for but not run on. Skips the test if there can be none."""
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs JAX's CUDA plugin, from the cuda dependency group")
    try:
        return topologies.get_topology_desc(
            platform="cuda", target_config=TARGET, topology="1x1x1"
        ).devices[0]
    except NotImplementedError:
        pytest.skip("with no GPU, JAX's CUDA plugin loads only under JAX_PLATFORMS=cpu")


def compile_for_h100(function, *args):
    """The `jax.stages.Compiled` of `function`, for trees of arrays or of their types."""
    sharding = jax.sharding.make_single_device_sharding(device())
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return jax.jit(function).lower(*types).compile()
