"""Tunes a language model for GGUF, and measures its KL in llama.cpp beside llama.cpp's own.

It needs llama.cpp's programs on the PATH.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import gguf
from tqdm import tqdm

import jaxquant as jq
from examples import llama, measure

TUNING_WINDOWS = 32
# What llama-quantize calls each preset.
TYPES = {"q4_0": "Q4_0", "q4_k": "Q4_K_M", "q8_0": "Q8_0"}
TABLE_FLAGS = {
    "token_embd.weight": "--token-embedding-type",
    "output.weight": "--output-tensor-type",
}


def run(program: str, *arguments: object) -> str:
    command = [f"llama-{program}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def same_types(float_gguf: Path, preset: str) -> list[str]:
    """Flags that give each matrix the preset's type. `--pure` fails if a K-quant does not fit."""
    flags = []
    for tensor in gguf.GGUFReader(float_gguf).tensors:
        kind = jq.Spec(preset).at_depth(int(tensor.shape[0])).format
        if flag := TABLE_FLAGS.get(tensor.name):
            flags += [flag, kind]
        elif len(tensor.shape) > 1:
            flags += ["--tensor-type", f"^{re.escape(tensor.name)}$={kind}"]
    return flags


def compare(args: argparse.Namespace, scratch: Path) -> None:
    folder = llama.fetch(args.model)
    (model, params), tokenizer = llama.load(folder), measure.load_tokenizer(folder)
    batches = measure.read_windows(args.tune_on, tokenizer, TUNING_WINDOWS)[:, None]
    # llama.cpp's importance matrix sees the same text that tuning does.
    sample, matrix, logits = (scratch / name for name in ("sample.txt", "imatrix.gguf", "logits"))
    sample.write_text(tokenizer.decode(batches.ravel().tolist()), encoding="utf-8")
    context = "-c", measure.WINDOW
    scoring = *context, "--chunks", args.windows, "--kl-divergence-base", logits
    if not matrix.exists():
        run("imatrix", "-m", args.float_gguf, "-f", sample, "-o", matrix, "--no-ppl", *context)
    if not logits.exists():
        run("perplexity", "-m", args.float_gguf, "-f", args.text, *scoring)

    apply, kind = jq.quantized(model.apply, args.preset), TYPES[args.preset]
    files = {}
    for name, flags in (
        ("same types", same_types(args.float_gguf, args.preset)),
        ("usual mix", []),
    ):
        files[f"llama-quantize {kind}, {name}"] = file = scratch / f"{kind} {name}.gguf"
        run("quantize", "--imatrix", matrix, *flags, args.float_gguf, file, kind)
    files[f"jq.tune, {args.preset}"] = file = scratch / f"tuned-{args.preset}.gguf"
    weights = llama.to_checkpoint(jq.tune(apply, params, batches))
    jq.save_pretrained(file, weights, like=args.float_gguf)

    for name, file in tqdm(files.items(), "Measuring KL", leave=False):
        report = run("perplexity", "-m", file, *scoring, "--kl-divergence")
        (divergence,) = re.findall(r"Mean +KLD: +(\S+ ± +\S+)", report)
        tqdm.write(f"{name:36} {file.stat().st_size / 1e6:6.1f} MB   KL {divergence}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("float_gguf", type=Path, help="the model, from convert_hf_to_gguf.py")
    parser.add_argument("tune_on", type=Path, help="a UTF-8 file")
    parser.add_argument("text", type=Path, help="a UTF-8 file to measure KL on")
    parser.add_argument("--model", default=llama.DEFAULT_MODEL)
    parser.add_argument("--preset", choices=TYPES, default="q4_0")
    parser.add_argument("--windows", type=int, default=16, help="how many to measure")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the files, which runs on the same texts can share"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (scratch := args.keep or Path(temporary)).mkdir(exist_ok=True)
        compare(args, scratch)


if __name__ == "__main__":
    main()
