"""Saves weights as a checkpoint that another runtime loads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxquant.arrays import QArray, Spec
from jaxquant.arrays.storing import check_has_values
from jaxquant.io.checkpoints import is_gguf, open_checkpoint
from jaxquant.io.file_weight import FileLeaf
from jaxquant.io.published import compressed_writer
from jaxquant.io.published.outgoing import Outgoing
from jaxquant.io.tensors import LazyTensor, PathLike, blaming
from jaxquant.tree import is_array


def save_pretrained(
    path: PathLike,
    weights: Mapping[str, Any],
    *,
    like: PathLike,
    activations: Spec | None = None,
) -> None:
    """Saves weights as a GGUF file for llama.cpp, or a compressed-tensors folder for vLLM.

    It is the inverse of `load_pretrained`, and rounds nothing: the file has the weights' own codes
    and scales. The presets `q4_0`, `q4_k` and `q8_0` fit GGUF, and those that start with `hf-`
    fit compressed-tensors. If it fails, whatever was at `path` is unharmed.

    Args:
        path: A file whose name ends in `.gguf`, or else a folder.
        weights: Stored weights and arrays, by the names that `load_pretrained` gives for `like`.
            Matrices are `[output, input]`. Llama, Mistral, Qwen2 and Qwen3 models may have the
            names of either format.
        like: The float checkpoint, as a GGUF file or as a Hugging Face folder. It gives the
            metadata, the tokenizer, and each tensor that `weights` lacks.
        activations: For a folder, how the runtime rounds each token's inputs to a layer:
            `Spec("int8")` or `Spec("fp8_e4m3")`. By default they stay float.

    Raises:
        ValueError: If the format cannot hold a weight exactly, or a weight does not fit `like`.

    Examples:
        >>> import pathlib, tempfile
        >>> import numpy as np
        >>> from safetensors.numpy import save_file
        >>> import jaxquant as jq
        >>> with tempfile.TemporaryDirectory() as scratch:
        ...     like, folder = pathlib.Path(scratch), f"{scratch}/int4"
        ...     save_file({"fc.weight": np.ones((8, 64), "f4")}, like / "model.safetensors")
        ...     _ = (like / "config.json").write_text("{}")
        ...     weights = jq.quantize_tree(jq.load_pretrained(like), "hf-w4")
        ...     jq.save_pretrained(folder, weights, like=like)
        ...     print(jq.load_pretrained(folder)["fc.weight"].spec)
        int4 g32
    """
    path, like, outgoing = Path(path), Path(like), _outgoing(weights)
    check_like(path, like)
    if is_gguf(path):
        from jaxquant.io.published import gguf_writer  # Its package loads on first use.

        with blaming(f"Cannot write {path}"):
            if activations is not None:
                raise ValueError("GGUF has no place for activations=. llama.cpp chooses them.")
            gguf_writer.write(path, outgoing, like)
        return
    with open_checkpoint(like, f"write {path} like") as originals:
        compressed_writer.write(path, outgoing, like, originals, activations)


def check_like(path: Path, like: Path) -> None:
    """Refuses a `like` of the wrong kind, or one that writing `path` would destroy."""
    like.stat()  # Raises if it is missing.
    if is_gguf(path) and not is_gguf(like):
        raise ValueError(
            f"Cannot write {path}: like= must be the float model as a GGUF file, but is {like}. "
            "llama.cpp's convert_hf_to_gguf.py makes one from a folder."
        )
    if not is_gguf(path) and not (like / compressed_writer.CONFIG).is_file():
        raise ValueError(
            f"Cannot write the folder {path}: like= must be the float model's folder, with its "
            f"config.json, but is {like}. A GGUF file's name must end in .gguf."
        )
    if path.exists() and path.samefile(like):
        raise ValueError(f"Cannot write {path}: it is the checkpoint that like= names.")


def _outgoing(weights: Mapping[str, Any]) -> dict[str, Outgoing]:
    expected = "weights must be a flat dict of arrays by the checkpoint's names"
    if not isinstance(weights, Mapping):
        raise TypeError(f"{expected}, got a {type(weights).__name__}.")
    outgoing = {}
    for name, x in weights.items():
        if not isinstance(name, str) or not (is_array(x) or isinstance(x, FileLeaf)):
            raise TypeError(f"{expected}, but has a {type(x).__name__} at {name!r}.")
        check_has_values(x.codes if isinstance(x, QArray) else x, f"The weight {name!r}")
        is_array_alone = not isinstance(x, QArray | FileLeaf)
        outgoing[name] = Outgoing(name, LazyTensor.of(x) if is_array_alone else x)
    return outgoing
