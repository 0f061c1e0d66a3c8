"""Saves a tree as one safetensors file, and loads it."""

import json
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from jaxquant.io import checksums
from jaxquant.io.encoding import Decoder, Encoder
from jaxquant.io.loading import materialize
from jaxquant.io.tensors import LazyTensor, PathLike, blaming, open_tensors, write_tensors

VERSION = 2
VERSION_KEY, TREE_KEY = "jaxquant.version", "jaxquant.tree"


def save(path: PathLike, tree: Any) -> None:
    """Saves a tree as one safetensors file, with checksums.

    If it fails, whatever was at `path` is unharmed.

    Args:
        path: The file to write. A symbolic link is followed.
        tree: Stored weights, arrays, ranges, recipes, scalars and the containers around them. Of a
            module or any other custom pytree, the file keeps the children and not the class.

    Examples:
        >>> import tempfile
        >>> import jaxquant as jq
        >>> import numpy as np
        >>> qparams = jq.quantize_tree({"kernel": np.ones((64, 32), np.float32)}, "w8")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jq.save(f"{folder}/model.safetensors", {"params": qparams, "step": 7})
        ...     jq.load(f"{folder}/model.safetensors")
        {'params': {'kernel': QArray(int8, shape=(64, 32), dtype=float32)}, 'step': 7}
    """
    with tqdm(desc="Saving", unit=" arrays", delay=2, leave=False) as progress:
        encoder = Encoder(progress)
        description = json.dumps(encoder.encode(tree), separators=(",", ":"))
        metadata = {VERSION_KEY: str(VERSION), TREE_KEY: description}
        write_tensors(path, encoder.arrays, checksums.with_checksums(encoder.arrays, metadata))


def load(path: PathLike, like: Any = None, *, sharding: Any = None) -> Any:
    """Loads the tree that `save` wrote, bit for bit.

    Args:
        path: The file to read.
        like: Needed only to rebuild modules and other custom pytrees, which otherwise load as
            dicts. Its weights may be float, stored or abstract. None may stand for any branch.
        sharding: A sharding, a tree of them, or a function of a path and a `ShapeDtypeStruct` that
            returns one or None. A stored weight takes that of its float weight. Each device gets
            only its own share. One sharding for a whole branch replicates what it cannot split.

    Returns:
        The tree, with the containers of `like` where that is given.

    Raises:
        ValueError: If the file is damaged, foreign or newer, or does not fit `like`.

    Examples:
        >>> import collections, tempfile
        >>> import jaxquant as jq
        >>> State = collections.namedtuple("State", "step")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jq.save(path := f"{folder}/state.safetensors", State(7))
        ...     jq.load(path), jq.load(path, like=State(0))
        ({'step': 7}, State(step=7))
    """
    with blaming(f"Cannot load {path}"), open_tensors(path) as (tensors, metadata):
        return materialize(decode(tensors, metadata), like, sharding)


def is_ours(metadata: Mapping[str, str]) -> bool:
    """Whether `save` wrote a file. Any one of our keys is enough, since another may be damaged."""
    return any(key.startswith(checksums.PREFIX) for key in metadata)


def decode(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> Any:
    """Checks the version and the header of one of our files, and returns its unread tree."""
    if not is_ours(metadata):
        raise ValueError("jaxquant did not write it. For other checkpoints use jq.load_pretrained.")
    with blaming("it is damaged"):
        version = int(metadata[VERSION_KEY])
    if version > VERSION:
        raise ValueError(
            f"its format version, {version}, is newer than {VERSION}. Upgrade jaxquant to read it."
        )
    with blaming("it is damaged"):
        # Version 1 has no checksums, but a file whose version was damaged into a 1 still has.
        if version != 1 or metadata.keys() & {checksums.HEADER_KEY, checksums.TENSORS_KEY}:
            tensors = checksums.checked(tensors, metadata)
        return Decoder(tensors).decode(json.loads(metadata[TREE_KEY]))
