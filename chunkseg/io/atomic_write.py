"""Atomic replacement of a file."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def generate_temporary_path(directory: Path) -> Path:
    """Return an unused, hidden path in `directory`."""
    return directory / f".{uuid.uuid4().hex}.partial"


@contextmanager
def write_file_atomically(path: str | Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block exits without an exception.

    Parameters
    ----------
    path : str or Path
        The file to write. Missing parent directories are created.

    Yields
    ------
    BinaryIO
        The temporary file, open for writing.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = generate_temporary_path(path.parent)
    try:
        with temporary_path.open("wb") as file:
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes_atomically(path: str | Path, content: bytes) -> None:
    """Replace `path` with `content`, so that no reader sees a partial file."""
    with write_file_atomically(path) as file:
        file.write(content)
