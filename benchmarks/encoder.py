"""A text encoder from transformers in `w8a8`, beside ONNX Runtime's dynamic int8."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import FlaxAutoModel

import jaxquant as jq
from benchmarks import onnx_peer
from benchmarks.timing import print_ratios, race


def peers(repository: str) -> dict[str, Any]:
    """Sessions of the model as it was exported, and after ONNX Runtime has fused its attention."""
    exported = hf_hub_download(repository, "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as folder:
        fused, quantized, sessions = Path(folder, "fused.onnx"), Path(folder, "int8.onnx"), {}
        optimize_model(exported, "bert", opt_level=0).save_model_to_file(str(fused))
        for name, source in (("ORT", exported), ("ORT, fused", fused)):
            options = {"DefaultTensorType": onnx_peer.TensorProto.FLOAT}
            quantize_dynamic(source, quantized, per_channel=True, extra_options=options)
            sessions[name] = onnx_peer.session(quantized)
    return sessions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--onnx", default="Xenova/all-MiniLM-L6-v2", help="the same model's export")
    parser.add_argument("--lengths", nargs="+", type=int, default=[16, 64, 128, 512])
    parser.add_argument("--rounds", type=int, default=31)
    args = parser.parse_args()

    model, sessions = FlaxAutoModel.from_pretrained(args.model), peers(args.onnx)

    def encode(params: Any, inputs: dict[str, Any]) -> jax.Array:
        return model(**inputs, params=params).last_hidden_state

    params, apply = jax.device_put(model.params), jq.quantized(encode, "w8a8")
    for length in args.lengths:
        tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, length))
        feed = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
        inputs = jax.device_put(feed)
        rivals = {"w8a8": partial(jax.jit(apply), jq.convert(apply, params, inputs), inputs)}
        rivals |= {name: partial(each.run, None, feed) for name, each in sessions.items()}
        rivals["float32"] = partial(jax.jit(encode), params, inputs)
        print_ratios(f"jax {jax.__version__}, {length} tokens", race(rivals, args.rounds))


if __name__ == "__main__":
    main()
