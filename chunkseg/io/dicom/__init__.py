"""DICOM as archives export it: a directory of any depth, a DICOMDIR, or one file of a series."""

from functools import lru_cache
from pathlib import Path

import pydicom

from chunkseg.io.dicom.frames import FrameListing, read_frames
from chunkseg.io.dicom.stacks import (
    Stack,
    find_continuations,
    group_frames,
    has_repeated_positions,
    select_stack,
)
from chunkseg.io.dicom.volume import assemble_volume
from chunkseg.io.registry import READER_BY_SUFFIX, is_dicom, split_source, translate_read_errors
from chunkseg.io.scan import ImageFormatError, Scan, is_file_manager_metadata, list_files_recursively

DICOMDIR_NAMES = ("dicomdir", "dicomdir.", "dicomdir;1", "dicomdir.;1")  # as ISO 9660 discs are mounted
MAX_CACHED_FILE_COUNT = 2**16


def list_files(path: Path) -> list[Path]:
    """List the files below a directory or a DICOMDIR, or those of the volume that contains `path`."""
    if path.is_dir():
        return list_files_recursively(path)
    if path.name.lower() in DICOMDIR_NAMES:
        return list_files_recursively(path.parent)
    return _list_volume_files(path)


def read_scan(path: Path, selector: str | None) -> Scan:
    """Open the stack at `path` that `selector` names, or the only anatomical one."""
    return assemble_volume(_read_stack(path, selector))


def read_source_datasets(source: str | Path) -> list[pydicom.Dataset]:
    """Read the headers of a series, which identify the patient.

    Parameters
    ----------
    source : str or Path
        A path with an optional ``#selector``.

    Returns
    -------
    list of pydicom.Dataset
        One for each file, in slice order, without pixel data.

    Raises
    ------
    SubjectError
        If `source` is not a readable DICOM series.
    """
    with translate_read_errors(source):
        path, selector = split_source(source)
        if not is_dicom(path):
            raise ImageFormatError("is not DICOM. Give the directory of the series that was segmented.")
        files = dict.fromkeys(frame.pixels.path for frame in _read_stack(path, selector).frames)
        return [pydicom.dcmread(file, stop_before_pixels=True, force=True) for file in files]


def _read_stack(path: Path, selector: str | None) -> Stack:
    listing = read_frames(list_files(path))
    if not listing.frames and not listing.damaged_files:
        suffixes = " ".join(suffix for suffix in READER_BY_SUFFIX if suffix != ".dcm")
        raise ImageFormatError(
            f"holds no DICOM slice with a position in the patient, and has none of the suffixes {suffixes}. "
            "Give the path of a scan."
        )
    stack = select_stack(group_frames(listing.frames), selector) if listing.frames else None
    for file, series_uid in listing.damaged_files:
        if stack is None or series_uid in ("", stack.frames[0].series.uid):
            # Redaction recognises the names of files below a source, and otherwise only absolute paths.
            name = file.name if path.is_dir() else file.absolute()
            raise ImageFormatError(
                f"has a file that is damaged or cut short: {name}. Export the series again."
            )
    assert stack is not None
    return stack


def _list_volume_files(path: Path) -> list[Path]:
    """List `path`, the files beside it with other slices of its volume, and damaged ones that may be."""
    series_uids = _get_series_uids(path) - {""}
    if not series_uids:
        return [path]
    siblings = [
        file
        for file in sorted(path.parent.iterdir())
        if file.is_file()
        and not is_file_manager_metadata(file.name)
        and _get_series_uids(file) & {*series_uids, ""}
    ]
    if siblings == [path]:
        return siblings
    # `path` comes first so that, of identical copies, it is the one that remains.
    listing = read_frames(dict.fromkeys([path, *siblings]))
    stacks = _find_stacks_of_file(path, listing)
    is_multi_frame = any(
        frame.pixels.frame_count > 1 for frame in listing.frames if frame.pixels.path == path
    )
    if is_multi_frame and any(has_repeated_positions(stack.frames) for stack in stacks):
        return [path]  # each file is a volume of a time series
    files = {frame.pixels.path for stack in stacks for frame in stack.frames}
    return sorted(files | {file for file, _ in listing.damaged_files})


def _find_stacks_of_file(path: Path, listing: FrameListing) -> list[Stack]:
    """List the stacks with a frame in `path`, and their continuations."""
    stacks = group_frames(listing.frames)
    containing = [stack for stack in stacks if any(frame.pixels.path == path for frame in stack.frames)]
    return containing + [other for stack in containing for other in find_continuations(stack, stacks)]


def _get_series_uids(path: Path) -> frozenset[str]:
    """Return the series UID of `path` as a set: empty for other files, and with "" if it is unreadable."""
    status = path.stat()
    return _read_series_uids(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(MAX_CACHED_FILE_COUNT)  # a table may name a file of each of many series in one directory
def _read_series_uids(path: Path, file_version: tuple[int, ...]) -> frozenset[str]:
    listing = read_frames([path])
    series_uids = [frame.series.uid for frame in listing.frames if frame.series.uid]
    return frozenset(series_uids + [series_uid for _, series_uid in listing.damaged_files])
