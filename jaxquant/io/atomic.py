"""Replaces a file only once the whole new one is on disk."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields where to write a draft, which becomes `path` unless the block raises.

    Other files that are written beside the draft end up beside `path`.
    """
    path = Path(path)
    target = path.resolve()  # The file behind a symbolic link is replaced, not the link.
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is a folder or a device, not a file.")
    try:
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
            draft = Path(folder, path.name)
            # A writer may make its file private, whatever the umask says.
            draft.touch()
            usual_mode = draft.stat().st_mode
            yield draft
            companions = [file for file in draft.parent.iterdir() if file != draft]
            moves = {file: path.with_name(file.name) for file in companions} | {draft: target}
            for new, old in moves.items():
                with new.open("r+b") as file:
                    os.fsync(file.fileno())
                new.chmod(old.stat().st_mode if old.is_file() else usual_mode)
                new.replace(old)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
