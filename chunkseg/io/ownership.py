"""Which files and directories chunkseg may replace.

A directory is available if it is empty or holds chunkseg's marker file. A file is owned while its content has
the hash that was recorded when chunkseg wrote it. Every other file is the user's, and is never deleted.
Writers record a hash before they publish the file, so an interruption leaves no file unaccounted for.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from chunkseg.console import log_message

HASH_LENGTH = 32


def is_directory_available(entry_names: Collection[str], marker_name: str) -> bool:
    """Return whether a directory with `entry_names` holds `marker_name`, or else only hidden entries."""
    return marker_name in entry_names or all(name.startswith(".") for name in entry_names)


def hash_bytes(content: bytes) -> str:
    """Return the hash by which a file with `content` is recorded."""
    return hashlib.sha256(content).hexdigest()[:HASH_LENGTH]


def hash_file(path: Path) -> str | None:
    """Return `hash_bytes` of the content of `path`, or None if it is not a file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:HASH_LENGTH]


def hash_directory(directory: Path) -> dict[str, str]:
    """Return the hash of each file below `directory`, by its sorted relative POSIX path."""
    hashes = {path.relative_to(directory).as_posix(): hash_file(path) for path in directory.rglob("*")}
    return {name: file_hash for name, file_hash in sorted(hashes.items()) if file_hash}


def back_up_file(path: Path, backup_directory: Path | None = None) -> None:
    """Rename the user's file `path` to `changed-<hash>-<name>`, by default in the same directory."""
    backup_directory = backup_directory or path.parent
    backup_directory.mkdir(exist_ok=True)
    backup_path = backup_directory / f"changed-{hash_bytes(path.read_bytes())[:8]}-{path.name}"
    path.replace(backup_path)
    log_message(f"{path} was changed outside chunkseg, and is kept as {backup_path}.")


@dataclass(frozen=True)
class FileRecord:
    """The files that chunkseg wrote below a directory.

    Attributes
    ----------
    directory : Path
        The directory to which the names are relative.
    hashes : mapping of str to str or None
        The hash of each file when it was written. Format 1 listed the files of models and atlases without
        hashes; None stands for those, and matches any content.
    """

    directory: Path
    hashes: Mapping[str, str | None]

    def is_owned(self, name: str) -> bool:
        """Return whether the file `name` is recorded, exists and is unmodified."""
        if name not in self.hashes or not _is_contained(name):
            return False
        actual_hash = hash_file(self.directory / name)
        return actual_hash is not None and self.hashes[name] in (None, actual_hash)

    def is_modified(self, name: str) -> bool:
        """Return whether the file `name` is recorded and exists, but has other content."""
        is_recorded = name in self.hashes and _is_contained(name)
        return is_recorded and (self.directory / name).is_file() and not self.is_owned(name)

    def find_conflicts(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` at which something exists that chunkseg does not own."""
        existing_names = (name for name in names if (self.directory / name).exists(follow_symlinks=False))
        return [name for name in existing_names if not self.is_owned(name)]

    def delete_owned_files(self, names: Iterable[str] | None = None) -> None:
        """Delete the owned files among `names` (default: all), and the subdirectories that become empty."""
        for name in filter(self.is_owned, self.hashes if names is None else names):
            (self.directory / name).unlink()
            with suppress(OSError):  # the directory is not empty
                for parent in PurePath(name).parents[:-1]:
                    (self.directory / parent).rmdir()


def move_files(source_directory: Path, target_directory: Path, names: Iterable[str]) -> None:
    """Move the files `names` from `source_directory` to `target_directory`, each atomically."""
    for name in names:
        (target_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (source_directory / name).replace(target_directory / name)


def _is_contained(name: str) -> bool:
    """A record is read from disk, so its names must not be trusted to stay within its directory."""
    path = PurePath(name)
    return not path.anchor and ".." not in path.parts
