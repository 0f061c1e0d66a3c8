import collections
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import jaxquant as jq


class Exported(NamedTuple):
    path: Any
    session: Any
    # How often each operator occurs once ONNX Runtime has optimized the graph.
    kernels: collections.Counter

    def __call__(self, *args):
        inputs = {
            x.name: np.asarray(y)
            for x, y in zip(self.session.get_inputs(), jax.tree.leaves(args), strict=True)
        }
        return self.session.run(None, inputs)


def operators(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators(attribute.g)


@pytest.fixture
def export(tmp_path):
    """Exports a call and loads it. The session has the default settings."""

    def run(apply, params, *args, **options):
        path, settings = tmp_path / "model.onnx", onnxruntime.SessionOptions()
        jq.export_onnx(path, apply, params, *args, **options)
        onnx.checker.check_model(path, full_check=True)
        settings.optimized_model_filepath = str(tmp_path / "optimized.onnx")
        settings.log_severity_level, settings.intra_op_num_threads = 3, 1
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        graph = onnx.load(settings.optimized_model_filepath, load_external_data=False).graph
        return Exported(path, session, collections.Counter(operators(graph)))

    return run
