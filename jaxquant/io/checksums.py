"""CRC-32s of a file's header and of each tensor, which tell if it changed after it was saved."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from jaxquant.io.tensors import LazyTensor

PREFIX = "jaxquant."
HEADER_KEY, TENSORS_KEY = f"{PREFIX}header_crc32", f"{PREFIX}tensor_crc32"


def with_checksums(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> dict[str, str]:
    """The metadata to save beside `arrays`, which must be contiguous and little-endian."""
    with ThreadPoolExecutor() as pool:  # zlib lets go of the interpreter's lock.
        sums = dict(zip(arrays, pool.map(_tensor_checksum, arrays.values())))
    metadata = {**metadata, TENSORS_KEY: json.dumps(sums, separators=(",", ":"))}
    return metadata | {HEADER_KEY: _header_checksum(arrays, metadata)}


def checked(
    tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]
) -> dict[str, LazyTensor]:
    """Checks the header now, and returns tensors that check their bytes when they are read."""
    if metadata[HEADER_KEY] != _header_checksum(tensors, metadata):
        raise ValueError("its header does not match its checksum.")
    sums = json.loads(metadata[TENSORS_KEY])

    def read(name: str) -> np.ndarray:
        array = tensors[name].read()
        if _tensor_checksum(array) != sums[name]:
            raise ValueError(f"it is damaged: the tensor {name!r} does not match its checksum.")
        return array

    return {name: dataclasses.replace(t, read=partial(read, name)) for name, t in tensors.items()}


def _tensor_checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _header_checksum(
    tensors: Mapping[str, LazyTensor | np.ndarray], metadata: Mapping[str, str]
) -> str:
    """Covers our metadata and the tensors' types. A wrong offset shows in a tensor's checksum."""
    ours = {key: text for key, text in metadata.items() if key.startswith(PREFIX)}
    ours.pop(HEADER_KEY, None)
    types = {name: (tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()}
    return str(zlib.crc32(json.dumps([ours, types], sort_keys=True).encode()))
