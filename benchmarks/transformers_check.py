"""Writes a language model as compressed-tensors, and checks its logits in transformers.

It needs a Python with torch, transformers and compressed-tensors, which may be another one.
"""

import argparse
import dataclasses
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

import jaxquant as jq
from examples import llama, measure

PRESETS = ["hf-w4", "hf-w8", "hf-w8a8", "hf-fp8"]
TEXT = "A quantized model is useful only where it runs, so this checks the file in its runtime."
# With float activations, only the order of float32 sums differs.
TOLERANCE = 1e-4

IN_TRANSFORMERS = """
import sys, numpy, torch, transformers
tokens = torch.tensor(numpy.load(sys.argv[1])).long()
for folder in sys.argv[2:]:
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    with torch.no_grad():
        numpy.save(folder + ".npy", model(tokens).logits.numpy())
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL)
    parser.add_argument("--presets", nargs="+", default=PRESETS)
    parser.add_argument("--python", default=sys.executable, help="the one that has transformers")
    args = parser.parse_args()

    like = llama.fetch(args.model)
    model, params = llama.load(like)
    tokens = np.array([measure.load_tokenizer(like).encode(TEXT).ids], np.int32)
    forward = jax.jit(lambda params: model.apply(params, tokens)[0])
    with tempfile.TemporaryDirectory() as scratch:
        expected = {}
        for preset in tqdm(args.presets, "Writing", leave=False):
            recipe = dataclasses.replace(jq.preset(preset), rules=[("**/embedding", None)])
            stored, folder = jq.quantize_tree(params, recipe), Path(scratch, preset)
            weights, activations = llama.to_checkpoint(stored), recipe.activations
            jq.save_pretrained(folder, weights, like=like, activations=activations)
            expected[folder] = forward(jq.dequantize_tree(stored))
            if (
                activations
            ):  # Two runtimes round them differently, so the weights are checked apart.
                jq.save_pretrained(folder := Path(f"{folder}, weights only"), weights, like=like)
                expected[folder] = expected[Path(scratch, preset)]
        np.save(inputs := Path(scratch, "tokens.npy"), tokens)
        subprocess.run([args.python, "-c", IN_TRANSFORMERS, inputs, *expected], check=True)
        wrong = []
        for folder, ours in expected.items():
            theirs = np.load(f"{folder}.npy")
            error = np.linalg.norm(theirs - ours) / np.linalg.norm(ours)
            print(f"{folder.name:24} relative error {error:.1e}")
            rounds_inputs = folder.name in args.presets and jq.preset(folder.name).activations
            wrong += [folder.name] * (not rounds_inputs and not error < TOLERANCE)
    if wrong:
        sys.exit(f"These differ from jaxquant's logits: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
