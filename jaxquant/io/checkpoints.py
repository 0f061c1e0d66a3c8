"""Opens any checkpoint: ours, a safetensors file or folder that may be quantized, or GGUF."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant.arrays import Layout, QArray
from jaxquant.io import files
from jaxquant.io.loading import materialize
from jaxquant.io.nodes import map_leaves
from jaxquant.io.plain import Plain
from jaxquant.io.published import compressed, gptq
from jaxquant.io.tensors import PathLike, Tensor, blaming, open_tensors

# For each `quant_method`: a layer's tensors, of which the first marks it; a check; a reader.
METHODS: dict[str, tuple[tuple[str, ...], Callable[..., None], Callable[..., Plain]]] = {
    "gptq": (gptq.PARTS, gptq.check_gptq, gptq.read_gptq),
    "awq": (gptq.PARTS, gptq.check_awq, gptq.read_awq),
    "compressed-tensors": (compressed.PARTS, compressed.check_config, compressed.read),
}
# AutoGPTQ and AutoAWQ once wrote files of their own, which do not name the method.
OLD_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def load_pretrained(
    path: PathLike,
    *,
    dtype: DTypeLike | None = None,
    sharding: Any = None,
    others_as_float: bool = False,
) -> dict[str, Any]:
    """A checkpoint's tensors by name, with each quantized layer's as one `QArray`, `NAME.weight`.

    It reads float, GPTQ, AWQ and compressed-tensors safetensors, and GGUF. Codes and scales are
    the file's own. Matrices are `[output, input]`, as in PyTorch; see `transpose`.

    Args:
        path: A file, an index of shards, or a folder. `config.json` is read from beside it.
        dtype: Of float tensors, and of what stored weights stand for. By default the file's.
        sharding: As for `load`.
        others_as_float: Dequantizes GGUF tensors of other types, such as Q6_K, in place of raising.
    """

    @functools.cache  # A tied weight stays one.
    def cast(x: Tensor | Plain, dtype: np.dtype) -> Tensor | Plain:
        if isinstance(x, Plain):
            return dataclasses.replace(x, dtype=dtype)
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return Tensor(x.shape, dtype, lambda: x.read().astype(dtype)) if is_float else x

    def prepare(_: str, x: Any) -> Any:
        is_cast = dtype is not None and isinstance(x, Tensor | Plain)
        return cast(x, jnp.dtype(dtype)) if is_cast else x

    with open_checkpoint(path, "load", others_as_float) as tree:
        return materialize(map_leaves(prepare, tree), None, sharding)


def transpose(w: Any) -> Any:
    """Reverses the axes of a matrix, as Flax's kernels need. A stored one shares its arrays."""
    if w.ndim != 2 or (isinstance(w, QArray) and (len(w.layout.runs) > 2 or w.codes.ndim > 4)):
        raise ValueError(f"Expected one matrix, got the shape {w.shape}.")
    if not isinstance(w, QArray):
        return w.T
    layout = Layout(w.shape[::-1], w.layout.runs[::-1])
    return dataclasses.replace(w, item_layout=layout, unsplit=w.unsplit[::-1])


@contextlib.contextmanager
def open_checkpoint(path: PathLike, verb: str, others_as_float: bool = False) -> Iterator[Any]:
    """Its tree, with a `Tensor` for each array and a `Plain` for each quantized weight.

    Errors, also those of the caller's block, start with "Cannot `verb` `path`".
    """
    path = Path(path)
    with blaming(f"Cannot {verb} {path}"), contextlib.ExitStack() as stack:
        if path.suffix.lower() == ".gguf":
            from jaxquant.io.published import gguf  # Its package loads on first use.

            yield gguf.read(path, others_as_float)
            return
        (found, promised), tensors = shards(path), dict[str, Tensor]()
        for shard in found:
            with contextlib.nullcontext() if shard == path else blaming(shard.name):
                own, metadata = stack.enter_context(open_tensors(shard))
                if twice := own.keys() & tensors.keys():
                    raise ValueError(f"another file has {min(twice)!r} too. Name one, or an index.")
                if files.is_ours(metadata) and len(found) > 1:
                    raise ValueError("it is a whole jaxquant file among others. Name one.")
            tensors |= own
        if missing := promised - tensors.keys():
            raise ValueError(f"the index lists {min(missing)!r}, which no shard has.")
        if files.is_ours(metadata):
            yield files.decode(tensors, metadata)
        else:
            yield _join_layers(tensors, _config(found[0].parent))


def shards(path: Path) -> tuple[list[Path], set[str]]:
    """The safetensors files, and the tensors that an index says they hold."""
    if path.is_dir():
        # macOS leaves a hidden `._NAME` beside each file that it copies to another kind of disk.
        indexes = sorted(path.glob("[!.]*.safetensors.index.json"))
        if len(indexes) > 1:
            raise ValueError(f"it has several indexes. Name one, such as {indexes[0].name}.")
        if not (found := indexes or sorted(path.glob("[!.]*.safetensors"))):
            raise ValueError("it holds no safetensors files.")
        return shards(indexes[0]) if indexes else (found, set())
    if path.suffix.lower() != ".json":
        return [path], set()
    if not (index := _json(path).get("weight_map")):
        raise ValueError(f"{path.name} is not an index of shards: it has no weight_map.")
    return [path.parent / name for name in sorted(set(index.values()))], set(index)


def _json(path: Path) -> dict[str, Any]:
    with blaming(f"{path.name} is not valid JSON"):
        return json.loads(path.read_bytes(), parse_float=_number)


def _number(text: str) -> float:
    """JSON does not tell 4.0 from 4."""
    return int(number) if (number := float(text)).is_integer() else number


def _config(folder: Path) -> dict[str, Any] | None:
    model = _json(folder / "config.json") if (folder / "config.json").is_file() else {}
    for holder in (model, model.get("text_config") or {}):
        if config := holder.get("quantization_config") or holder.get("compression_config"):
            return config
    for name, method in OLD_CONFIGS.items():
        if (folder / name).is_file():
            return {"quant_method": method} | _json(folder / name)
    return None


def _join_layers(tensors: dict[str, Tensor], config: dict[str, Any] | None) -> dict[str, Any]:
    if config is None:
        for name in tensors:
            if any(name.endswith(f".{parts[0]}") for parts, *_ in METHODS.values()):
                raise ValueError(f"{name!r} is quantized, but no config.json beside it says how.")
        return tensors
    if (method := str(config.get("quant_method", "")).lower()) not in METHODS:
        raise ValueError(
            f"the quant_method {method!r} is not supported, only {', '.join(METHODS)}."
        )
    (parts, check, read), joined = METHODS[method], dict[str, Any](tensors)
    check(config)
    for name in tensors:
        if name.rpartition(".")[2] == parts[0]:
            prefix = name.removesuffix(parts[0])
            layer = {part: joined.pop(prefix + part) for part in parts if prefix + part in tensors}
            with blaming(f"at {prefix + 'weight'!r}"):
                joined[prefix + "weight"] = read(layer, config)
    return dict(sorted(joined.items()))
