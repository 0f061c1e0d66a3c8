"""Edits the converter's result: its extra inputs become our weights, and the rest get names."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxquant.export.call import TracedCall
from jaxquant.export.litert.weights import LiteRTWeight

TYPES, OPERATORS = schema.TensorType, schema.BuiltinOperator
# The operators that take quantized weights as their second operand.
READ_CODES = (
    OPERATORS.CONV_2D,
    OPERATORS.DEPTHWISE_CONV_2D,
    OPERATORS.EMBEDDING_LOOKUP,
    OPERATORS.FULLY_CONNECTED,
)


class Slot(NamedTuple):
    """A float input of the converted model that stands for a weight.

    Attributes:
        weight: The weight that takes its place.
        is_expanded: Whether a DEQUANTIZE operator gives its readers floats, in the place of codes.
    """

    weight: LiteRTWeight
    is_expanded: bool


def finish(converted: bytes, call: TracedCall, slots: Sequence[Slot]) -> bytes:
    """Makes the file from a converted model, whose inputs are the call's and then the slots."""
    model = schema.ModelT.InitFromPackedBuf(converted, 0)
    editor, (signature,) = _Editor(model), model.signatureDefs
    graph = editor.graph
    for ends, names in ((signature.inputs, call.inputs), (signature.outputs, call.outputs)):
        ends.sort(key=lambda end: int(end.name.rpartition(b"_")[2]))
        for end, name in zip(ends, names):
            end.name = graph.tensors[end.tensorIndex].name = name
    for end, slot in zip(signature.inputs[len(call.inputs) :], slots, strict=True):
        editor.fill(end.tensorIndex, slot)
    del signature.inputs[len(call.inputs) :]
    graph.inputs = [end.tensorIndex for end in signature.inputs]
    # The converter's names list every scope of the source, and can outweigh a small layer.
    for position in set(range(len(graph.tensors))).difference(graph.inputs, graph.outputs):
        graph.tensors[position].name = f"t{position}"
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class _Editor:
    def __init__(self, model: Any) -> None:
        self.model, self.graph = model, model.subgraphs[0]
        self.graph.operators = list(self.graph.operators or ())
        # By content, so that a tied weight is stored once.
        self.buffers: dict[bytes, int] = {}
        self.readers: dict[int, list[Any]] = {}
        for operator in self.graph.operators:
            for position in operator.inputs:
                self.readers.setdefault(position, []).append(operator)

    def fill(self, position: int, slot: Slot) -> None:
        """Makes the tensor at `position`, which was an input, hold a slot's weight."""
        readers, codes = self.readers.get(position, ()), self.model.operatorCodes
        if not (readers or position in self.graph.outputs):
            self.graph.tensors[position].shape = [1]
            return
        stored = self._quantized(slot.weight)
        take_codes = all(codes[each.opcodeIndex].builtinCode in READ_CODES for each in readers)
        if take_codes and not slot.is_expanded:
            self.graph.tensors[position] = stored
            for each in readers:
                if codes[each.opcodeIndex].builtinCode == OPERATORS.FULLY_CONNECTED:
                    each.builtinOptions.asymmetricQuantizeInputs = True
        elif slot.weight.has_blocks:
            raise NotImplementedError("The converter gave weights in blocks to a float operator.")
        else:
            expand = schema.OperatorT(self._dequantize(), [self._add(stored)], [position])
            self.graph.operators.insert(0, expand)

    def _quantized(self, weight: LiteRTWeight) -> Any:
        levels, grid = weight.levels, schema.QuantizationParametersT()
        if not weight.has_blocks:
            grid.scale, grid.zeroPoint = weight.scales.tolist(), [0] * len(weight.scales)
            grid.quantizedDimension = weight.axis
            return self._tensor(levels, levels.shape, TYPES.INT8, grid)
        scales = self._add(self._tensor(weight.scales, weight.scales.shape, TYPES.FLOAT16))
        block = levels.shape[1] // weight.scales.shape[1]
        grid.detailsType = schema.QuantizationDetails.BlockwiseQuantization
        grid.details = schema.BlockwiseQuantizationT(scales=scales, zeroPoints=-1, blockSize=block)
        nibbles = levels.ravel().view(np.uint8) & 15
        return self._tensor(nibbles[::2] | nibbles[1::2] << 4, levels.shape, TYPES.INT4, grid)

    def _tensor(self, data: np.ndarray, shape: Sequence[int], kind: int, grid: Any = None) -> Any:
        raw = np.ascontiguousarray(data).ravel().view(np.uint8)
        buffer = self.buffers.setdefault(hashlib.sha256(raw.data).digest(), len(self.model.buffers))
        if buffer == len(self.model.buffers):
            self.model.buffers.append(schema.BufferT(data=raw))
        return schema.TensorT(shape=list(shape), type=kind, buffer=buffer, quantization=grid)

    def _add(self, tensor: Any) -> int:
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def _dequantize(self) -> int:
        """The operator's position in the model's table. Version 5 has a scale for each channel."""
        kinds = [code.builtinCode for code in self.model.operatorCodes]
        if OPERATORS.DEQUANTIZE not in kinds:
            kinds.append(kind := OPERATORS.DEQUANTIZE)
            code = schema.OperatorCodeT(deprecatedBuiltinCode=kind, builtinCode=kind, version=5)
            self.model.operatorCodes.append(code)
        return kinds.index(OPERATORS.DEQUANTIZE)
