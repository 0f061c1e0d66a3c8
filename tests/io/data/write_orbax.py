"""Writes the Orbax checkpoint in `orbax/`. Run it with jaxquant at commit f665a58.

    python write_orbax.py FOLDER

The tests import `state` to make their template, so it uses only what both versions have.
"""

import dataclasses
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import jaxquant as jq
from jaxquant.arrays.basis import Basis

INT8, INT4 = jq.Spec("int8"), jq.Spec("int4", group_size=32, search=True)
# Each weight's format and shape. Most fill neither their last tile nor their last group.
WEIGHTS = {
    "w8": (INT8, (10, 18)),
    "w4": (INT4, (40, 3)),
    "asymmetric": (jq.Spec("int4", group_size=8, symmetric=False), (12, 3)),
    "fp8": (jq.Spec("fp8_e4m3"), (10, 3)),
    "mxfp4": (jq.Spec("mxfp4"), (40, 3)),
    "nvfp4": (jq.Spec("nvfp4"), (20, 3)),
    "stack": (INT8, (2, 6, 3)),
    "convolution": (INT8, (3, 3, 2, 4)),
    "adapted": (INT4, (8, 3)),
}


def state():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(rng.normal(size=shape), jnp.float32)

    params = {name: {"kernel": normal(*shape)} for name, (_, shape) in WEIGHTS.items()}
    recipe = jq.Recipe(rules=[(f"{name}/kernel", spec) for name, (spec, _) in WEIGHTS.items()])
    stack = jq.quantize(params["stack"]["kernel"], INT8, 1, stack_axes=0)
    weights = jq.quantize_tree(params | {"stack": {"kernel": stack}}, recipe)
    basis = Basis(1 + abs(normal(1, 8)), jnp.arange(8, dtype=jnp.int32)[None, ::-1], 4)
    weights["adapted"]["kernel"] = dataclasses.replace(weights["adapted"]["kernel"], basis=basis)
    adapter = jq.lora.Adapter(normal(1, 8, 2), normal(1, 2, 3))
    ranges = {
        "plain": jq.Range(*jnp.array([-1.5, 2.0, 3.0])),
        "window": jq.Range(*jnp.array([-0.5, 4.0, 2.0]), jnp.array([[-0.5, 1.0], [0.0, 4.0]])),
    }
    return {"weights": jq.lora.attach(weights, {"adapted/kernel": adapter}), "ranges": ranges}


if __name__ == "__main__":
    folder, saved = Path(sys.argv[1]).absolute(), state()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", saved)
    (folder / "checkpoint" / "commit_success.txt").unlink(missing_ok=True)  # It names the folder.
    values = {name: jq.dequantize(layer["kernel"]) for name, layer in saved["weights"].items()}
    np.savez_compressed(folder / "expected.npz", **jax.device_get(values))
