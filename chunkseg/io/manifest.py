"""The manifest `<kind>.json`, which marks an output directory as chunkseg's and records its files."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from chunkseg.errors import UsageError, check_format_version
from chunkseg.io.atomic_write import generate_temporary_path, write_bytes_atomically
from chunkseg.io.ownership import FileRecord, back_up_file, hash_directory, is_directory_available, move_files

FORMAT_VERSIONS = {"atlas": 2, "model": 2, "results": 2, "crossval": 1}

# A backup beside the volumes of an atlas would be read as a further volume.
BACKUP_DIRECTORY = "changed"


def read_manifest(directory: Path, kind: str) -> dict[str, Any] | None:
    """Read the manifest of an output directory.

    Parameters
    ----------
    directory : Path
        The output directory.
    kind : str
        A key of `FORMAT_VERSIONS`.

    Returns
    -------
    dict or None
        None if `directory` has no manifest of this kind.

    Raises
    ------
    UsageError
        If the manifest is corrupt, or has a newer format.
    """
    path = directory / f"{kind}.json"
    if not path.is_file():
        return None
    try:
        manifest = json.loads(path.read_text("utf-8"))
        check_format_version(manifest["format"], FORMAT_VERSIONS[kind], directory)
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} is damaged, or not chunkseg's ({error!r}). Restore it, or use another directory."
        ) from None
    return manifest


def read_complete_manifest(directory: Path, kind: str) -> dict[str, Any] | None:
    """Like `read_manifest`, but raise `UsageError` if the writing of `directory` was interrupted."""
    manifest = read_manifest(directory, kind)
    if manifest and manifest.get("unfinished"):
        raise UsageError(
            f"The {kind} {directory} was not written to the end. Repeat the command that writes it."
        )
    return manifest


def write_manifest(directory: Path, kind: str, content: dict[str, Any]) -> None:
    """Write `content` as the manifest of `directory`, with the current format version of `kind`."""
    fields = {name: value for name, value in content.items() if name != "format"}
    text = json.dumps({"format": FORMAT_VERSIONS[kind], **fields}, indent=1) + "\n"
    write_bytes_atomically(directory / f"{kind}.json", text.encode())


def check_output_directory(directory: Path, kind: str) -> None:
    """Raise `UsageError` unless `directory` is absent, empty or an earlier output of this `kind`."""
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is a file. Give -o a directory.")
    if not is_directory_available([path.name for path in directory.glob("*")], f"{kind}.json"):
        raise UsageError(
            f"{directory} holds files that are not chunkseg's {kind}. Give -o a new or empty directory."
        )
    read_manifest(directory, kind)


@contextmanager
def replace_directory_contents(directory: Path, kind: str, content: dict[str, Any]) -> Iterator[Path]:
    """Stage the files of an output, then replace those of the previous output with them.

    Files that the user added stay. Files that the user edited are moved to `BACKUP_DIRECTORY`.

    Parameters
    ----------
    directory : Path
        The output directory.
    kind : str
        A key of `FORMAT_VERSIONS`.
    content : dict
        The manifest. It is read after the block, and gains the keys `files` and `hashes`.

    Yields
    ------
    Path
        An empty staging directory.
    """
    check_output_directory(directory, kind)
    previous = read_manifest(directory, kind) or {}
    record = FileRecord(directory, dict.fromkeys(previous.get("files", ())) | previous.get("hashes", {}))
    staging_directory = generate_temporary_path(directory)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        hashes = hash_directory(staging_directory)
        if conflicts := record.find_conflicts(name for name in hashes if name not in record.hashes):
            raise UsageError(
                f"{directory / conflicts[0]} was not made by chunkseg. Move it, or give -o another directory."
            )
        for name in filter(record.is_modified, record.hashes):
            back_up_file(directory / name, directory / BACKUP_DIRECTORY)
        write_manifest(directory, kind, {"unfinished": True, "files": sorted({*record.hashes, *hashes})})
        record.delete_owned_files(record.hashes.keys() - hashes.keys())
        move_files(staging_directory, directory, hashes)
        write_manifest(directory, kind, content | {"files": list(hashes), "hashes": hashes})
    finally:
        shutil.rmtree(staging_directory)
