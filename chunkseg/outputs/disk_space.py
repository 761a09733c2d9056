"""Checks that a run fits on its disks."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from dask.utils import format_bytes

from chunkseg.errors import UsageError
from chunkseg.io import list_source_files
from chunkseg.storage.workspace import Workspace

COMPRESSED_SUFFIXES = (".gz", ".mgz")
COMPRESSION_RATIO = 0.3  # a store takes 0.3 to 0.5 of an uncompressed scan

MAX_CACHED_SUBJECTS = 100
"""The number of subjects of a run whose stages stay in the workspace. More would only fill quotas."""


def estimate_stored_bytes(sources: Iterable[str]) -> int:
    """Estimate the size of the scans `sources` in a workspace, from the sizes of their files."""
    paths = {path for source in sources for path in list_source_files(source)}
    ratios = {path: 1 if path.suffix in COMPRESSED_SUFFIXES else COMPRESSION_RATIO for path in paths}
    return int(sum(path.stat().st_size * ratio for path, ratio in ratios.items()))


def check_workspace_space(workspace: Workspace, size_bytes: int, file_count: int = 0) -> None:
    """Raise `UsageError` unless a local `workspace` can hold `size_bytes` in `file_count` files.

    Its current entries may belong to this run, so they count as free space.
    """
    if workspace.is_local and _describe_shortfall(Path(workspace.url), size_bytes, file_count):
        used_bytes, used_file_count = workspace.measure_usage()
        remedy = "Run `chunkseg clean`, or give another --workspace."
        check_directory_space(
            Path(workspace.url), size_bytes - used_bytes, file_count - used_file_count, remedy
        )


def check_directory_space(directory: Path, size_bytes: int, file_count: int, remedy: str) -> None:
    """Raise `UsageError` with `remedy` unless `directory` can take `size_bytes` in `file_count` files."""
    if shortfall := _describe_shortfall(directory, size_bytes, file_count):
        raise UsageError(f"The run does not fit in {directory}: {shortfall}. {remedy}")


def _describe_shortfall(directory: Path, size_bytes: int, file_count: int) -> str:
    directory = directory.absolute()
    existing_directory = next(path for path in (directory, *directory.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_directory).free
    if size_bytes > free_bytes:
        return f"it needs about {format_bytes(size_bytes)}, and {format_bytes(free_bytes)} are free"
    if hasattr(os, "statvfs"):
        statistics = os.statvfs(existing_directory)
        # A file system without a limit on inodes reports a total of zero.
        if statistics.f_files and file_count > statistics.f_favail:
            return f"it needs about {file_count:,} files, and {statistics.f_favail:,} inodes are free"
    return ""
