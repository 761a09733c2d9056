"""The record of the files that `export` wrote into a directory that it shares with other tools."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from chunkseg.errors import SubjectError, check_format_version
from chunkseg.io.atomic_write import write_bytes_atomically
from chunkseg.io.ownership import FileRecord, hash_bytes

EXPORT_FORMAT_VERSION = 1

FileContents = Mapping[str, bytes]
"""The content of each file, by its path relative to the export's directory."""


@dataclass(frozen=True)
class ExportOrigin:
    """Hashes that identify the result from which files were exported.

    Attributes
    ----------
    directory : str
        Of the absolute path of the results directory.
    inputs : str
        Of the model and the scans.
    labels : str or None
        Of the labels file.
    """

    directory: str
    inputs: str
    labels: str | None


@dataclass(frozen=True)
class ExportManifest:
    """The files of one kind of export that belong to one owner.

    Attributes
    ----------
    directory : Path
        The root of the export.
    kind : str
        The kind of export.
    owner : str
        A subject's directory name, or a name for the whole cohort.
    """

    directory: Path
    kind: str
    owner: str

    @property
    def path(self) -> Path:
        return self.directory / ".chunkseg" / self.kind / f"{self.owner}.json"

    def read_origin(self) -> ExportOrigin | None:
        """Return the origin of the files, or None if none of them exists or no origin was recorded."""
        content = self._read_content()
        if content.get("origin") and any((self.directory / name).exists() for name in content["files"]):
            return ExportOrigin(**content["origin"])
        return None

    def remove_files(self) -> None:
        """Delete the unmodified files and this manifest. Modified files become the user's."""
        self._read_record().delete_owned_files()
        self.path.unlink(missing_ok=True)

    def check_paths_available(self, names: Iterable[str]) -> None:
        """Raise `SubjectError` if writing the files `names` would overwrite one of the user's."""
        if conflicts := self._read_record().find_conflicts(names):
            raise SubjectError(
                f"{self.directory / conflicts[0]} is not as chunkseg wrote it, and may be someone's work. "
                "Move it, or give -o another directory."
            )

    def publish_files(self, files: FileContents, origin: ExportOrigin | None = None) -> None:
        """Replace the owner's files with `files`, which were made from `origin`."""
        self.check_paths_available(files)
        self.remove_files()
        content = {
            "format": EXPORT_FORMAT_VERSION,
            "files": {name: hash_bytes(file_content) for name, file_content in files.items()},
            "origin": origin and asdict(origin),
        }
        write_bytes_atomically(self.path, json.dumps(content, indent=1).encode())
        for name, file_content in files.items():
            write_bytes_atomically(self.directory / name, file_content)

    def _read_record(self) -> FileRecord:
        return FileRecord(self.directory, self._read_content()["files"])

    def _read_content(self) -> dict[str, Any]:
        try:
            content = json.loads(self.path.read_bytes())
            check_format_version(content["format"], EXPORT_FORMAT_VERSION, self.path)
            return content | {"files": dict(content["files"])}
        except FileNotFoundError, ValueError, KeyError, TypeError:  # no file is then known to be chunkseg's
            return {"files": {}}
