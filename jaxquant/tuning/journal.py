"""Keeps each tuned matrix in a folder, so that an interrupted `tune` can resume."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

from jaxquant.arrays import QArray
from jaxquant.io import load, save
from jaxquant.tuning.reads import MatrixId

IDENTITY = "run.safetensors"


class Journal:
    """A folder with a file for each tuned matrix. With no folder, it keeps nothing.

    A digest of the run's `settings` and `arrays` keeps one run from resuming another.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | None, settings: str, arrays: Iterable[object]
    ) -> None:
        self._folder = None if folder is None else Path(folder)
        if self._folder is None:
            return
        identity, file = _digest(settings, arrays), self._folder / IDENTITY
        if not file.exists():
            if any(self._folder.glob("*.safetensors")):
                raise ValueError(f"{folder} holds files that jq.tune did not write. Name another.")
            self._folder.mkdir(parents=True, exist_ok=True)
            save(file, {"digest": identity})
        elif load(file).get("digest") != identity:
            raise ValueError(
                f"{folder} holds a run with other weights, batches, methods or another recipe. "
                "Delete it, or name another folder."
            )

    def get(self, matrix: MatrixId) -> QArray | None:
        file = self._file(matrix)
        return load(file)["matrix"] if file and file.exists() else None

    def put(self, matrix: MatrixId, stored: QArray) -> None:
        if file := self._file(matrix):
            save(file, {"matrix": stored})

    def _file(self, matrix: MatrixId) -> Path | None:
        return self._folder and self._folder / f"{matrix.leaf}-{matrix.number}.safetensors"


def _digest(settings: str, arrays: Iterable[object]) -> str:
    digest = hashlib.sha256(settings.encode())
    for x in tqdm(jax.tree.leaves(list(arrays)), "Identifying the run", delay=1, leave=False):
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        values = np.ascontiguousarray(jax.random.key_data(x) if is_key else x)
        digest.update(f"{values.dtype}{values.shape}".encode())
        digest.update(values.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
