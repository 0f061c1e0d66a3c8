"""Safetensors files, read one tensor at a time and written atomically."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxquant.io.atomic import replacing

PathLike = str | os.PathLike[str]
# The contents of a JSON file, or of one of its objects.
Config = dict[str, Any]

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * n}": np.dtype(f"{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
}

# Smaller tensors are copied, since each mapping holds one of the process's few file descriptors.
SMALLEST_MAPPED = 2**22


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """An array that takes no memory until it is read.

    Attributes:
        kind: What it loads as: `"jax"`, `"weak"` (weakly typed), `"numpy"`, `"scalar"` (NumPy's),
            or `"key:"` and the name of a random number generator.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    kind: str = "jax"

    @classmethod
    def of(cls, x: Array | np.ndarray | np.generic, kind: str = "jax") -> "LazyTensor":
        return cls(x.shape, x.dtype, partial(np.asarray, x), kind)

    @property
    def format(self) -> str:
        return self.dtype.name

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Turns whatever bad contents raise into a `ValueError` that starts with `subject`."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{subject}: {error} is missing.") from error
    except RecursionError:
        raise ValueError(f"{subject}: it is nested too deeply.") from None
    except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{subject}: {error}") from error


def read_json(path: Path) -> Config:
    with blaming(f"{path.name} is not valid JSON"):
        return json.loads(path.read_bytes(), parse_float=_number)


def _number(text: str) -> float:
    """Reads a whole number as an int, since JSON does not tell 4.0 from 4."""
    return int(number) if (number := float(text)).is_integer() else number


@contextlib.contextmanager
def open_tensors(path: PathLike) -> Iterator[tuple[dict[str, LazyTensor], dict[str, str]]]:
    """Yields a file's tensors and its metadata.

    The file stays open until the block ends, so the tensors all come from one file even if another
    process replaces it meanwhile.
    """
    from safetensors import SafetensorError, safe_open

    with open(path, "rb") as file:
        try:
            safe_open(path, "numpy")  # Checks every size and offset against the file's length.
        except SafetensorError as error:
            raise ValueError(f"it is truncated, or is not a safetensors file ({error}).") from None
        # The library's NumPy reader has no 8-bit floats, and keeps what it has read resident.
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        metadata = header.pop("__metadata__", None) or {}
        yield {name: _tensor(file, 8 + length, name, header[name]) for name in header}, metadata


def _tensor(file: BufferedReader, start: int, name: str, entry: dict[str, Any]) -> LazyTensor:
    if entry["dtype"] not in DTYPES:
        raise ValueError(f"the tensor {name!r} has the unsupported type {entry['dtype']}.")
    shape, dtype = tuple(entry["shape"]), DTYPES[entry["dtype"]]
    offset = start + entry["data_offsets"][0]

    def read() -> np.ndarray:
        if math.prod(shape) * dtype.itemsize >= SMALLEST_MAPPED:
            return np.asarray(np.memmap(file, dtype, "r", offset, shape))
        array = np.empty(shape, dtype)
        file.seek(offset)
        if file.readinto(array.reshape(-1).view(np.uint8).data) < array.nbytes:
            raise ValueError(f"it was truncated while {name!r} was read.")
        return array

    return LazyTensor(shape, dtype, read)


def write_tensors(path: PathLike, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Writes contiguous arrays as a safetensors file, which replaces `path` only once whole."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        with replacing(path) as draft:
            save_file(arrays, draft, metadata)
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error
