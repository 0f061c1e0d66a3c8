"""Opens any checkpoint: ours, a safetensors file or folder that may be quantized, or GGUF."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant.arrays import Layout, QArray
from jaxquant.io import files
from jaxquant.io.file_weight import FileLeaf, FileWeight
from jaxquant.io.loading import materialize
from jaxquant.io.nodes import map_leaves
from jaxquant.io.published.layers import join_layers
from jaxquant.io.shards import find_shards
from jaxquant.io.tensors import LazyTensor, PathLike, blaming, open_tensors


def load_pretrained(
    path: PathLike,
    *,
    dtype: DTypeLike | None = None,
    sharding: Any = None,
    others_as_float: bool = False,
) -> dict[str, Any]:
    """Loads a published checkpoint, float or quantized.

    It reads GGUF, and safetensors that are float, GPTQ, AWQ, compressed-tensors, FP8 or MXFP4.
    Codes and scales are the file's own. Matrices are `[output, input]`; see `transpose`.

    Args:
        path: A file, an index of shards, or a folder. `config.json` is read from beside it.
        dtype: Of float tensors, and of what stored weights stand for. By default the file's.
        sharding: Where each tensor goes, as for `load`.
        others_as_float: Dequantizes GGUF tensors of other types, such as Q2_K, in place of raising.

    Returns:
        The tensors by name, with each quantized layer's as one `QArray` called `NAME.weight`.

    Raises:
        ValueError: If the checkpoint is incomplete, or is quantized in any other way.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> import jaxquant as jq
        >>> from safetensors.numpy import save_file
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_file({"fc.bias": np.ones(2, np.float16)}, f"{folder}/model.safetensors")
        ...     jq.load_pretrained(folder, dtype=np.float32)
        {'fc.bias': Array([1., 1.], dtype=float32)}
    """

    @functools.cache  # The uses of a tied weight get one result, and so stay tied.
    def cast(x: FileLeaf, dtype: np.dtype) -> FileLeaf:
        if isinstance(x, FileWeight):
            return dataclasses.replace(x, dtype=dtype)
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return LazyTensor(x.shape, dtype, lambda: x.read().astype(dtype)) if is_float else x

    def prepare(_: str, x: Any) -> Any:
        is_cast = dtype is not None and isinstance(x, FileLeaf)
        return cast(x, jnp.dtype(dtype)) if is_cast else x

    with open_checkpoint(path, "load", others_as_float) as tree:
        return materialize(map_leaves(prepare, tree), None, sharding)


def transpose(w: Any) -> Any:
    """Reverses the axes of a matrix, as Flax's kernels need.

    Args:
        w: One matrix, as an array or a `QArray`.

    Returns:
        Its transpose. A stored one shares its arrays with `w`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> jq.io.transpose(jq.quantize(jnp.ones((8, 64)), jq.Spec("int8"), contract_axes=1))
        QArray(int8, shape=(64, 8), dtype=float32)
    """
    if w.ndim != 2 or (isinstance(w, QArray) and w.leading):
        raise ValueError(f"Expected one matrix, got the shape {w.shape}.")
    if not isinstance(w, QArray):
        return w.T
    if [size for _, size in w.layout.runs] != [size for size in w.shape if size != 1]:
        raise ValueError(
            f"Expected one matrix, but {w!r} is stored for a product that reshapes it."
        )
    layout = Layout(w.shape[::-1], w.layout.runs[::-1], w.layout.taps)
    return dataclasses.replace(w, item_layout=layout, unsplit=w.unsplit[::-1])


def is_gguf(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".gguf"


@contextlib.contextmanager
def open_checkpoint(path: PathLike, verb: str, others_as_float: bool = False) -> Iterator[Any]:
    """Yields a checkpoint's tree, in which each array and quantized weight is a `FileLeaf`.

    Errors, also those of the caller's block, start with "Cannot `verb` `path`".
    """
    path = Path(path)
    with blaming(f"Cannot {verb} {path}"), contextlib.ExitStack() as stack:
        if is_gguf(path):
            from jaxquant.io.published import gguf  # Its package loads on first use.

            yield gguf.read(path, others_as_float)
            return
        shards, listed_names = find_shards(path)
        tensors: dict[str, LazyTensor] = {}
        for shard in shards:
            with contextlib.nullcontext() if shard == path else blaming(shard.name):
                in_shard, metadata = stack.enter_context(open_tensors(shard))
                if twice := in_shard.keys() & tensors.keys():
                    raise ValueError(f"another file has {min(twice)!r} too. Name one, or an index.")
                if files.is_ours(metadata) and len(shards) > 1:
                    raise ValueError("it is a whole jaxquant file among others. Name one.")
            tensors |= in_shard
        if missing := listed_names - tensors.keys():
            raise ValueError(f"the index lists {min(missing)!r}, which no shard has.")
        if files.is_ours(metadata):
            yield files.decode(tensors, metadata)
        else:
            yield join_layers(tensors, shards[0].parent)
