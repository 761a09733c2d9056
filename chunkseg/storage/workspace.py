"""The workspace: a directory or URL that caches results. A result is complete once its record exists."""

import json
import os
import re
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

from chunkseg.errors import UsageError, check_format_version
from chunkseg.io.atomic_write import write_bytes_atomically
from chunkseg.io.ownership import is_directory_available
from chunkseg.storage.serialisation import deserialise_record, register_write_only_record, serialise_record

WORKSPACE_FORMAT_VERSION = 1
MARKER_FILE = "chunkseg-workspace.json"
DEFAULT_LOCATION = "chunkseg-workspace"
# Workers write concurrently, so there is no list of files. Each name holds a hash or a UUID instead.
CACHE_FILE_PATTERN = re.compile(
    r"scratch/[0-9a-f]{32}/.*"
    r"|receipts/[^/]+/[0-9a-f]{32}\.npz(\.[0-9a-f]{32}\.part)?"
    r"|receipts/[^/]+/\.[0-9a-f]{32}\.partial"
    r"|volumes/[^/]+/[0-9a-f]{32}-[0-9a-f]{8}\.zarr/.*"
)
CORRUPT_RECORD_ERRORS = (zipfile.BadZipFile, EOFError, KeyError, ValueError, RuntimeError)


@register_write_only_record("Workspace", url="url", prefix="prefix")
@dataclass(frozen=True)
class Workspace:
    """A handle on a workspace. It holds no credentials: each process takes those from its environment.

    Attributes
    ----------
    url : str
        An absolute path or an fsspec URL.
    prefix : str
        The subdirectory for new entries, with a trailing slash. Entries outside it remain readable.
    """

    url: str
    prefix: str = ""

    @classmethod
    def open(cls, location: str | Path | None = None, create: bool = True) -> Self:
        """Open a workspace.

        Parameters
        ----------
        location : str or Path, optional
            A directory or URL. The default is $CHUNKSEG_WORKSPACE, or else ./chunkseg-workspace.
        create : bool
            Whether an absent or empty `location` becomes a workspace.

        Raises
        ------
        UsageError
            If `location` holds other files, has a newer format or cannot be accessed.
        """
        location = location or os.environ.get("CHUNKSEG_WORKSPACE", DEFAULT_LOCATION)
        location = str(location).removeprefix("file://")
        url = location.rstrip("/") if "://" in location else str(Path(location).expanduser().resolve())
        workspace = cls(url)
        try:
            entry_names = workspace._list_entry_names()
            if MARKER_FILE in entry_names:
                marker = json.loads(workspace.read_file(MARKER_FILE))
                check_format_version(marker["format"], WORKSPACE_FORMAT_VERSION, location)
            elif not create:
                raise UsageError(f"{location} is no workspace. Give --workspace the one that the run used.")
            elif is_directory_available(entry_names, MARKER_FILE):
                workspace.write_file(MARKER_FILE, json.dumps({"format": WORKSPACE_FORMAT_VERSION}).encode())
            else:
                raise UsageError(f"{location} holds other files. Give --workspace a new or empty directory.")
        except UsageError:
            raise
        except Exception as error:  # each object store has its own exception classes
            raise UsageError(f"The workspace {location} cannot be used: {error}") from error
        return workspace

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def check_accessible(self) -> None:
        """Raise `UsageError` if this process cannot read the workspace.

        A worker without the shared directory would otherwise create one of that name on its own disk.
        """
        try:
            self.read_file(MARKER_FILE)
        except Exception as error:
            raise UsageError(
                f"A worker cannot see the workspace {self.url} ({type(error).__name__}). Give --workspace a "
                "directory that every host has at the same path, or a URL that each has credentials for."
            ) from None

    def read_file(self, name: str) -> bytes:
        """Return the content of the file at the relative path `name`."""
        file_system, root = self._open_file_system()
        return file_system.cat_file(f"{root}/{name}")

    def write_file(self, name: str, content: bytes) -> None:
        """Atomically replace the file at the relative path `name` with `content`."""
        if self.is_local:
            write_bytes_atomically(Path(self.url, name), content)
        else:  # an object store replaces whole objects
            file_system, root = self._open_file_system()
            file_system.pipe_file(f"{root}/{name}", content)

    def save_record(self, key: str, value: Any) -> None:
        """Store `value` under `key`, which has the form `<stage>/<hash>`."""
        self.write_file(self.prefix + _get_record_path(key), serialise_record(value))

    def load_record(self, key: str) -> Any:
        """Return the value stored under `key`, or None if its record is absent or corrupt."""
        for prefix in dict.fromkeys((self.prefix, "")):
            with suppress(FileNotFoundError, *CORRUPT_RECORD_ERRORS):
                return deserialise_record(self.read_file(prefix + _get_record_path(key)), Workspace=self)
        return None

    def invalidate_entry(self, key: str) -> None:
        """Make `load_record(key)` return None until the entry is saved again."""
        self.write_file(_get_record_path(key), b"")

    def generate_volume_path(self, key: str) -> str:
        """Return a path for a volume of `key` that is unique even among concurrent writers of that key."""
        return f"{self.prefix}volumes/{key}-{uuid.uuid4().hex[:8]}.zarr"

    @contextmanager
    def use_temporary_prefix(self) -> Iterator[Self]:
        """Yield a handle on this workspace whose new entries are deleted on exit."""
        prefix = f"scratch/{uuid.uuid4().hex}/"
        try:
            yield replace(self, prefix=prefix)
        finally:
            # After a failure, tasks may still be writing here. `clear` deletes what they leave.
            with suppress(OSError):
                self._delete_files(list(self._measure_cache_files(prefix)), prefix)

    def measure_usage(self) -> tuple[int, int]:
        """Return the total size in bytes and the number of the cache's files."""
        sizes = self._measure_cache_files().values()
        return sum(sizes), len(sizes)

    def clear(self) -> tuple[int, int]:
        """Delete the cache's files and no others, and return what `measure_usage` returned before."""
        sizes = self._measure_cache_files()
        self._delete_files(list(sizes))
        return sum(sizes.values()), len(sizes)

    def _measure_cache_files(self, prefix: str = "") -> dict[str, int]:
        """Return sizes by relative path. The paths are sorted, so a record precedes its volumes."""
        file_system, root = self._open_file_system()
        file_system.invalidate_cache()
        entries = file_system.find(f"{root}/{prefix}", detail=True)
        sizes = {path.removeprefix(f"{root}/"): entry["size"] for path, entry in entries.items()}
        return {name: sizes[name] for name in sorted(sizes) if CACHE_FILE_PATTERN.fullmatch(name)}

    def _delete_files(self, names: list[str], prefix: str = "") -> None:
        """Delete the files `names`, and the directories from `prefix` down that become empty."""
        file_system, root = self._open_file_system()
        if not self.is_local:  # an object store deletes in batches, and has no directories
            if names:
                file_system.rm([f"{root}/{name}" for name in names])
            return
        # `file_system.rm` would expand any glob characters in `root`.
        for name in names:
            Path(root, name).unlink(missing_ok=True)
        directories = {parent for name in names for parent in PurePosixPath(name).parents[:-1]}
        for directory in sorted(directories, reverse=True):
            if directory.is_relative_to(prefix):
                with suppress(OSError):  # the directory is not empty
                    Path(root, directory).rmdir()

    def _list_entry_names(self) -> set[str]:
        file_system, root = self._open_file_system()
        file_system.invalidate_cache()
        try:
            paths = {path.rstrip("/") for path in file_system.ls(root, detail=False)}
        except FileNotFoundError:
            return set()
        # The AWS console creates an empty prefix as a zero-byte object, which is listed as the prefix itself.
        return {PurePosixPath(path).name for path in paths - {root}}

    def _open_file_system(self) -> tuple[Any, str]:
        """Return the fsspec file system, and the workspace's path on it."""
        import fsspec

        if self.is_local:  # `url_to_fs` would split a path at `::`
            return fsspec.filesystem("file"), Path(self.url).as_posix()
        file_system, root = fsspec.url_to_fs(self.url)
        return file_system, root.rstrip("/")


def _get_record_path(key: str) -> str:
    return f"receipts/{key}.npz"
