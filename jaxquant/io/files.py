"""Saves a tree as one safetensors file, and loads it."""

import json
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from jaxquant.io.encoding import Decoder, Encoder
from jaxquant.io.loading import materialize
from jaxquant.io.tensors import PathLike, Tensor, blaming, open_tensors, write_tensors

VERSION = 1
VERSION_KEY, TREE_KEY = "jaxquant.version", "jaxquant.tree"


def save(path: PathLike, tree: Any) -> None:
    """Writes stored weights, arrays, ranges, recipes, scalars and the containers around them.

    If it fails, whatever was at `path` is unharmed. Of a module or any other custom pytree it keeps
    the children, not the class.
    """
    with tqdm(desc="Saving", unit=" arrays", delay=2, leave=False) as progress:
        encoder = Encoder(progress)
        description = json.dumps(encoder.encode(tree), separators=(",", ":"))
        write_tensors(path, encoder.arrays, {VERSION_KEY: str(VERSION), TREE_KEY: description})


def load(path: PathLike, like: Any = None, *, sharding: Any = None) -> Any:
    """The tree that `save` wrote, bit for bit.

    Args:
        like: Needed only to rebuild modules and other custom pytrees, which otherwise load as
            dicts. Its weights may be float, stored or abstract. None may stand for any branch.
        sharding: A sharding, a tree of them, or a function of a path and a `ShapeDtypeStruct` that
            returns one or None. A stored weight takes that of its float weight. Each device gets
            only its own share. One sharding for a whole branch replicates what it cannot split.
    """
    with blaming(f"Cannot load {path}"), open_tensors(path) as (tensors, metadata):
        return materialize(decode(tensors, metadata), like, sharding)


def decode(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Any:
    if VERSION_KEY not in metadata:
        raise ValueError("jaxquant did not write it. For other checkpoints use jq.load_pretrained.")
    if (version := int(metadata[VERSION_KEY])) > VERSION:
        raise ValueError(
            f"its format version, {version}, is newer than {VERSION}. Upgrade jaxquant to read it."
        )
    with blaming("it is damaged"):
        return Decoder(tensors).decode(json.loads(metadata[TREE_KEY]))
