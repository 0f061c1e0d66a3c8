"""The example CNNs as ONNX Runtime runs them after its own static quantization."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from examples import vision


class Graph:
    """Writes a float network in ONNX's layout, with batch norm folded as its exporters fold it."""

    def __init__(self) -> None:
        self.nodes, self.constants = [], []

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def conv(self, layer: vision.ConvNorm, x: str) -> str:
        conv, norm = layer.conv, layer.norm
        gain = norm.scale[...] / np.sqrt(norm.var[...] + norm.epsilon)
        kernel, bias = (
            (conv.kernel[...] * gain).transpose(3, 2, 0, 1),
            norm.bias[...] - gain * norm.mean[...],
        )
        options = {"strides": [conv.strides] * 2, "pads": [conv.padding] * 4}
        return self.node("Conv", x, kernel, bias, group=conv.feature_group_count, **options)

    def layers(self, layers: Any, x: str, activation: Any) -> str:
        x = self.conv(layers[0], x)
        for layer in layers[1:]:
            x = self.conv(layer, activation(x))
        return x

    def relu(self, x: str) -> str:
        return self.node("Relu", x)

    def relu6(self, x: str) -> str:
        return self.node("Clip", x, 0, 6)

    def resnet(self, model: vision.ResNet, x: str) -> str:
        pool = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
        x = self.node("MaxPool", self.relu(self.conv(model.stem, x)), **pool)
        for block in model.blocks:
            y = self.layers(block.layers, x, self.relu)
            x = self.relu(
                self.node("Add", y, self.conv(block.shortcut, x) if block.shortcut else x)
            )
        return x

    def mobilenet(self, model: vision.MobileNetV2, x: str) -> str:
        x = self.relu6(self.conv(model.stem, x))
        for block in model.blocks:
            convs, y = (
                [layer.conv for layer in block.layers],
                self.layers(block.layers, x, self.relu6),
            )
            keeps_shape = convs[0].in_features == convs[-1].out_features and convs[-2].strides == 1
            x = self.node("Add", x, y) if keeps_shape else y
        return self.relu6(self.conv(model.last, x))

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name


def write_float(model: Any, path: Path) -> None:
    g = Graph()
    features = (g.resnet if isinstance(model, vision.ResNet) else g.mobilenet)(model, "x")
    pooled = g.node("Flatten", g.node("GlobalAveragePool", features))
    logits = g.node("Gemm", pooled, model.head.kernel[...].T, model.head.bias[...], transB=1)
    x = helper.make_tensor_value_info(
        "x", TensorProto.FLOAT, ["batch", 3, vision.SIDE, vision.SIDE]
    )
    y = helper.make_tensor_value_info(logits, TensorProto.FLOAT, ["batch", model.head.out_features])
    graph = helper.make_graph(g.nodes, "cnn", [x], [y], g.constants)
    onnx.save(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), path
    )


class Photos(quantization.CalibrationDataReader):
    def __init__(self, photos: np.ndarray) -> None:
        self.feeds = ({"x": photo[None].transpose(0, 3, 1, 2)} for photo in photos)

    def get_next(self) -> Any:
        return next(self.feeds, None)


def quantize(
    source: Path, photos: np.ndarray, method: str, reduce_range: bool, threads: int = 0
) -> Any:
    """A function from images, channels first, to logits."""
    target = source.with_stem(f"{method}-{reduce_range}")
    quantization.quantize_static(
        source,
        target,
        Photos(photos),
        per_channel=True,
        reduce_range=reduce_range,
        activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod[method],
    )
    return start(target, threads)


def start(model: Path | bytes, threads: int = 0) -> Any:
    """A function from the input `x` to the first output. By default it uses every core."""
    started = session(model, threads)
    return lambda x: started.run(None, {"x": x})[0]


def session(model: Path | bytes, threads: int = 0) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise its threads go on spinning, on the cores that the next rival needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def matmul_chain(shapes: list[tuple[int, int]], recipe: str) -> Any:
    """Its own fused operators for a preset, with random codes: only their speed counts."""
    rng, bits, nodes, tensors = np.random.default_rng(0), int(recipe[1]), [], []
    for i, (depth, columns) in enumerate(shapes):
        ends = [f"y{i - 1}" if i else "x", f"codes{i}", f"scales{i}"], [f"y{i}"]
        if recipe == "w8a8":
            codes, groups = rng.integers(-63, 64, (depth, columns), np.int8), 1
            node = onnx.helper.make_node("DynamicQuantizeMatMul", *ends, domain="com.microsoft")
        else:
            block = 32 if bits == 4 else 256
            groups = -(-depth // block)
            codes = rng.integers(0, 256, (columns, groups, block * bits // 8), np.uint8)
            sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
            level = 4 if recipe.endswith("a8") else 1
            node = onnx.helper.make_node(
                "MatMulNBits", *ends, domain="com.microsoft", accuracy_level=level, **sizes
            )
        scales = np.full(columns * groups, 3 / 2**bits / depth**0.5, np.float32)
        nodes.append(node)
        tensors += map(onnx.numpy_helper.from_array, (codes, scales), ends[0][1:])
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", width])
        for name, width in (("x", shapes[0][0]), (ends[1][0], columns))
    )
    graph = onnx.helper.make_graph(nodes, "chain", [x], [y], tensors)
    versions = [onnx.helper.make_opsetid(*each) for each in (("", 21), ("com.microsoft", 1))]
    return start(
        onnx.helper.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString()
    )
